package convert

import (
	"slices"

	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// plainOutput exports the weights with their layout unchanged.
func (j *job) plainOutput() export.Output {
	r := j.start(j.plainTitle())
	var repeats []tensor.Named
	r.Entries = make([]export.Entry, len(j.weights.Tensors))
	for i, original := range tensor.Originals(j.weights.Tensors) {
		r.Entries[i].Named = j.weights.Tensors[i]
		if original != i {
			repeats = append(repeats, j.weights.Tensors[i])
		}
	}
	change(r, export.Added, "copies of tied tensors", "Tied tensors are each written in full, because safetensors cannot share bytes.", repeats)
	j.leaveOut(r)
	j.leaveOutSettings(r)

	if main := j.checkpoint.Main; main != nil {
		r.Metadata = main.Metadata
	}
	if j.options.DType != "" || j.given.Get("transformers_weights").Exists() {
		r.Config = j.given // which export then fits to the output
	}
	j.notePartSelected()
	return export.Output{Recipe: r, CarriesConfig: !r.Config.Exists()}
}

// notePartSelected warns where the fit may have no proof that the rest is missed.
func (j *job) notePartSelected() {
	isWholeStateDict := j.options.Select == "" || len(j.weights.Other) == 0 ||
		slices.Contains(j.checkpoint.Candidates(), j.weights.Path) || j.checkpoint.Part(j.options.Select) != nil
	isForLibrary := j.given.Get("model_type").Exists() || j.given.Get("_diffusers_version").Exists()
	if isWholeStateDict || !isForLibrary || hf.CheckFit(j.given, j.weights.Tensors).Verdict != diag.FitNotChecked {
		return
	}
	j.note(diag.Diagnostic{
		Severity: diag.Warning, Code: "config-not-checked", Path: "config.json", Basis: diag.NotChecked,
		Message: "config.json is carried over, but only a part of the state dict is selected.",
		Fix:     "Load it with the class of that part: transformers fills missing weights with random values.",
	})
}

func (j *job) plainTitle() string {
	const title = "A safetensors file of the weights, "
	isCast := func(t tensor.Named) bool { return t.DType().IsFloat() && t.DType() != j.options.DType }
	switch {
	case j.options.DType != "" && slices.ContainsFunc(j.weights.Tensors, isCast):
		return title + "cast to " + j.options.DType.Torch()
	case len(j.unwrapped) > 0:
		return title + "under the model's own names"
	}
	return title + "unchanged"
}
