package ghost

import (
	"cmp"
	"context"

	"depickle/core/checkpoint"
	"depickle/core/internal/train"
	"depickle/internal/diag"
)

// Applies reports whether a checkpoint has optimizer state to judge. It reads nothing.
func Applies(c *checkpoint.Checkpoint) bool { return train.HasOptimizer(c) }

// Judge reads the optimizer state once and reports on it. When the state is
// unreadable or malformed, it returns a report with the verdict [Error] as well as the error.
func Judge(ctx context.Context, c *checkpoint.Checkpoint, options Options) (*Report, []diag.Diagnostic, error) {
	options = cmp.Or(options, Defaults())
	if err := options.check(); err != nil {
		return nil, nil, err
	}
	j := &judge{
		checkpoint: c,
		report:     &Report{Thresholds: options, FlaggedLayers: []int{}, PerParam: []Param{}, Evidence: Evidence{WorstLayers: []Layer{}}},
	}
	err := j.read(ctx)
	switch r := j.report; {
	case ctx.Err() != nil:
		return nil, nil, ctx.Err()
	case err != nil:
		r.Verdict, r.Reason, r.Summary = Error, err.Error(), "The optimizer state cannot be read, so nothing was judged."
		return r, nil, err
	case !j.run.Optimizer.Usable():
		r.Verdict, r.Reason = Skip, "There is no training state."
		r.Summary = "There is no optimizer state here, so nothing was judged. Add training_state.pt or optimizer.pt, or give the checkpoint that holds it."
		if j.run.Optimizer.NotRead != "" {
			r.Reason, r.Summary = "The training state was not read.", "The optimizer state is in a form that was not read, so nothing was judged."
		}
		j.drawHistory(ctx)
		return r, j.findings, nil
	}
	j.assess(ctx)
	return j.report, j.findings, nil
}

// A judge carries one checkpoint through the steps of Judge.
type judge struct {
	checkpoint *checkpoint.Checkpoint
	run        *train.State
	params     []*param // all that the optimizer lists, with or without state
	rows       []*param // those whose state is a dict, as in Report.PerParam
	report     *Report
	findings   []diag.Diagnostic
}

func (j *judge) assess(ctx context.Context) {
	owners, whyNot := swayLayers(j.checkpoint, len(j.rows))
	j.report.applySway(j.rows, owners)
	j.checkMoments()
	j.noteUnread()
	j.checkCoverage()
	j.checkSteps()
	j.checkLayers(owners, whyNot)
	j.drawBars(owners)
	j.drawHeatMap()
	j.drawHistory(ctx)
	for _, p := range j.rows {
		j.report.PerParam = append(j.report.PerParam, p.row())
	}
	j.report.Summary = j.summary()
}
