package hf

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/testing/fixture"
)

func TestSettingsHaveTheDefaultsOfTheirClass(t *testing.T) {
	for _, test := range []struct {
		config string
		keys   []string
		want   string
	}{
		{`{"model_type": "gpt2"}`, []string{"tie_word_embeddings"}, "true"},
		{`{"model_type": "llama"}`, []string{"tie_word_embeddings"}, "false"},
		{`{"model_type": "gpt2", "hidden_size": 48}`, []string{"n_embd"}, "48"},
		{`{"model_type": "gpt2", "n_embd": 48}`, []string{"hidden_size"}, "48"},
		{`{"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4, "head_dim": null}`, []string{"head_dim"}, "16"},
		{`{"model_type": "llava", "text_config": {"model_type": "qwen2"}}`, []string{"text_config", "vocab_size"}, "151936"},
		{`{"model_type": "bart", "id2label": {"0": "no", "1": "yes"}}`, []string{"num_labels"}, "2"},
		{`{"model_type": "new", "width": 5}`, []string{"width"}, "5"},
	} {
		if got := SettingOf(parse(t, test.config), test.keys...); !equal((&evaluation{}).fromNode(got, 0), (&evaluation{}).fromNode(parse(t, test.want), 0)) {
			t.Errorf("%s of %s is %s, want %s", test.keys, test.config, got, test.want)
		}
	}
}

func TestEmbeddingsHeadsAndTies(t *testing.T) {
	for _, test := range []struct{ config, class, embedding, head, tiedTo string }{
		{`{"model_type": "llama"}`, "LlamaForCausalLM", "model.embed_tokens", "lm_head", ""},
		{`{"model_type": "llama"}`, "LlamaForSequenceClassification", "model.embed_tokens", "", ""},
		{`{"model_type": "gpt2"}`, "GPT2LMHeadModel", "transformer.wte", "lm_head", "transformer.wte.weight"},
		{`{"model_type": "t5"}`, "T5ForConditionalGeneration", "shared", "lm_head", "shared.weight"},
		{`{"model_type": "whisper"}`, "WhisperForConditionalGeneration", "model.decoder.embed_tokens", "proj_out", "model.decoder.embed_tokens.weight"},
		{`{"model_type": "bert"}`, "BertForMaskedLM", "bert.embeddings.word_embeddings", "cls.predictions.decoder", "bert.embeddings.word_embeddings.weight"},
		{
			`{"model_type": "llava", "text_config": {"model_type": "llama", "tie_word_embeddings": true}}`, "LlavaForConditionalGeneration",
			"model.language_model.embed_tokens", "lm_head", "model.language_model.embed_tokens.weight",
		},
	} {
		c, ok := ClassNamed(parse(t, test.config), test.class)
		if !ok {
			t.Fatalf("the table lacks %s", test.class)
		}
		if head, _ := c.Parameter(c.Head + ".weight"); c.Embedding != test.embedding || c.Head != test.head || head.TiedTo != test.tiedTo {
			t.Errorf("%s: embedding %q, head %q, tied to %q", test.class, c.Embedding, c.Head, head.TiedTo)
		}
	}
}

func TestLocateFindsThePiecesOfFusedExperts(t *testing.T) {
	c, _ := ClassNamed(parse(t, `{"model_type": "mixtral", "num_hidden_layers": 1}`), "MixtralForCausalLM")
	located := c.Locate([]tensor.Named{{Name: "model.layers.0.block_sparse_moe.experts.5.w3.weight"}, {Name: "norm.weight"}})
	up := located["model.layers.0.mlp.experts.gate_up_proj"]
	if len(up) != 1 || up[0].Expert != 5 || up[0].Part != 1 || up[0].Parts != 2 || !up[0].Converted {
		t.Errorf("gate_up_proj has %+v", up)
	}
	if norm := located["model.norm.weight"]; len(norm) != 1 || norm[0].Expert != -1 || norm[0].Converted {
		t.Errorf("norm has %+v", norm)
	}
}

func TestAConfigThatHoldsItselfEnds(t *testing.T) {
	config := tree.NewDict()
	config.Put("model_type", "llama")
	for i := range 30 {
		config.Put(fmt.Sprint("self", i), tree.Of(config))
	}
	if r := CheckFit(tree.Of(config), nil); r.IsWhole() {
		t.Error(r.Summary)
	}
}

// Whatever a key holds, one tensor of a model never fits.
func TestAnyValueOfAnyKeyGetsAVerdict(t *testing.T) {
	models := census(t, "5")
	values := []string{`null`, `true`, `-1`, `0`, `0.5`, `1e300`, `"$x"`, `""`, `[]`, `[null, [1], "a"]`, `{}`, `{"model_type": "llava"}`}
	fixture.Property(t, 400, func(r *rapid.T) {
		model := models[rapid.IntRange(0, len(models)-1).Draw(r, "model")]
		var keys []string
		for key := range model.config.Children() {
			keys = append(keys, key.String())
		}
		config := tree.Copy(model.config)
		for _, key := range rapid.SliceOfN(rapid.SampledFrom(keys), 1, 3).Draw(r, "keys") {
			config.Put(key, parse(t, rapid.SampledFrom(values).Draw(r, key)))
		}
		state := model.states[0]
		if got := CheckFit(tree.Of(config), slices.Clone(state[len(state)-1:])); got.IsWhole() && len(state) > 2 || got.Summary == "" {
			r.Errorf("%s: %s", model.class, got.Summary)
		}
	})
}
