package core

import (
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// withAdapter returns the model as it is, and after that the adapted one if there is an adapter.
func withAdapter(ctx context.Context, r *Report, base, adapter *checkpoint.Checkpoint, options option.Options) ([]*model.Model, error) {
	options.To, options.DType = option.ToTransformers, string(tensor.F32) // In float32 no update is rounded away.
	stored, err := lora.Base(base, options)
	if err != nil {
		return nil, err
	}
	var adapted []*model.Model
	if adapter != nil || lora.Identify(base).Role == lora.RoleFull {
		m, result, err := lora.Apply(ctx, stored, adapter, options)
		if r.Findings = append(r.Findings, result.Findings...); err != nil {
			return nil, err
		}
		if fault := slices.IndexFunc(result.Findings, func(f diag.Diagnostic) bool { return f.Severity == diag.Error }); m == nil || fault >= 0 && options.IsStrict() {
			return nil, diag.Errorf("lora-faulty", result.Findings[fault].Fix, "the adapter is not run: %s", strings.TrimSuffix(result.Findings[fault].Message, "."))
		}
		if adapted = append(adapted, m); adapter == nil && stored.Config.Exists() { // The config of a full state may have been that of before training.
			stored = stored.Clone()
			stored.Config = m.Config
		}
	}
	plain, err := stored.Resolve(ctx, options)
	if err != nil {
		return nil, err
	}
	if adapted == nil {
		r.Findings = append(r.Findings, plain.Findings...)
	}
	if model.IsLookAlike(plain.Unresolved) {
		refusal := diag.Of(plain.Unresolved)
		refusal.Code = "not-runnable"
		return nil, &refusal
	}
	return append([]*model.Model{plain}, adapted...), plain.Unresolved
}
