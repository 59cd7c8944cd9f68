package core

import (
	"context"
	"path"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// setPlan puts a plan, which may be nil, into the report. The answer to one that is refused is no.
func (r *Report) setPlan(plan *export.Plan) {
	r.Plan = plan
	if plan == nil {
		return
	}
	r.Fit = plan.Fit
	if plan.IsRefused() {
		r.Status, r.Plan = AnswerNo, nil
		r.offerLeniency()
	}
}

func (r *Report) offerLeniency() {
	r.Findings = append(r.Findings, diag.Infof("strict", "If you want it as it is, say so (--strict=false).",
		"Nothing is written, because the output would not be a sound model.").Ask(option.Strict, "false"))
}

// storedFit judges the weights of a checkpoint as they are stored. It returns nil if there are none.
func storedFit(ctx context.Context, c *checkpoint.Checkpoint) *hf.FitResult {
	if absent := absentFromIndex(c); len(absent) > 0 {
		config, _ := c.Config()
		return hf.Incomplete(config.Node, absent)
	}
	weights, err := c.PlainWeights("")
	if err != nil {
		return nil
	}
	if lora.Identify(c).Role == lora.RoleAdapter {
		return hf.OfAdapter()
	}
	stored, _ := model.Of(c, weights) // Inspect has a finding for a damaged config.
	return stored.StoredFit(ctx)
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
