package core

import (
	"context"
	"path"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// setPlan puts a plan, which may be nil, into the report. Under strict, the answer to a model that does not fit is no.
func (r *Report) setPlan(plan *export.Plan, strict bool) {
	r.Plan = plan
	if plan == nil {
		return
	}
	r.Fit = plan.Fit
	if strict && r.Fit != nil && r.Fit.Verdict == diag.DoesNotFit {
		r.Status, r.Plan = AnswerNo, nil
	}
}

// storedFit judges the weights of a checkpoint as they are stored. It returns nil if there are none.
func storedFit(ctx context.Context, c *checkpoint.Checkpoint) *hf.FitResult {
	config, _ := c.JSON("config.json")
	if absent := absentFromIndex(c); len(absent) > 0 {
		return hf.Incomplete(config, absent)
	}
	weights, err := c.Weights("")
	if err != nil {
		return nil
	}
	if lora.Identify(c).Role == lora.RoleAdapter {
		return hf.OfAdapter()
	}
	if layout, _ := model.Recognise(c, weights); layout != nil && !config.Get("model_type").IsSet() {
		return model.FitOfLayout(ctx, layout)
	}
	return hf.CheckFit(config, weights.Tensors)
}

// absentFromIndex lists the tensors that an index promises and its shards do not hold.
func absentFromIndex(c *checkpoint.Checkpoint) (names []string) {
	if code := diag.CodeOf(c.Err()); c.Main == nil || code != "missing-shard" && code != "missing-tensor" {
		return nil
	}
	if first := c.Main.Files[0]; path.Ext(first.Name) == ".json" {
		index, _ := tree.ReadJSON(first)
		for name := range index.Get("weight_map").Children() {
			if !c.Main.Root.Get(name.String()).Exists() {
				names = append(names, name.String())
			}
		}
	}
	return names
}

// judgeLoaded gives the plan of a full state with an adapter in it the fit of its base model.
func judgeLoaded(result *lora.Result, state *checkpoint.Checkpoint) {
	if result.Plan == nil {
		return
	}
	var tensors []tensor.Named
	for _, e := range result.Plan.Entries() {
		tensors = append(tensors, e.Named)
	}
	config, _ := state.JSON("config.json")
	verdict := hf.BeneathAdapter(config, tensors)
	result.Plan.Fit, result.Findings = &verdict.Fit, append(result.Findings, verdict.Findings()...)
}
