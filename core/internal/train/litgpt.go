package train

import (
	"cmp"
	"regexp"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// LitGPT is Lightning-AI/litgpt.
var LitGPT = &Trainer{Name: "litgpt", llamaNames: litGPTNames, llamaSettings: litGPTSettings}

var litGPTNames = &LlamaNames{
	Landmark: "transformer.h.0.norm_1.weight",
	Layers:   "transformer.h.",
	Top: map[string]string{
		"transformer.wte.weight":  "embed_tokens.weight",
		"transformer.ln_f.weight": "norm.weight",
		"lm_head.weight":          hf.Head,
	},
	InLayer: map[string]string{
		"attn.qkv.weight":  FusedQKV,
		GroupedQKV:         FusedQKV, // The name changed together with the order.
		"attn.proj.weight": "self_attn.o_proj.weight",
		"mlp.fc_1.weight":  "mlp.gate_proj.weight",
		"mlp.fc_2.weight":  "mlp.up_proj.weight",
		"mlp.proj.weight":  "mlp.down_proj.weight",
		"norm_1.weight":    "input_layernorm.weight",
		"norm_2.weight":    "post_attention_layernorm.weight",
	},
	Fused:  true,
	Tables: regexp.MustCompile(`^(cos|sin)$`),
}

var errNoLitGPTConfig = diag.Errorf("need-config", "Add the model_config.yaml that litgpt saved beside it.",
	"litgpt gives Llama and Gemma the same names, and only its config tells them apart")

// litGPTSettings takes litgpt's defaults for what an older config lacks.
func litGPTSettings(c *checkpoint.Checkpoint, _ tree.Node) (Llama, bool) {
	var r *reader
	if file, found := c.File("model_config.yaml"); found {
		config, err := tree.ReadYAML(file)
		r = newReader("model_config.yaml", config, err)
	} else if config, err := c.JSON("lit_config.json"); config.Exists() || err != nil {
		r = newReader("lit_config.json", config, err)
	} else {
		return Llama{Err: errNoLitGPTConfig}, true
	}
	l := Llama{
		Width: r.size("n_embd"), Layers: r.size("n_layer"), Heads: r.size("n_head"), KeyHeads: r.size("n_query_groups"),
		HeadSize: r.size("head_size"), Inner: r.size("intermediate_size"),
		Vocab: r.size("padded_vocab_size"), Context: r.size("block_size"),
		Stated:        Numerics{Epsilon: r.number("norm_eps"), Theta: r.number("rope_base"), Scaling: litGPTScaling(r)},
		Fixed:         Numerics{Epsilon: 1e-5, Theta: 10_000},
		AdjacentPairs: r.flag("rope_interleave"),
	}
	l.KeyHeads = cmp.Or(l.KeyHeads, l.Heads)
	if _, name := r.get("name"); strings.Contains(name.String(), "Gemma") { // By its name alone, a model's norms add 1.
		r.reject("name", name)
	}
	r.require("RMSNorm", "LayerNorm", "norm_class_name", "_norm_class")
	r.require("LLaMAMLP", "GptNeoxMLP", "mlp_class_name", "_mlp_class")
	r.require(1, 0.25, "rotary_percentage")
	r.require(false, true, "parallel_residual")
	r.require(false, true, "bias")
	r.require(true, true, "norm_1")
	r.require(true, true, "norm_2")
	r.ignore("hf_config org vocab_size padding_multiple gelu_approximate norm_qk_type routed_scaling_factor")
	// A model that was trained with adapters keeps their settings after the merge.
	r.ignore("lora_r lora_alpha lora_dropout lora_query lora_key lora_value lora_projection lora_mlp lora_head")
	return r.finish(l), true
}

func litGPTScaling(r *reader) Scaling {
	ratio := cmp.Or(r.number("rope_condense_ratio", "condense_ratio"), 1)
	key, adjustments := r.get("rope_adjustments")
	scaling := Scaling{Kind: LinearScaling, Factor: 1}
	if adjustments.IsSet() {
		inner := newReader(r.source+"'s "+key, adjustments, nil)
		scaling.Factor, scaling.OriginalContext = inner.number("factor"), inner.size("original_max_seq_len")
		scaling.Low, scaling.High = inner.number("low_freq_factor"), inner.number("high_freq_factor")
		isLlama3 := scaling.Low > 0 && scaling.High > scaling.Low && scaling.OriginalContext > 0 && ratio == 1
		isLinear := scaling.Low == 0 && scaling.High == 0
		if len(inner.finish(Llama{}).Foreign) > 0 || scaling.Factor == 0 || !isLlama3 && !isLinear {
			r.reject(key, adjustments)
		}
		r.err = cmp.Or(r.err, inner.err)
		if isLlama3 {
			scaling.Kind = Llama3Scaling
			return scaling
		}
	}
	if scaling.Factor*ratio == 1 {
		return Scaling{Kind: Unscaled}
	}
	return Scaling{Kind: LinearScaling, Factor: scaling.Factor * ratio}
}
