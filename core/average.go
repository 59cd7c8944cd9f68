package core

import (
	"cmp"
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/lora"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Picked returns checkpoints that the user has named one by one as a run, whether or not one training saved them.
func Picked(ctx context.Context, picked []*Saved) *Run {
	runs := Runs(ctx, picked)
	if len(runs) == 1 && len(runs[0].LeftOut) == 0 {
		runs[0].picked = true
		return runs[0]
	}
	for _, s := range picked {
		s.Reason = ""
	}
	all := &Run{Name: runs[0].Name, Checkpoints: slices.Clone(picked), picked: true}
	if !slices.ContainsFunc(picked, func(s *Saved) bool { return s.Step == nil }) {
		slices.SortStableFunc(all.Checkpoints, func(a, b *Saved) int { return cmp.Compare(*a.Step, *b.Step) })
	}
	return all
}

// PlanAverage says what writing the mean of a run's checkpoints, or of the last few, would write.
// Adapters give one adapter, whose update is the mean of theirs.
func PlanAverage(ctx context.Context, of *Run, options convert.Options) *Report {
	return run(ctx, "average", nil, func(ctx context.Context, r *Report) error {
		taken, err := of.last(options.Last)
		if err != nil {
			return err
		}
		r.Runs, r.Findings = []*Run{taken}, taken.findings()
		latest, err := taken.Checkpoints[len(taken.Checkpoints)-1].Open(ctx)
		if err != nil {
			return err
		}
		r.Summary, r.inputs = Describe(ctx, latest), []*checkpoint.Checkpoint{latest}
		switch lora.Identify(latest).Role {
		case lora.RoleAdapter:
			return taken.averageAdapters(ctx, r, options)
		case lora.RoleFull:
			return diag.Errorf("lora-inside", "Extract each adapter under the names of PEFT, or merge it, and average those.",
				"these checkpoints hold LoRA layers, and the mean of their factors is not the mean of their updates")
		default:
		}
		plan, findings, err := convert.PlanAverage(ctx, func(yield func(*checkpoint.Checkpoint, error) bool) {
			for _, s := range taken.Checkpoints {
				if !yield(s.Open(ctx)) {
					return
				}
			}
		}, options)
		r.Findings = append(r.Findings, findings...)
		r.setPlan(plan)
		return err
	})
}

func (of *Run) averageAdapters(ctx context.Context, r *Report, options convert.Options) (err error) {
	adapters := make([]*checkpoint.Checkpoint, len(of.Checkpoints))
	for i, s := range of.Checkpoints {
		if adapters[i], err = s.Open(ctx); err != nil {
			return err
		}
	}
	return r.setLoRA(lora.Average(ctx, adapters, options))
}

// last returns the run cut down to its last few checkpoints, or with 0 to all. Unless the user has picked them, those that are unreadable do not count.
func (of *Run) last(count int64) (*Run, error) {
	taken := &Run{Name: of.Name, LeftOut: slices.Clone(of.LeftOut)}
	for _, s := range slices.Backward(of.Checkpoints) {
		switch {
		case count > 0 && int64(len(taken.Checkpoints)) == count:
		case s.shapes == 0 && !of.picked && of.IsSeries():
			taken.leaveOut(new(*s), cmp.Or(s.Error, "It holds no weights."))
		default:
			taken.Checkpoints = append(taken.Checkpoints, s)
		}
	}
	slices.Reverse(taken.Checkpoints)
	if have := int64(len(taken.Checkpoints)); have < max(count, 1) {
		err := diag.Errorf("too-few-checkpoints", "Ask for fewer (--last).", "the run has only %s that can be read", human.Count(have, "checkpoint"))
		return nil, diag.Asking(err, diag.Ask(option.Last))
	}
	return taken, nil
}
