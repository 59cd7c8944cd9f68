package convert

import (
	"slices"
	"strings"

	"depickle/core/export"
	"depickle/core/finding"
	"depickle/core/tensor"
)

// plainRecipe exports the weights with their names and bytes unchanged.
func (j *job) plainRecipe() (*export.Recipe, error) {
	r := j.start("A safetensors file of the weights, unchanged")
	var repeats []tensor.Named
	seen := map[any]bool{}
	for _, t := range j.weights.Tensors {
		r.Entries = append(r.Entries, export.Entry{Named: t})
		if identity := t.Identity(); seen[identity] {
			repeats = append(repeats, t)
		} else {
			seen[identity] = true
		}
	}
	change(r, export.Added, "copies of tied tensors", "Tied tensors are each written in full, because safetensors cannot share bytes.", repeats)
	j.leaveOut(r)

	if main := j.checkpoint.Main; main != nil {
		r.Metadata = main.Metadata
	}
	also := j.suitLoader(r)
	if j.options.DType != "" || j.given.Get("transformers_weights").Exists() {
		r.Config = j.given // which export then fits to the output
	} else {
		also = append(also, "config.json")
	}
	_, err := j.carry(r, j.given.Get("vocab_size").Exists(), also...)
	return r, err
}

// suitLoader names the output as the library that wrote the source looks for it, and
// picks the lines that load it. It returns the files that this library also needs.
func (j *job) suitLoader(r *export.Recipe) (also []string) {
	_, hasAdapterConfig := j.checkpoint.File("adapter_config.json")
	switch main := j.checkpoint.Main; {
	case hasAdapterConfig && main != nil && strings.HasPrefix(main.Name, "adapter_model."):
		if j.options.MaxShardSize > 0 {
			j.options.MaxShardSize = 0
			j.note(finding.Finding{Severity: finding.Info, Code: "unused-option", Message: "The shard size is not used, because PEFT reads an adapter from one file only."})
		}
		r.FileName = "adapter_model.safetensors"
		r.Snippet = "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, \"OUTPUT\")"
		return []string{"adapter_config.json"}
	case j.given.Get("_diffusers_version").Exists():
		r.FileName = "diffusion_pytorch_model.safetensors"
		r.Snippet = "from diffusers import AutoModel\n\nmodel = AutoModel.from_pretrained(\"OUTPUT\")"
	case j.given.Get("model_type").Exists():
		r.Snippet = export.TransformersSnippet(j.given)
	case j.options.MaxShardSize > 0:
		r.Snippet = "from pathlib import Path\nfrom safetensors.torch import load_file\n\nstate_dict = {}\n" +
			"for shard in Path(\"OUTPUT\").glob(\"model*.safetensors\"):\n    state_dict |= load_file(shard)"
		return nil
	default:
		r.Snippet = "from safetensors.torch import load_file\n\nstate_dict = load_file(\"OUTPUT/model.safetensors\")"
		return nil
	}
	j.noteUncheckedConfig()
	return nil
}

func (j *job) noteUncheckedConfig() {
	note := finding.Finding{
		Severity: finding.Info, Code: "config-not-checked", Path: "config.json", Basis: finding.NotChecked,
		Message: "config.json is carried over. Whether the tensors fit it is not checked.",
	}
	if j.options.Select != "" && len(j.weights.Other) > 0 && !slices.Contains(j.checkpoint.Candidates(), j.weights.Path) && j.checkpoint.Part(j.options.Select) == nil {
		note.Severity, note.Message = finding.Warning, "config.json is carried over, but only a part of the state dict is selected."
		note.Fix = "Load it with the class of that part: transformers fills missing weights with random values."
	}
	j.note(note)
}
