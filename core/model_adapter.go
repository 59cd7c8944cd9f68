package core

import (
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A variant is a model's weights without its adapter, or with it.
type variant struct {
	weights *checkpoint.Weights
	config  checkpoint.Node
	updates adapter.Updates
}

// readVariants returns the model as it is, and after that the adapted one if there is an adapter.
func readVariants(ctx context.Context, r *Report, base, update *checkpoint.Checkpoint, options ModelOptions) ([]variant, error) {
	role := lora.Identify(base).Role
	if update == nil && role == lora.RoleAdapter {
		return nil, diag.Errorf("lora-no-base", "Give its base model too.", "this is an adapter, which cannot run by itself")
	}
	selected, err := train.Selection(base, options.Convert.Select, options.Convert.MasterWeights)
	if err != nil {
		return nil, err
	}
	options.Convert.Select = selected
	weights, err := base.Weights(selected)
	if err != nil {
		return nil, err
	}
	r.Findings = append(r.Findings, weights.Findings...)
	config, err := base.JSON("config.json")
	if err != nil {
		return nil, err
	}
	plain := variant{weights: weights, config: config}
	if update == nil && role == lora.RoleNone {
		return []variant{plain}, nil
	}
	adapted, err := plain.adapt(ctx, r, base, update, options)
	if err != nil {
		return nil, err
	}
	if update == nil {
		plain.weights = adapted.without()
	}
	return []variant{plain, adapted}, nil
}

// adapt plans a merge and writes nothing, so whatever can be merged can run. In float32 no update is rounded away.
func (v variant) adapt(ctx context.Context, r *Report, base, update *checkpoint.Checkpoint, options ModelOptions) (variant, error) {
	options.LoRA.Select, options.LoRA.DType = options.Convert.Select, tensor.F32
	ctx, merged := adapter.WithoutOutput(ctx)
	result, err := lora.Merge(ctx, base, update, options.LoRA)
	r.Findings = append(r.Findings, result.Findings...)
	if err == nil && !result.Report.OK {
		err = diag.Errorf("lora-faulty", "The findings say what is wrong with it.", "the adapter cannot be applied to this model")
	}
	weights := &checkpoint.Weights{Path: v.weights.Path, Prefix: v.weights.Prefix, Tensors: merged.Tensors}
	return variant{weights, merged.Config, merged.Updates}, err
}

// without returns the base of a state that holds its own adapter, whose names only the merge knows how to make plain.
func (v variant) without() *checkpoint.Weights {
	weights := *v.weights
	weights.Tensors = slices.Clone(weights.Tensors)
	for i, t := range weights.Tensors {
		if before := v.updates[t.Tensor].Before; before != nil {
			weights.Tensors[i].Tensor = before
		}
	}
	return &weights
}

// resolve returns the variant as a model of a known architecture, or says why it is none.
func (v variant) resolve(ctx context.Context, base *checkpoint.Checkpoint, o option.Options) (*model.Model, error) {
	m, err := model.Of(base, v.weights)
	if err != nil {
		return nil, err
	}
	m.Config = hf.NewConfig(v.config)
	for i, p := range m.Params {
		if update, found := v.updates[p.Source]; found {
			m.Params[i].Update = &update
		}
	}
	o.To = option.ToTransformers
	if m, err = m.Resolve(ctx, o); err != nil {
		return nil, err
	}
	if model.IsLookAlike(m.Unresolved) {
		refusal := diag.Of(m.Unresolved)
		refusal.Code = "not-runnable"
		return nil, &refusal
	}
	return m, m.Unresolved
}
