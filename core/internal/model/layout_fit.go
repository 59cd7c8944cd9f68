package model

import (
	"context"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/model/family"
	"depickle/core/internal/model/fit"
	"depickle/core/tensor"
)

// FitOfLayout judges a model in a trainer's layout by what it converts to.
func FitOfLayout(ctx context.Context, layout Layout) *fit.Result {
	m, _, err := layout.Model(ctx, Answers{})
	if err != nil {
		fault := finding.FromError(finding.Warning, "", err)
		if slices.Contains([]string{"missing-tensor", "wrong-shape", "config-mismatch", "missing-rank"}, fault.Code) {
			return fit.Faulty(fault.Message)
		}
		return fit.NotChecked("", fault.Message)
	}
	if m.Unanswered != nil {
		return fit.NotChecked(m.Family.Causal, finding.FromError(finding.Info, "", m.Unanswered).Message)
	}
	var tensors []tensor.Named
	for _, t := range m.Tensors {
		tensors = append(tensors, tensor.Named{Name: t.Name, Tensor: t.Value()})
	}
	if m.Head.Tensor != nil {
		tensors = append(tensors, tensor.Named{Name: family.Head, Tensor: m.Head.Tensor})
	}
	verdict := fit.Check(m.Config, tensors)
	if verdict.IsWhole() {
		verdict.Summary = "In its trainer's layout it has all that " + verdict.Class + " needs, and it can be converted to that."
	}
	return verdict
}
