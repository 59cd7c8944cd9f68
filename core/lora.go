package core

import (
	"context"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/internal/diag"
)

// CheckLoRA looks for faults in an adapter, alone or inside a full state. With a
// base, which may be nil, it also sets each update against its weight.
func CheckLoRA(ctx context.Context, adapter, base *checkpoint.Checkpoint, options lora.Options) *Report {
	return run(ctx, "lora-verify", []*checkpoint.Checkpoint{adapter, base}, func(ctx context.Context, r *Report) error {
		result, err := lora.Check(ctx, adapter, base, options)
		r.setLoRA(result, options)
		return err
	})
}

// PlanExtract says what writing only the adapter of a full state would write.
func PlanExtract(ctx context.Context, state *checkpoint.Checkpoint, options lora.Options) *Report {
	return run(ctx, "lora-extract", []*checkpoint.Checkpoint{state}, func(ctx context.Context, r *Report) error {
		result, err := lora.Extract(ctx, state, options)
		r.setLoRA(result, options)
		return err
	})
}

// PlanLoad says what putting an adapter into a full state would write.
func PlanLoad(ctx context.Context, model, adapter *checkpoint.Checkpoint, options lora.Options) *Report {
	return run(ctx, "lora-load", []*checkpoint.Checkpoint{model, adapter}, func(ctx context.Context, r *Report) error {
		result, err := lora.Load(ctx, model, adapter, options)
		judgeLoaded(&result, model)
		r.setLoRA(result, options)
		return err
	})
}

// PlanMerge says what merging an adapter into a base would write. The adapter is
// nil for a full state that holds its own. [Write] adds the rounding loss to the report.
func PlanMerge(ctx context.Context, base, adapter *checkpoint.Checkpoint, options lora.Options) *Report {
	return run(ctx, "lora-merge", []*checkpoint.Checkpoint{base, adapter}, func(ctx context.Context, r *Report) error {
		result, err := lora.Merge(ctx, base, adapter, options)
		r.setLoRA(result, options)
		return err
	})
}

func (r *Report) setLoRA(result lora.Result, options lora.Options) {
	r.LoRA, r.Findings = result.Report, append(r.Findings, result.Findings...)
	r.setPlan(result.Plan)
	if options.Strict && r.Fit != nil && r.Fit.Verdict == diag.DoesNotFit {
		r.Status, r.Plan = AnswerNo, nil
	}
	if !result.Report.OK {
		r.Status = AnswerNo
	}
}
