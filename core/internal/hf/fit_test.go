package hf

import (
	"slices"
	"strings"
	"testing"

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

// replace changes the first occurrence in each name, so an empty one adds a prefix.
func replace(from, to string) edit {
	return func(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
		for i := range tensors {
			tensors[i].Name = strings.Replace(tensors[i].Name, from, to, 1)
		}
		return tensors
	}
}

// alias stores the tensors whose names hold one text also under names with another.
func alias(from, to string) edit {
	return func(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
		return append(tensors, replace(from, to)(nil, lists.Where(tensors, func(t tensor.Named) bool { return strings.Contains(t.Name, from) }))...)
	}
}

var ownClass = set("architectures", tree.Sequence(tree.List, tree.Of("RewardModel")))

func addPooler(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
	return append(tensors,
		tensor.Named{Name: "pooler.dense.weight", Tensor: tensor.Zeros(tensor.F32, tensor.Shape{768, 768})},
		tensor.Named{Name: "pooler.dense.bias", Tensor: tensor.Zeros(tensor.F32, tensor.Shape{768})})
}

func twice(_ *tree.Container, tensors []tensor.Named) []tensor.Named {
	return slices.Concat(replace("", "student.")(nil, slices.Clone(tensors)), replace("", "teacher.")(nil, tensors))
}

func TestVerdictsAndCauses(t *testing.T) {
	const bert = "BertForMaskedLM"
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
		"bare body and head": {llama, []edit{replace("model.", "")}, fits, "4 does not"},
		"no class":           {llama, []edit{set("architectures", nil)}, fits, ""},
		"untied, no head":    {llama, []edit{drop("lm_head")}, misfit, "tie_word_embeddings"},
		"one part":           {llama, []edit{drop("layers.1.")}, misfit, "one part"},
		"value head":         {llama, []edit{add("v_head.weight")}, fits, "drops v_head.weight"},
		"stray bias":         {llama, []edit{add("model.layers.0.self_attn.q_proj.bias")}, fits, "no place for 1 tensor"},
		"a layer too many":   {llama, []edit{set("num_hidden_layers", 1)}, misfit, "another model"},
		"endless layers":     {llama, []edit{set("num_hidden_layers", int64(1)<<60)}, misfit, "one part"},
		"resized":            {llama, []edit{set("vocab_size", 7)}, misfit, "resized"},
		"PEFT":               {llama, []edit{replace("", "base_model.model.")}, misfit, "Merge"},
		"compiled":           {llama, []edit{replace(".mlp.", "._orig_mod.mlp.")}, misfit, "torch.compile"},
		"Lightning":          {llama, []edit{replace("", "model."), add("loss.weight")}, misfit, "--to transformers"},
		"two models":         {llama, []edit{twice}, misfit, "student., teacher."},
		"quantized":          {llama, []edit{add("model.layers.0.mlp.up_proj.qweight")}, unknown, ""},
		"own code":           {llama, []edit{drop("layers.1."), set("auto_map", parse(t, `{"AutoModel": "own.Model"}`))}, unknown, ""},

		// transformers 5.17 loads one of the two, and lists neither as unexpected.
		"with and without prefix": {llama, []edit{alias("model.norm.", "norm.")}, misfit, "two names"},
		"old and new name":        {bert, []edit{alias("LayerNorm.weight", "LayerNorm.gamma")}, misfit, "two names"},
		"an expert twice":         {"MixtralForCausalLM", []edit{alias("model.layers.0.block_sparse_moe.experts.1.w1", "layers.0.block_sparse_moe.experts.1.w1")}, misfit, "two names"},

		"BERT, a layer":       {bert, []edit{drop("layer.1.")}, misfit, "bert.encoder.layer.1"},
		"BERT, a tensor":      {bert, []edit{drop("layer.1.output.dense.bias")}, misfit, "layer.1.output.dense.bias"},
		"BERT, vocabulary":    {bert, []edit{set("vocab_size", 7)}, misfit, "word_embeddings"},
		"BERT, width":         {bert, []edit{set("hidden_size", 24)}, misfit, "word_embeddings"},
		"BERT, Lightning":     {bert, []edit{replace("", "net.")}, misfit, "--to transformers"},
		"BERT, checkpointing": {bert, []edit{replace(".attention.", "._checkpoint_wrapped_module.attention.")}, misfit, "FSDP"},
		"BERT, old names":     {bert, []edit{replace("LayerNorm.weight", "LayerNorm.gamma"), replace("LayerNorm.bias", "LayerNorm.beta")}, fits, ""},
		"BERT, other heads":   {bert, []edit{add("cls.seq_relationship.bias"), add("bert.pooler.dense.bias")}, fits, "does not use"},
		"BERT, body alone":    {bert, []edit{drop("cls."), replace("bert.", ""), addPooler}, unknown, ""},
		"BERT, no head":       {bert, []edit{drop("cls.")}, misfit, "cls.predictions"},
		"BERT, no class":      {bert, []edit{set("architectures", nil), drop("transform.dense.bias")}, misfit, "transform.dense.bias"},
		"own class":           {llama, []edit{ownClass, add("reward.weight"), drop("lm_head")}, unknown, ""},
		"own class, a part":   {llama, []edit{ownClass, drop("layers.1.mlp")}, misfit, "layers.1.mlp"},
		"unknown type":        {llama, []edit{set("model_type", "new"), drop("layers.1.")}, unknown, ""},
		"unknown, compiled":   {llama, []edit{set("model_type", "new"), replace(".mlp.", "._orig_mod.mlp.")}, misfit, "torch.compile"},
		"unknown, in Fabric":  {llama, []edit{set("model_type", "new"), replace("", "_forward_module.")}, misfit, "wrapped"},
		"a head in FairScale": {llama, []edit{set("tie_word_embeddings", true), replace("lm_head.", "lm_head._fpw_module.")}, misfit, "FSDP"},
		"a layer that drafts": {llama, []edit{set("num_hidden_layers", 2), set("num_nextn_predict_layers", 1)}, fits, "does not use"},
		"padding past rows":   {llama, []edit{set("pad_token_id", 32000)}, misfit, "pad_token_id is 32000 and vocab_size is 32000"},
		"heads do not divide": {"GPT2LMHeadModel", []edit{set("n_head", 7)}, misfit, "n_embd is 768 and n_head is 7"},
		"layers were pruned":  {"Qwen2ForCausalLM", []edit{set("num_hidden_layers", 2), drop("layers.2.")}, misfit, "layer_types has 3 items"},
		"sizes are no sizes":  {llama, []edit{set("intermediate_size", "wide")}, unknown, ""},
		"an expert":           {"MixtralForCausalLM", []edit{drop("experts.1.")}, misfit, "block_sparse_moe.experts.1.w1.weight"},
		"one rank's experts":  {"MixtralForCausalLM", []edit{drop("experts.0.")}, misfit, "expert parallelism"},
		"a part of experts":   {"MixtralForCausalLM", []edit{drop(".w3.")}, misfit, "gate_up_proj"},
		"endless experts":     {"Qwen2MoeForCausalLM", []edit{set("num_experts", 1<<40)}, misfit, "another model"},
		"ViT, as stored":      {"ViTForImageClassification", []edit{drop("1.attention.attention.key.bias")}, misfit, "layer.1.attention.attention.key.bias"},
		"T5, encoder":         {"T5ForConditionalGeneration", []edit{drop("encoder.block.2.")}, misfit, "encoder.block.2"},
		"BART, decoder":       {"BartForConditionalGeneration", []edit{drop("decoder.layers.")}, misfit, "decoder.layers.0"},
		"LLaVA, text":         {"LlavaForConditionalGeneration", []edit{drop("language_model.model.layers.1.")}, misfit, "layers.1.self_attn"},
		"LLaVA, vision":       {"LlavaForConditionalGeneration", []edit{drop("encoder.layers.1.")}, misfit, "encoder.layers.1"},
	} {
		model := models[slices.IndexFunc(models, func(m built) bool { return m.class == test.class })]
		config, tensors := tree.Copy(model.config), slices.Clone(model.states[len(model.states)-1])
		for _, apply := range test.edits {
			tensors = apply(config, tensors)
		}
		got, said := CheckFit(tree.Of(config), tensors), ""
		for _, f := range got.Findings() {
			said += f.Message + " " + f.Fix
		}
		if got.Verdict != test.want || !strings.Contains(said, test.says) || test.says == "" && said != "" {
			t.Errorf("%s: %s, %q; want %s, %q", name, got.Verdict, said, test.want, test.says)
		}
	}
}
