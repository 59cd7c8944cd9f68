package worker

import (
	"context"
	"slices"

	"depickle/core"
	"depickle/core/source"
	"depickle/internal/diag"
)

// A Run is the checkpoints that one training saved, in whichever drops they came.
type Run struct {
	Name    string
	Steps   []Step // by rising step
	LeftOut []Step
}

// A Step is one row of a run's table.
type Step struct {
	Ref
	core.Saved
}

// Refs lists the run's steps.
func (r *Run) Refs() []Ref { return refsOf(r.Steps) }

func refsOf(steps []Step) []Ref {
	refs := make([]Ref, len(steps))
	for i, step := range steps {
		refs[i] = step.Ref
	}
	return refs
}

// Holds reports whether a checkpoint is in the run's table.
func (r *Run) Holds(ref Ref) bool {
	return slices.Contains(refsOf(slices.Concat(r.Steps, r.LeftOut)), ref)
}

// findRuns sorts the checkpoints of some sets into runs, and leaves out those that are of none.
func findRuns(ctx context.Context, ids []Ref, sets []*set) (runs []Run) {
	refs, drops := map[*core.Saved]Ref{}, make([][]*core.Saved, len(sets))
	for i, s := range sets {
		drops[i] = s.saved
		for index, saved := range s.saved {
			refs[saved] = Ref{ids[i].Set, index}
		}
	}
	steps := func(all []*core.Saved) (steps []Step) {
		for _, saved := range all {
			steps = append(steps, Step{refs[saved], *saved})
		}
		return steps
	}
	for _, r := range core.Gather(ctx, drops...) {
		if len(r.Checkpoints) > 1 {
			runs = append(runs, Run{r.Name, steps(r.Checkpoints), steps(r.LeftOut)})
		}
	}
	return runs
}

// answerAboutRun takes the queries whose Series are the steps of a run.
func answerAboutRun(ctx context.Context, q Query, in inputs) *core.Report {
	of := &core.Run{}
	for i, ref := range q.Series {
		if ref.Index < len(in.series[i].saved) { // The files may have changed since.
			of.Checkpoints = append(of.Checkpoints, new(*in.series[i].saved[ref.Index]))
		}
	}
	switch {
	case q.Job == Average && len(of.Checkpoints) < 2:
		return core.Failure(string(q.Job), diag.Errorf("too-few-checkpoints", "Tick them in the table.", "an average takes two or more checkpoints"))
	case len(of.Checkpoints) < len(q.Series):
		return core.Failure(string(q.Job), source.ErrChanged)
	case q.Job == CheckRun:
		return core.Check(ctx, of)
	case q.Job == Average:
		return core.PlanAverage(ctx, core.Picked(ctx, of.Checkpoints), q.Options)
	default:
		text, err := textOf(q, in.files)
		if err != nil {
			return core.Failure(string(Score), err)
		}
		return core.Rank(ctx, in.with, of, core.ModelOptions{Options: q.Options}, core.ScoreOptions{Text: text})
	}
}
