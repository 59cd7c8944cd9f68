package core

import (
	"context"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/internal/option"
)

// CheckLoRA looks for faults in an adapter, alone or inside a full state. With a
// base, which may be nil, it also sets each update against its weight.
func CheckLoRA(ctx context.Context, adapter, base *checkpoint.Checkpoint, options option.Options) *Report {
	adapter = adapter.AsAdapter()
	return run(ctx, "lora-verify", []*checkpoint.Checkpoint{adapter, base}, func(ctx context.Context, r *Report) error {
		return r.setLoRA(lora.Check(ctx, adapter, base, options))
	})
}

// PlanExtract says what writing only the adapter of a full state would write.
func PlanExtract(ctx context.Context, state *checkpoint.Checkpoint, options option.Options) *Report {
	state = state.AsAdapter()
	return run(ctx, "lora-extract", []*checkpoint.Checkpoint{state}, func(ctx context.Context, r *Report) error {
		return r.setLoRA(lora.Extract(ctx, state, options))
	})
}

// PlanLoad says what putting an adapter into a full state would write.
func PlanLoad(ctx context.Context, model, adapter *checkpoint.Checkpoint, options option.Options) *Report {
	adapter = adapter.AsAdapter()
	return run(ctx, "lora-load", []*checkpoint.Checkpoint{model, adapter}, func(ctx context.Context, r *Report) error {
		return r.setLoRA(lora.Load(ctx, model, adapter, options))
	})
}

// PlanMerge says what merging an adapter into a base would write. The adapter is
// nil for a full state that holds its own. [Write] adds the rounding loss to the report.
func PlanMerge(ctx context.Context, base, adapter *checkpoint.Checkpoint, options option.Options) *Report {
	adapter = adapter.AsAdapter()
	return run(ctx, "lora-merge", []*checkpoint.Checkpoint{base, adapter}, func(ctx context.Context, r *Report) error {
		return r.setLoRA(lora.Merge(ctx, base, adapter, options))
	})
}

// setLoRA puts a job's result into the report, and passes its error on.
func (r *Report) setLoRA(result lora.Result, err error) error {
	r.LoRA, r.Findings = result.Report, append(r.Findings, result.Findings...)
	if r.setPlan(result.Plan); !result.Report.OK {
		r.Status = AnswerNo
	}
	return err
}
