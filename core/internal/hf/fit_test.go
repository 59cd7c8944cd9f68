package hf_test

import (
	"slices"
	"strings"
	"testing"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

type edit func(config *tree.Container, tensors []tensor.Named) []tensor.Named

func set(key string, value any) edit {
	return func(config *tree.Container, tensors []tensor.Named) []tensor.Named {
		config.Put(key, value)
		return tensors
	}
}

func drop(part string) edit {
	return func(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
		return lists.Where(tensors, func(t tensor.Named) bool { return !strings.Contains(t.Name, part) })
	}
}

func add(name string) edit {
	return func(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
		return append(tensors, tensor.Named{Name: name, Tensor: tensor.Zeros(tensor.F32, tensor.Shape{2})})
	}
}

// rename replaces the first occurrence in each name, so an empty one adds a prefix.
func rename(from, to string) edit {
	return func(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
		for i := range tensors {
			tensors[i].Name = strings.Replace(tensors[i].Name, from, to, 1)
		}
		return tensors
	}
}

func twice(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
	return slices.Concat(rename("", "student.")(nil, slices.Clone(tensors)), rename("", "teacher.")(nil, tensors))
}

func TestVerdictsAndCauses(t *testing.T) {
	const llama, fits, misfit, unknown = "LlamaForCausalLM", diag.Fits, diag.DoesNotFit, diag.FitNotChecked
	models, tied := census(t, "5"), set("tie_word_embeddings", true)
	for name, test := range map[string]struct {
		class string
		edits []edit
		want  diag.FitVerdict
		says  string
	}{
		"rotary buffer":      {llama, []edit{add("model.layers.0.self_attn.rotary_emb.inv_freq")}, fits, ""},
		"tied, no head":      {llama, []edit{tied, drop("lm_head")}, fits, ""},
		"tied, only head":    {llama, []edit{tied, drop("embed_tokens")}, fits, "4 does not"},
		"tied, neither":      {llama, []edit{tied, drop("embed_tokens"), drop("lm_head")}, misfit, "embed_tokens"},
		"bare body and head": {llama, []edit{rename("model.", "")}, fits, "4 does not"},
		"no class":           {llama, []edit{set("architectures", nil)}, fits, ""},
		"untied, no head":    {llama, []edit{drop("lm_head")}, misfit, "tie_word_embeddings"},
		"one part":           {llama, []edit{drop("layers.1.")}, misfit, "one part"},
		"value head":         {llama, []edit{add("v_head.weight")}, misfit, "another head"},
		"stray bias":         {llama, []edit{add("model.layers.0.self_attn.q_proj.bias")}, misfit, "changed code"},
		"a layer too many":   {llama, []edit{set("num_hidden_layers", 1)}, misfit, "another model"},
		"endless layers":     {llama, []edit{set("num_hidden_layers", int64(1)<<60)}, misfit, "one part"},
		"resized":            {llama, []edit{set("vocab_size", 7)}, misfit, "resized"},
		"PEFT":               {llama, []edit{rename("", "base_model.model.")}, misfit, "Merge"},
		"compiled":           {llama, []edit{rename(".mlp.", "._orig_mod.mlp.")}, misfit, "torch.compile"},
		"Lightning":          {llama, []edit{rename("", "model."), add("loss.weight")}, misfit, "--to transformers"},
		"two models":         {llama, []edit{twice}, misfit, "student., teacher."},
		"quantized":          {llama, []edit{add("model.layers.0.mlp.up_proj.qweight")}, unknown, ""},
		"own code":           {llama, []edit{drop("layers.1."), set("auto_map", parse(t, `{"AutoModel": "own.Model"}`))}, unknown, ""},

		"BERT, a layer":       {"BertForMaskedLM", []edit{drop("layer.1.")}, misfit, "bert.encoder.layer.1"},
		"BERT, a tensor":      {"BertForMaskedLM", []edit{drop("layer.1.output.dense.bias")}, unknown, ""},
		"BERT, vocabulary":    {"BertForMaskedLM", []edit{set("vocab_size", 7)}, misfit, "word_embeddings"},
		"BERT, width":         {"BertForMaskedLM", []edit{set("hidden_size", 7)}, misfit, "word_embeddings"},
		"BERT, Lightning":     {"BertForMaskedLM", []edit{rename("", "net.")}, misfit, "--to transformers"},
		"BERT, checkpointing": {"BertForMaskedLM", []edit{rename(".attention.", "._checkpoint_wrapped_module.attention.")}, misfit, "FSDP"},
		"T5, encoder":         {"T5ForConditionalGeneration", []edit{drop("encoder.block.2.")}, misfit, "encoder.block.2"},
		"BART, decoder":       {"BartForConditionalGeneration", []edit{drop("decoder.layers.")}, misfit, "decoder.layers.0"},
		"LLaVA, text":         {"LlavaForConditionalGeneration", []edit{drop("language_model.layers.1.")}, misfit, "language_model.layers.1"},
		"LLaVA, vision":       {"LlavaForConditionalGeneration", []edit{drop("encoder.layers.1.")}, misfit, "encoder.layers.1"},
	} {
		model := models[slices.IndexFunc(models, func(m built) bool { return m.class == test.class })]
		config, tensors := tree.Copy(model.config), slices.Clone(model.states[0])
		for _, apply := range test.edits {
			tensors = apply(config, tensors)
		}
		got, said := hf.CheckFit(tree.Of(config), tensors), ""
		for _, f := range got.Findings() {
			said += f.Message + " " + f.Fix
		}
		if got.Verdict != test.want || !strings.Contains(said, test.says) || test.says == "" && said != "" {
			t.Errorf("%s: %s, %q; want %s, %q", name, got.Verdict, said, test.want, test.says)
		}
	}
}
