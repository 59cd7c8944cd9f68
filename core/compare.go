package core

import (
	"context"

	"depickle/core/checkpoint"
	"depickle/core/internal/compare"
	"depickle/internal/diag"
)

// Compare tells how checkpoint b differs from a. The status is [AnswerNo] if it does.
func Compare(ctx context.Context, a, b *checkpoint.Checkpoint, options compare.Options) *Report {
	return run(ctx, "compare", []*checkpoint.Checkpoint{a, b}, func(ctx context.Context, r *Report) (err error) {
		var findings []diag.Diagnostic
		if r.Compare, findings, err = compare.Run(ctx, a, b, options); err != nil {
			return err
		}
		r.Findings = append(r.Findings, findings...)
		if !r.Compare.Verdict.Same() {
			r.Status = AnswerNo
		}
		return nil
	})
}
