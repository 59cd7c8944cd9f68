package worker

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
)

// longestList is how many rows of a report's list reach the page. The report's file has all.
const longestList = 300

// manyTensors is the count above which listing or planning them takes less time than collecting its garbage would.
const manyTensors = 10_000

// run answers a query. A job that writes is only planned.
func run(ctx context.Context, q Query, in inputs) *core.Report {
	of, with := in.of, in.with
	if (q.Job == Convert || q.Job == Inspect && !q.Scan) && len(of.Tensors()) > manyTensors {
		defer collectSeldom()()
	}
	switch q.Job {
	case Convert:
		return core.PlanConvert(ctx, of, q.Options)
	case Inspect:
		return core.Inspect(ctx, of, core.InspectOptions{Scan: q.Scan, Pool: in.pool})
	case Health:
		return core.Ghost(ctx, of, q.Options)
	case Resume:
		return core.Resume(ctx, of, q.Options)
	case Compare:
		return core.Compare(ctx, of, with, q.Options, in.pool)
	case Check:
		return core.CheckLoRA(ctx, of, with, q.Options)
	case Extract:
		return core.PlanExtract(ctx, of, q.Options)
	case Load:
		return core.PlanLoad(ctx, of, with, q.Options)
	case Merge:
		return core.PlanMerge(ctx, of, with, q.Options)
	case CheckRun, Rank, Average:
		return answerAboutRun(ctx, q, in)
	default:
		return core.Failure(string(q.Job), fmt.Errorf("there is no job %q", q.Job))
	}
}

func preview(ctx context.Context, c *checkpoint.Checkpoint, row int) Reply {
	tensors := c.Tensors()
	if row >= len(tensors) {
		return Reply{Report: core.Failure(string(Preview), source.ErrChanged)}
	}
	p, err := core.NewPreview(ctx, tensors[row])
	if err != nil {
		return Reply{Report: core.Failure(string(Preview), err)}
	}
	return Reply{Preview: p}
}

// abridge returns a report that the page can decode without a pause, however many tensors there are.
func abridge(whole *core.Report) *core.Report {
	r := *whole
	r.Tensors, r.Runs = nil, nil
	if r.Fit != nil {
		r.Fit = new(*r.Fit)
		r.Fit.Missing, r.Fit.Unexpected, r.Fit.Misshaped = Abridged(r.Fit.Missing), Abridged(r.Fit.Unexpected), Abridged(r.Fit.Misshaped)
	}
	if r.Ghost != nil {
		r.Ghost = new(*r.Ghost)
		r.Ghost.PerParam = Abridged(r.Ghost.PerParam)
	}
	if r.LoRA != nil {
		r.LoRA = new(*r.LoRA)
		r.LoRA.Modules = Abridged(r.LoRA.Modules)
	}
	if r.Compare != nil {
		r.Compare = new(*r.Compare)
		r.Compare.Settings, r.Compare.Groups = Abridged(r.Compare.Settings), slices.Clone(r.Compare.Groups)
		for i, group := range r.Compare.Groups {
			r.Compare.Groups[i].Tensors = Abridged(group.Tensors)
		}
	}
	if r.Score != nil {
		r.Score = abridgeScore(r.Score)
	}
	return &r
}

// Abridged returns the rows of a list that the page shows.
func Abridged[T any](list []T) []T { return list[:min(len(list), longestList)] }

// IsAbridged reports whether a list of this length in a reply may have lost rows.
func IsAbridged(length int) bool { return length == longestList }

// ReportFile returns the object that the command line prints under --json.
func ReportFile(r *core.Report) []byte {
	text, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return marshal(core.Failure(r.Job, err))
	}
	return append(text, '\n')
}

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
func (r *Run) Refs() (refs []Ref) {
	for _, step := range r.Steps {
		refs = append(refs, step.Ref)
	}
	return refs
}

// Holds reports whether a checkpoint is in the run's table.
func (r *Run) Holds(ref Ref) bool {
	is := func(step Step) bool { return step.Ref == ref }
	return slices.ContainsFunc(r.Steps, is) || slices.ContainsFunc(r.LeftOut, is)
}

// findRuns sorts the checkpoints of some sets into runs, and leaves out those that are of none.
func findRuns(ctx context.Context, ids []Ref, sets []*set) (runs []*Run) {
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
			runs = append(runs, &Run{r.Name, steps(r.Checkpoints), steps(r.LeftOut)})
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
