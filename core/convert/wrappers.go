package convert

import (
	"context"
	"fmt"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// unwrap takes out of the names what the modules around a model put there.
func (j *job) unwrap(ctx context.Context) {
	unwrapped, renamed := model.Unwrap(j.weights)
	switch {
	case len(renamed) == 0:
	case j.wantsTransformers() || model.IsConfigured(ctx, j.checkpoint, unwrapped):
		j.weights, j.unwrapped = unwrapped, renamed
	default:
		j.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "wrapped-names", Path: human.Clip(renamed[0].Name, 300),
			Message: fmt.Sprintf("The names of %s hold a wrapper's step, such as %q. They are kept, "+
				"and the plain model will not load them.",
				human.Count(len(renamed), "tensor"), hf.WrapperIn(renamed[0].Name)),
			Fix: "Add the model's config.json, and those steps are removed. Or load it into a model that is wrapped in the same way.",
		})
	}
	if !j.wantsTransformers() {
		return
	}
	j.weights, j.outside = model.Inside(j.checkpoint, j.weights)
	if len(j.outside) > 0 {
		j.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "outside-the-model",
			Message: "These lie beside the model in the module that trained it, and are left out: " +
				human.List(namesOf(j.outside), 4) + ".",
			Fix: "If one of them is a head that you trained, export the weights as they are too.",
		})
	}
}

func namesOf(tensors []tensor.Named) []string {
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.Name
	}
	return names
}
