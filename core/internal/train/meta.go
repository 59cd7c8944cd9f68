package train

import (
	"cmp"
	"regexp"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
)

// Meta is Meta's reference code, and what writes its format beside a params.json, as torchtune does.
var Meta = &Trainer{Name: "Meta", llamaNames: metaNames, llamaSettings: metaSettings}

var metaNames = &LlamaNames{
	Landmark: "layers.0.attention_norm.weight",
	Layers:   "layers.",
	Top: map[string]string{
		"tok_embeddings.weight": "embed_tokens.weight",
		"norm.weight":           "norm.weight",
		"output.weight":         hf.Head,
		"lm_head.weight":        hf.Head, // later torchtitan
	},
	InLayer: map[string]string{
		"attention.wq.weight":    "self_attn.q_proj.weight",
		"attention.wk.weight":    "self_attn.k_proj.weight",
		"attention.wv.weight":    "self_attn.v_proj.weight",
		"attention.wo.weight":    "self_attn.o_proj.weight",
		"feed_forward.w1.weight": "mlp.gate_proj.weight",
		"feed_forward.w2.weight": "mlp.down_proj.weight",
		"feed_forward.w3.weight": "mlp.up_proj.weight",
		"attention_norm.weight":  "input_layernorm.weight",
		"ffn_norm.weight":        "post_attention_layernorm.weight",
		// later torchtitan
		"attention.qkv_linear.wq.weight": "self_attn.q_proj.weight",
		"attention.qkv_linear.wk.weight": "self_attn.k_proj.weight",
		"attention.qkv_linear.wv.weight": "self_attn.v_proj.weight",
	},
	Tables: regexp.MustCompile(`\brope\.freqs$|^freqs_(cis|cos|sin)$`),
}

// hasLlama3Vocabulary tells Llama 3 from its forerunners, which have a quarter of its tokens.
func hasLlama3Vocabulary(root tree.Node) bool {
	embedding := root.Get("tok_embeddings.weight").Tensor()
	return embedding != nil && len(embedding.Shape()) == 2 && embedding.Shape()[0] >= 128_000
}

func metaSettings(c *checkpoint.Checkpoint, root tree.Node) (Llama, bool) {
	params, err := c.JSON("params.json")
	if !params.Exists() && err == nil {
		return Llama{}, false
	}
	if params.Get("model").Kind() == tree.Dict {
		params = params.Get("model")
	}
	r := newReader("params.json", params, err)
	l := readModelArgs(r)
	l.Stated.Theta, l.Stated.Scaling = r.number("rope_theta"), Scaling{Kind: Unscaled}
	factor, high := r.number("rope_scaling_factor", "rope_scale_factor"), r.number("rope_high_freq_factor")
	scaled := r.flag("use_scaled_rope")
	if scaled {
		// Meta's code says 8 for every model, but Llama 3.2's 1B and 3B were trained with 32. So no factor is fixed.
		l.Stated.Scaling = Llama31(factor)
		l.Stated.Scaling.High = cmp.Or(high, l.Stated.Scaling.High)
	}
	// The default base is 10000 in the code of Llama 1 and 2, and 500000 in that of Llama 3.
	switch {
	case c.Main != nil && c.Main.Format == assemble.Llama3Ranks:
		l.Fixed.Theta = 500_000
	case !scaled && !hasLlama3Vocabulary(root):
		l.Fixed.Theta = 10_000
	}
	return r.finish(l), true
}

// readModelArgs reads the fields of Meta's ModelArgs, which others have copied.
func readModelArgs(r *reader) Llama {
	l := Llama{
		Width: r.size("dim"), Layers: r.size("n_layers"), Heads: r.size("n_heads"), KeyHeads: r.size("n_kv_heads"),
		HeadSize: r.size("head_dim"), Inner: r.size("hidden_dim"), Context: r.size("max_seq_len"),
		Stated: Numerics{Epsilon: r.number("norm_eps")}, Fixed: Numerics{Epsilon: 1e-5}, AdjacentPairs: true,
	}
	l.KeyHeads = cmp.Or(l.KeyHeads, l.Heads)
	r.ignore("vocab_size multiple_of ffn_dim_multiplier max_batch_size dropout")
	for _, key := range []string{"vision_chunk_size", "vision_num_cross_attention_layers"} {
		r.require(-1, -1, key)
	}
	r.ignore("vision_max_num_chunks")
	if vocab, _ := r.dict.Get("vocab_size").Int(); vocab != -1 { // which leaves it to the tokenizer
		l.Vocab = r.size("vocab_size")
	}
	return l
}
