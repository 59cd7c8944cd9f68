package ghost

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Judge reads the optimizer state and the weights once and reports on it. When the state is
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
		r.Sway = Judgement{Verdict: Error, Reason: err.Error()}
		r.Judgement, r.Summary = r.Sway, "The training state cannot be read, so nothing was judged."
		return r, nil, err
	case j.run.Optimizer.Usable():
		j.assess()
	default:
		j.skip()
	}
	j.drawHistory(ctx)
	j.checkWeights(ctx)
	j.conclude()
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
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

	faults      []string // what proves that the run went wrong
	doubts      []string // sentences about what keeps it from passing
	weightsRead bool
}

func (j *judge) note(f diag.Diagnostic) {
	j.findings = append(j.findings, f.At(cmp.Or(f.Path, j.report.Source)))
}

func (j *judge) skip() {
	r := j.report
	r.Sway = Judgement{Verdict: Skip, Reason: "There is no training state."}
	r.Summary = "There is no optimizer state here, so the run was not judged. Add training_state.pt or optimizer.pt, or give the checkpoint that holds it."
	if j.run.Optimizer.NotRead != "" {
		r.Sway.Reason, r.Summary = "The training state was not read.", "The optimizer state is in a form that was not read, so the run was not judged."
	}
	r.Judgement = r.Sway
}

func (j *judge) assess() {
	owners, whyNot := swayLayers(j.checkpoint, len(j.rows))
	j.applyRule(owners)
	j.checkMoments()
	j.checkCoverage()
	j.checkSteps()
	j.checkLayers(owners, whyNot)
	j.drawBars(owners)
	j.drawHeatMap()
	for _, p := range j.rows {
		j.report.PerParam = append(j.report.PerParam, p.row())
	}
}

// applyRule starts our verdict from sway's. That rule was made for dlm's files, so of others it may not fail
// a step that is not recorded, an optimizer that keeps no state, or uneven layers.
func (j *judge) applyRule(owners []int) {
	r := j.report
	r.Sway = r.applySway(j.rows, owners, r.Thresholds.MinSteps)
	r.Judgement = r.Sway
	if j.run.Trainer == train.DLM {
		return
	}
	hasStep := !slices.Contains(r.Absent, "global_step")
	if !hasStep {
		r.Judgement = new(*r).applySway(j.rows, owners, 0) // The evidence stays that of sway's verdict.
	}
	switch {
	case hasStep && r.GlobalStep < r.Thresholds.MinSteps:
	case len(j.rows) == 0 && r.Optimizer == "SGD":
		r.Judgement = judgement(Pass, 0.9, "SGD without momentum keeps no state.")
	case r.Verdict == Fail && *r.Score > 0:
		r.Judgement = judgement(Warn, 0.7, "%s", r.Reason)
	}
}

// conclude lets what was proved overrule the rule of thumb.
func (j *judge) conclude() {
	switch r := j.report; {
	case len(j.faults) > 0:
		r.Fault = strings.Join(j.faults, "; ")
		r.Judgement = judgement(Fail, 0, "The checkpoint has %s.", r.Fault)
		r.Summary = "This run went wrong: it has " + r.Fault + ". Go back to an earlier checkpoint."
	case r.Verdict == Skip:
	case r.Verdict == Fail && *r.Score == 0:
		r.Summary = r.Reason + " " + j.sound()
	case len(j.doubts) > 0:
		r.Summary = j.sound()
		r.MarkWarned(strings.Join(j.doubts, " "))
	case r.Verdict == Pass:
		r.Summary = "Nothing went wrong in this run, as far as its files show. " + j.sound()
	default:
		r.Summary = j.sound() + " Some layers get far larger gradients than others, as they do in most runs."
	}
}

// MarkWarned makes the verdict WARN at best, for a reason that then starts the summary.
func (r *Report) MarkWarned(reason string) {
	if r.Verdict == Pass {
		r.Judgement = judgement(Warn, 0.7, "%s", reason)
	}
	r.Summary = strings.TrimSpace(reason + " " + r.Summary)
}

// MarkFailed makes the verdict FAIL, for a reason that is then the summary.
func (r *Report) MarkFailed(reason string) {
	r.Judgement, r.Summary = judgement(Fail, 0, "%s", reason), reason
}

// sound says what was read and found to be finite.
func (j *judge) sound() string {
	var read []string
	if j.weightsRead {
		read = append(read, "the weights")
	}
	if scanned := lists.Where(j.rows, func(p *param) bool { return p.scanned }); len(scanned) > 0 {
		read = append(read, "the optimizer's state for "+human.Count(len(scanned), "parameter"))
	}
	if len(read) == 0 {
		return "There are no weights or moments that can be checked."
	}
	text := "There is no NaN or Inf in " + strings.Join(read, ", or in ") + "."
	if j.run.Optimizer.NotRead != "" {
		text += " Some of that state was not read."
	}
	if len(j.withSecondMoment()) == 0 {
		text += " This optimizer keeps no plain second moment, so little can be judged beyond that."
	}
	return text
}
