package train

import (
	"fmt"
	"math"
	"slices"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// Steps gathers the step counters of the parameters: the highest of each optimizer.
type Steps map[int]int64

// Add notes a parameter's counter, if it has one.
func (s Steps) Add(p Param, step *int64) {
	if step != nil {
		s[p.Optimizer] = max(s[p.Optimizer], *step)
	}
}

// Highest returns the most updates that any parameter has had, or nil if none counts them.
func (s Steps) Highest() (highest *int64) {
	for _, step := range s {
		if highest == nil || step > *highest {
			highest = &step
		}
	}
	return highest
}

// SchedulerStep returns how often the scheduler has been stepped.
func (r *Run) SchedulerStep() *int64 {
	if step, ok := r.Scheduler.Node().Get("last_epoch").Int(); ok && step >= 0 && r.Scheduler.Usable() {
		return &step
	}
	return nil
}

// Reconcile compares the counters of trainer, optimizer and scheduler. They agree
// unless there is a warning; agree is nil when there is nothing to compare.
func (r *Run) Reconcile(steps Steps) (agree *bool, findings []diag.Diagnostic) {
	updates, optimizer, scheduler := r.Updates(), steps.Highest(), r.SchedulerStep()
	if updates != nil && optimizer != nil && !r.Trainer.StepSpansUpdates {
		if count, known := r.optimizerUpdates(*updates, steps); known {
			agree, findings = new(true), r.compareOptimizer(*updates, count)
		}
	}
	if scheduler != nil && (updates != nil || optimizer != nil) {
		found := r.compareScheduler(*scheduler, updates, optimizer)
		if findings = append(findings, found...); len(found) == 0 || found[0].Basis != diag.NotChecked {
			agree = new(true)
		}
	}
	if slices.ContainsFunc(findings, func(f diag.Diagnostic) bool { return f.Severity == diag.Warning }) {
		agree = new(false)
	}
	return agree, findings
}

// fits reports whether a count of updates is the trainer's.
func (r *Run) fits(count, updates int64) bool {
	switch {
	case r.Trainer.CountsMicroBatches: // It holds its first update back by one micro-batch when it accumulates.
		accumulation := *r.Progress.Accumulation()
		return count == updates || accumulation > 1 && count == (*r.Progress.Step-1)/accumulation
	case r.Trainer == Unknown: // A loop may save the index of its last step, or of its next.
		return count >= updates-1 && count <= updates+1
	default:
		return count == updates-r.Progress.Skipped
	}
}

// optimizerUpdates returns the count to hold against the trainer's. Lightning counts the
// steps of all its optimizers together, so it is unknown if one of them, such as SGD, keeps none.
func (r *Run) optimizerUpdates(updates int64, steps Steps) (count int64, known bool) {
	var sum int64
	for _, step := range steps {
		sum += step
	}
	// Before Lightning 1.6 a batch counted once, however many optimizers stepped.
	if highest := *steps.Highest(); sum != updates && (!r.Trainer.SumsOptimizers || highest >= updates) {
		return highest, true
	}
	return sum, sum >= updates || len(steps) == len(r.Optimizer.Nodes)
}

func (r *Run) compareOptimizer(updates, count int64) []diag.Diagnostic {
	if r.fits(count, updates) {
		return nil
	}
	f := diag.Diagnostic{
		Severity: diag.Warning, Code: "steps-disagree", Path: r.Optimizer.Source,
		Message: fmt.Sprintf("The trainer counts %s, but the optimizer has made %s.", human.Count(updates, "update"), human.Int(count)),
		Fix:     "The optimizer may have been reset when the run was last resumed, or the files may come from different checkpoints.",
	}
	// A scaler skips a few updates while it finds its scale, and about one in 2,000 after that.
	if skipped := updates - count; r.Scaler.Usable() && r.Scaler.Node().Len() > 0 && skipped > 0 && skipped <= 16+updates/100 {
		f.Severity, f.Code, f.Basis = diag.Info, "steps-skipped", diag.Heuristic
		f.Fix = "That is usual with a gradient scaler, which skips an update when gradients overflow."
	} else if r.Trainer == Unknown && skipped > 0 {
		f.Fix = "That is as it should be if " + r.Progress.StepKey + " counts micro-batches. Otherwise the optimizer was reset, " +
			"or comes from another checkpoint."
	}
	return []diag.Diagnostic{f}
}

func (r *Run) compareScheduler(count int64, updates, optimizer *int64) []diag.Diagnostic {
	if updates != nil && r.fits(count, *updates) || optimizer != nil && count == *optimizer {
		return nil
	}
	if optimizer == nil {
		optimizer = updates
	}
	f := diag.Diagnostic{
		Severity: diag.Warning, Code: "scheduler-disagrees", Path: r.Scheduler.Source,
		Message: fmt.Sprintf("The scheduler is at step %s after %s.", human.Int(count), human.Count(*optimizer, "update")),
		Fix: "It may have been reset, be stepped at another rhythm (per micro-batch, process or epoch), " +
			"or come from another checkpoint.",
	}
	switch epoch := r.Progress.Epoch; {
	case r.Scheduler.Node().Get("patience").IsSet():
		f.Severity, f.Code, f.Basis = diag.Info, "scheduler-not-compared", diag.NotChecked
		f.Fix = "It reacts to a metric, so it counts evaluations and not updates."
	case epoch != nil && !r.Trainer.SchedulesPerUpdate && math.Abs(float64(count)-*epoch) <= 1:
		f.Severity, f.Code, f.Basis = diag.Info, "scheduler-per-epoch", diag.Heuristic
		f.Fix = "That matches the epoch, so it seems to be stepped once an epoch."
	case r.Trainer == Lightning:
		f.Severity, f.Code, f.Basis = diag.Info, "scheduler-not-compared", diag.NotChecked
		f.Fix = "Lightning steps a scheduler as often as the module asks, and does not save how often that is."
	}
	return []diag.Diagnostic{f}
}
