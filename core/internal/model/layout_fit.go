package model

import (
	"context"
	"slices"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// FitOfLayout judges a model in a trainer's layout by what it converts to.
func FitOfLayout(ctx context.Context, layout Layout) *hf.FitResult {
	m, _, err := layout.Model(ctx, Answers{})
	if err != nil {
		fault := diag.FromError(diag.Warning, "", err)
		if slices.Contains([]string{"missing-tensor", "wrong-shape", "config-mismatch", "missing-rank"}, fault.Code) {
			return hf.Faulty(fault.Message)
		}
		return hf.NotChecked("", fault.Message)
	}
	if m.Unanswered != nil {
		return hf.NotChecked(m.Family.Causal, diag.FromError(diag.Info, "", m.Unanswered).Message)
	}
	var tensors []tensor.Named
	for _, t := range m.Tensors {
		tensors = append(tensors, tensor.Named{Name: t.Name, Tensor: t.Value()})
	}
	if m.Head.Tensor != nil {
		tensors = append(tensors, tensor.Named{Name: hf.Head, Tensor: m.Head.Tensor})
	}
	verdict := hf.CheckFit(m.Config, tensors)
	if verdict.IsWhole() {
		verdict.Summary = "In its trainer's layout it has all that " + verdict.Class + " needs, and it can be converted to that."
	}
	return verdict
}
