package core

import (
	"context"

	"depickle/core/checkpoint"
	"depickle/core/compare"
)

// Compare tells how checkpoint b differs from a. The status is [AnswerNo] if it does.
func Compare(ctx context.Context, a, b *checkpoint.Checkpoint, options compare.Options) *Report {
	return run(ctx, "compare", []*checkpoint.Checkpoint{a, b}, func(ctx context.Context, r *Report) (err error) {
		if r.Compare, err = compare.Run(ctx, a, b, options); err != nil {
			return err
		}
		r.Findings = append(r.Findings, r.Compare.Findings...)
		if !r.Compare.Verdict.Same() {
			r.Status = AnswerNo
		}
		return nil
	})
}
