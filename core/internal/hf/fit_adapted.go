package hf

import (
	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// BeneathAdapter judges the model under a state's LoRA layers. Even a whole one does not
// load as its plain class, so the verdict is never that it fits.
func BeneathAdapter(config tree.Node, state []tensor.Named) *FitResult {
	var base []tensor.Named
	for _, t := range state {
		if key := adapter.Parse(t.Name); key.Part == adapter.Plain || key.Part == adapter.Frozen {
			base = append(base, tensor.Named{Name: key.Name, Tensor: t.Tensor})
		}
	}
	if len(base) == 0 {
		return OfAdapter()
	}
	r := CheckFit(config, base)
	if r.IsWhole() {
		return NotChecked(r.Class, "The "+r.Class+" under the LoRA layers is complete, "+
			"but the state loads only into a model that has the same LoRA layers.")
	}
	return r
}
