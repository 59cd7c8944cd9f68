package convert

import (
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

	r.Snippet = "from safetensors.torch import load_file\n\nstate_dict = load_file(\"OUTPUT/model.safetensors\")"
	var also []string
	if main := j.checkpoint.Main; main != nil {
		r.Metadata = main.Metadata
		if _, ok := j.checkpoint.File("adapter_config.json"); ok && strings.HasPrefix(main.Name, "adapter_model.") && j.options.MaxShardSize == 0 {
			r.FileName, also = "adapter_model.safetensors", []string{"adapter_config.json"}
			r.Snippet = "from peft import PeftModel\n\nmodel = PeftModel.from_pretrained(base_model, \"OUTPUT\")"
		}
	}
	if j.given.Exists() {
		if j.options.DType == "" {
			also = append(also, "config.json")
		} else {
			r.Config = j.given
		}
	}
	j.suggestLoader(r)
	_, err := j.carry(r, j.given.Get("vocab_size").Exists(), also...)
	return r, err
}

// suggestLoader picks the lines that load a sharded output, or one that transformers knows.
func (j *job) suggestLoader(r *export.Recipe) {
	switch {
	case r.FileName != "":
	case j.given.Get("model_type").Exists():
		r.Snippet = export.TransformersSnippet(j.given)
		j.note(finding.Finding{
			Severity: finding.Info, Code: "config-not-checked", Path: "config.json", Basis: finding.NotChecked,
			Message: "config.json is carried over. Whether the tensors fit it is not checked.",
		})
	case j.options.MaxShardSize > 0:
		r.Snippet = "from pathlib import Path\nfrom safetensors.torch import load_file\n\nstate_dict = {}\n" +
			"for shard in Path(\"OUTPUT\").glob(\"model*.safetensors\"):\n    state_dict |= load_file(shard)"
	}
}
