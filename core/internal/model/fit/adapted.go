package fit

import (
	"depickle/core/internal/model/adapter"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
)

// BeneathAdapter judges the model under a state's LoRA layers. Even a whole one does not
// load as its plain class, so the verdict is never that it fits.
func BeneathAdapter(config tree.Node, state []tensor.Named) *Result {
	var base []tensor.Named
	for _, t := range state {
		if key := adapter.Parse(t.Name); key.Part == adapter.Plain || key.Part == adapter.Frozen {
			base = append(base, tensor.Named{Name: key.Name, Tensor: t.Tensor})
		}
	}
	if len(base) == 0 {
		return OfAdapter()
	}
	r := Check(config, base)
	if r.IsWhole() {
		return NotChecked(r.Class, "The "+r.Class+" under the LoRA layers is complete, "+
			"but the state loads only into a model that has the same LoRA layers.")
	}
	return r
}
