package hf

import (
	"fmt"
	"regexp"
	"slices"

	"depickle/core/internal/tensor"
)

// Llama and the families that differ from it only in defaults, biases and two norms.
var (
	Llama = llamaLike("Llama", "llama",
		func(c Config) llamaExtras {
			return llamaExtras{qkvBias: c.Bool("attention_bias"), outputBias: c.Bool("attention_bias"), mlpBias: c.Bool("mlp_bias")}
		},
		Setting{Name: "vocab_size", Default: 32000},
		Setting{Name: "intermediate_size", Default: 11008},
		Setting{Name: "num_key_value_heads", Derive: everyHead},
		Setting{Name: "head_dim", Derive: widthPerHead},
		Setting{Name: "max_position_embeddings", Default: 2048},
		Setting{Name: "attention_bias", Default: false},
		Setting{Name: "mlp_bias", Default: false},
	)
	Mistral = llamaLike("Mistral", "mistral",
		func(Config) llamaExtras { return llamaExtras{} },
		Setting{Name: "vocab_size", Default: 32000},
		Setting{Name: "intermediate_size", Default: 14336},
		Setting{Name: "num_key_value_heads", Default: 8, Derive: everyHead},
		Setting{Name: "head_dim", Derive: widthPerHead},
		Setting{Name: "max_position_embeddings", Default: 131072},
		Setting{Name: "sliding_window", Default: 4096},
	)
	Qwen2 = llamaLike("Qwen2", "qwen2",
		func(Config) llamaExtras { return llamaExtras{qkvBias: true} },
		append(qwenSettings(), Setting{Name: "head_dim", Derive: widthPerHead})...,
	)
	Qwen3 = llamaLike("Qwen3", "qwen3",
		func(c Config) llamaExtras {
			return llamaExtras{qkvBias: c.Bool("attention_bias"), outputBias: c.Bool("attention_bias"), headNorms: true}
		},
		append(qwenSettings(), Setting{Name: "head_dim", Default: 128}, Setting{Name: "attention_bias", Default: false})...,
	)
)

func qwenSettings() []Setting {
	return []Setting{
		{Name: "vocab_size", Default: 151936},
		{Name: "intermediate_size", Default: 22016},
		{Name: "num_key_value_heads", Default: 32, Derive: everyHead},
		{Name: "max_position_embeddings", Default: 32768},
		{Name: "use_sliding_window", Default: false},
		{Name: "sliding_window", Default: 4096},
		{Name: "max_window_layers", Default: 28},
	}
}

func everyHead(c Config) int64 { return c.Int("num_attention_heads") }

func widthPerHead(c Config) int64 { return c.Int("hidden_size") / max(c.Int("num_attention_heads"), 1) }

// llamaExtras are the parameters that only some of these models have.
type llamaExtras struct{ qkvBias, outputBias, mlpBias, headNorms bool }

var rotaryBuffer = regexp.MustCompile(`\brotary_emb\.inv_freq$`)

func llamaLike(name, modelType string, extras func(Config) llamaExtras, own ...Setting) *Family {
	shared := []Setting{
		{Name: "hidden_size", Default: 4096},
		{Name: "num_hidden_layers", Default: 32},
		{Name: "num_attention_heads", Default: 32},
		{Name: "hidden_act", Default: "silu"},
		{Name: "rms_norm_eps", Default: 1e-6},
		{Name: "tie_word_embeddings", Default: false},
	}
	return &Family{
		Name: name, ModelType: modelType, Stem: name, Causal: name + "ForCausalLM", Prefix: "model.", Embedding: "embed_tokens.weight",
		Settings: slices.Concat(shared, own), buffers: rotaryBuffer, widthKey: "hidden_size", tokenHead: "score",
		body: func(c Config) []Parameter { return llamaBody(c, extras(c)) },
	}
}

func llamaBody(c Config, has llamaExtras) []Parameter {
	width, inner, headDim := c.Int("hidden_size"), c.Int("intermediate_size"), c.Int("head_dim")
	queries, keys := c.Int("num_attention_heads")*headDim, c.Int("num_key_value_heads")*headDim
	var all []Parameter
	module := func(name string, bias bool, weight ...int64) {
		all = append(all, Parameter{Name: name + ".weight", Shape: weight})
		if bias {
			all = append(all, Parameter{Name: name + ".bias", Shape: tensor.Shape{weight[0]}})
		}
	}
	module("embed_tokens", false, c.Int("vocab_size"), width)
	for layer := range min(c.Int("num_hidden_layers"), MaxLayers) {
		block := fmt.Sprintf("layers.%d.", layer)
		module(block+"self_attn.q_proj", has.qkvBias, queries, width)
		module(block+"self_attn.k_proj", has.qkvBias, keys, width)
		module(block+"self_attn.v_proj", has.qkvBias, keys, width)
		module(block+"self_attn.o_proj", has.outputBias, width, queries)
		if has.headNorms {
			module(block+"self_attn.q_norm", false, headDim)
			module(block+"self_attn.k_norm", false, headDim)
		}
		module(block+"mlp.gate_proj", has.mlpBias, inner, width)
		module(block+"mlp.up_proj", has.mlpBias, inner, width)
		module(block+"mlp.down_proj", has.mlpBias, width, inner)
		module(block+"input_layernorm", false, width)
		module(block+"post_attention_layernorm", false, width)
	}
	module("norm", false, width)
	return all
}
