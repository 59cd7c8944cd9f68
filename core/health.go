package core

import (
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/ghost"
	"depickle/core/internal/resume"
	"depickle/internal/diag"
)

// Ghost judges a run's health from its optimizer state. The status is [AnswerNo]
// for the verdict FAIL and, if strict, for any finding that is an error.
func Ghost(ctx context.Context, c *checkpoint.Checkpoint, options ghost.Options, strict bool) *Report {
	r := run(ctx, "ghost", []*checkpoint.Checkpoint{c}, func(ctx context.Context, r *Report) (err error) {
		var findings []diag.Diagnostic
		r.Ghost, findings, err = ghost.Judge(ctx, c, options)
		r.Findings = append(r.Findings, findings...)
		return err
	})
	isError := func(f diag.Diagnostic) bool { return f.Severity == diag.Error }
	if r.Status == Done && (r.Ghost.Verdict == ghost.Fail || strict && slices.ContainsFunc(r.Findings, isError)) {
		r.Status = AnswerNo
	}
	return r
}

// Resume tells how training would go on from a checkpoint. The status is [AnswerNo] if no full resume is possible.
func Resume(ctx context.Context, c *checkpoint.Checkpoint, options resume.Options) *Report {
	return run(ctx, "resume", []*checkpoint.Checkpoint{c}, func(ctx context.Context, r *Report) (err error) {
		var findings []diag.Diagnostic
		if r.Resume, findings, err = resume.Plan(ctx, c, options); err != nil {
			return err
		}
		r.Findings = append(r.Findings, findings...)
		if !r.Resume.Full.OK {
			r.Status = AnswerNo
		}
		return nil
	})
}
