package train

import (
	"cmp"
	"context"
	"math"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Progress is the trainer's own record of how far it got. A nil number is unknown.
type Progress struct {
	Saved          // the node is the dict that holds the counters
	StepKey string // what the trainer calls its step
	Step    *int64 // twinkle counts micro-batches, the others optimizer updates
	Epoch   *float64
	Skipped int64 // of its steps, those in which it says that the optimizer did nothing
}

// Accumulation returns the micro-batches per update, where the progress records them.
func (p Progress) Accumulation() *int64 {
	return Positive(p.Node().Get("gradient_accumulation_steps"))
}

// Updates returns the trainer's step as a number of optimizer updates.
func (r *State) Updates() *int64 {
	p := r.Progress
	switch {
	case p.Step == nil || !r.Trainer.CountsMicroBatches:
		return p.Step
	case p.Accumulation() == nil:
		return nil
	}
	return new(*p.Step / *p.Accumulation())
}

func (r *State) readProgress(ctx context.Context, c *checkpoint.Checkpoint) {
	dlm := DLMPart(c)
	_, hasStateFile := c.File(StateFile)
	// Other scripts have a training_state.pt too, with the optimizer in a file of its own.
	elsewhere := r.Optimizer.Source != "" && !slices.Contains(r.Optimizer.Parts, dlm)
	r.Trainer = Unknown
	switch {
	case dlm != nil && (!elsewhere || dlm.Root.Get("optimizer_state_dict").Exists() || dlm.Err != nil && !hasStateFile):
		r.Trainer, r.Progress = DLM, progressIn(ctx, dlm.Name, dlm.Root)
		if dlm.Err != nil {
			r.Progress.Saved = Saved{Source: dlm.Name, Err: dlm.Err}
			if !elsewhere {
				r.Optimizer = r.Progress.Saved
			}
		}
	case hasStateFile:
		r.readStateFile(ctx, c)
	default:
		for _, p := range append([]*checkpoint.Part{c.Main, dlm}, r.Optimizer.Parts...) {
			if p != nil && r.Progress.Source == "" {
				r.Trainer, r.Progress = cmp.Or(ofProgress("", p.Root), r.Trainer), progressIn(ctx, p.Name, p.Root)
			}
		}
		if r.Progress.Source == "" && c.Part(ArgumentsFile) != nil {
			r.Trainer = HuggingFace
		}
	}
}

func (r *State) readStateFile(ctx context.Context, c *checkpoint.Checkpoint) {
	root, err := c.JSON(StateFile)
	r.Progress = progressIn(ctx, StateFile, root)
	if c.Part(ArgumentsFile) != nil {
		r.Trainer = HuggingFace
	}
	r.Trainer = cmp.Or(ofProgress(StateFile, root), r.Trainer)
	if err == nil && r.Progress.Step == nil {
		err = explainNoStep(root)
	}
	if err != nil {
		r.Progress = Progress{Saved: Saved{Source: StateFile, Err: err}}
	}
}

func explainNoStep(root tree.Node) error {
	for _, key := range []string{"cur_step", "global_step"} {
		if value := root.Get(key); value.Exists() {
			return diag.Errorf("wrong-content", fixSaveAgain,
				"%s: %s is %s, not a count of steps", StateFile, key, Describe(value))
		}
	}
	return diag.Errorf("wrong-content", fixSaveAgain,
		"%s holds %s, and neither cur_step nor global_step", StateFile, Describe(root))
}

func progressIn(ctx context.Context, file string, root tree.Node) (p Progress) {
	var stepErr, epochErr error
	for _, key := range StepKeys {
		if p.Step, stepErr = ReadCount(ctx, root.Get(key)); p.Step != nil || stepErr != nil {
			p.StepKey = key
			break
		}
	}
	p.Epoch, epochErr = Float(ctx, root.Get("epoch"))
	if err := cmp.Or(stepErr, epochErr); err != nil || p.Step != nil || p.Epoch != nil {
		p.Saved = Saved{Source: file, Nodes: []tree.Node{root}, Err: err}
	}
	return p
}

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
func (r *State) SchedulerStep() *int64 {
	if step, ok := r.Scheduler.Node().Get("last_epoch").Int(); ok && step >= 0 && r.Scheduler.Usable() {
		return &step
	}
	return nil
}

// Reconcile compares the counters of trainer, optimizer and scheduler. They agree
// unless there is a warning; agree is nil when there is nothing to compare.
func (r *State) Reconcile(steps Steps) (agree *bool, findings []diag.Diagnostic) {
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
func (r *State) fits(count, updates int64) bool {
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
func (r *State) optimizerUpdates(updates int64, steps Steps) (count int64, known bool) {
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

func (r *State) compareOptimizer(updates, count int64) []diag.Diagnostic {
	if r.fits(count, updates) {
		return nil
	}
	f := diag.Warnf("steps-disagree", "The optimizer may have been reset when the run was last resumed, or the files may come from different checkpoints.",
		"The trainer counts %s, but the optimizer has made %s.", human.Count(updates, "update"), human.Int(count)).At(r.Optimizer.Source)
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

func (r *State) compareScheduler(count int64, updates, optimizer *int64) []diag.Diagnostic {
	if updates != nil && r.fits(count, *updates) || optimizer != nil && count == *optimizer {
		return nil
	}
	if optimizer == nil {
		optimizer = updates
	}
	f := diag.Warnf("scheduler-disagrees", "It may have been reset, be stepped at another rhythm (per micro-batch, process or epoch), or come from another checkpoint.",
		"The scheduler is at step %s after %s.", human.Int(count), human.Count(*optimizer, "update")).At(r.Scheduler.Source)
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

// A Count is a number that follows from a trainer's record. If it is nil, the basis says why.
type Count struct {
	Value   *int64
	Basis   string
	Assumes []string
}

// recorded returns the count, which is nil if the record lacks something that it follows from.
func recorded(value *int64, basis string, assumes ...string) Count {
	if value == nil {
		return Count{Basis: "not recorded"}
	}
	return Count{value, basis, assumes}
}

// inLoaderState is the position of a trainer that leaves it to its data loader.
func inLoaderState(tree.Node, *int64) (accumulation, samples Count) {
	return Count{Basis: "not recorded"}, Count{Basis: "not recorded: the data loader's own state holds the place"}
}

// Unchanged is what any count of samples assumes that multiplies the step.
const Unchanged = "Batch size and accumulation never changed."

const sampleIsSequence = "A sample is one sequence."

// LargestCount keeps counts exact as floats.
const LargestCount = 1 << 53

// Positive returns a plain setting such as a batch size, or nil unless it is a whole number above 0.
func Positive(n tree.Node) *int64 {
	if value, ok := n.Float(); ok && value >= 1 && value <= LargestCount && value == math.Trunc(value) {
		return new(int64(value))
	}
	return nil
}

// Natural is [Positive] for a count that may be 0.
func Natural(n tree.Node) *int64 {
	if value, ok := n.Float(); ok && value == 0 {
		return new(int64(0))
	}
	return Positive(n)
}

// Product multiplies counts. It is nil if one is unknown, or the result is beyond any real run.
func Product(factors ...*int64) *int64 {
	result := 1.0
	for _, factor := range factors {
		if factor == nil {
			return nil
		}
		result *= float64(*factor)
	}
	if result > LargestCount {
		return nil
	}
	return new(int64(result))
}

// Float returns a number that may be stored as a tensor of one element, or nil if
// the node is no such thing. Only a tensor that cannot be read is an error.
func Float(ctx context.Context, n tree.Node) (*float64, error) {
	if value, ok := n.Float(); ok {
		return &value, nil
	}
	t := n.Tensor()
	if t == nil || t.Elements() != 1 {
		return nil, nil
	}
	value, err := t.Item(ctx)
	if err != nil {
		return nil, err
	}
	return &value, nil
}

// ReadCount is Float for a counter: it drops any fraction, and is nil for what cannot be a count.
func ReadCount(ctx context.Context, n tree.Node) (*int64, error) {
	value, err := Float(ctx, n)
	if value == nil || !(*value >= 0 && *value <= LargestCount) {
		return nil, err
	}
	return new(int64(math.Trunc(*value))), nil
}
