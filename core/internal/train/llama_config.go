package train

import (
	"cmp"

	"depickle/core/internal/tree"
)

// LlamaOfConfig reads a config.json of transformers 4 or 5. What it leaves to the class's defaults stays open.
func LlamaOfConfig(config tree.Node) Llama {
	r := newReader("config.json", config, nil)
	l := Llama{
		Width: r.size("hidden_size"), Layers: r.size("num_hidden_layers"), Heads: r.size("num_attention_heads"),
		KeyHeads: r.size("num_key_value_heads"), HeadSize: r.size("head_dim"), Inner: r.size("intermediate_size"),
		Vocab: r.size("vocab_size"), Context: r.size("max_position_embeddings"),
		Stated: Numerics{Epsilon: r.number("rms_norm_eps"), Theta: r.number("rope_theta")},
	}
	r.require("silu", "silu", "hidden_act")
	if l.Stated.Theta != 0 {
		l.Stated.Scaling.Kind = Unscaled
	}
	if key, rotary := r.get("rope_scaling", "rope_parameters"); rotary.Len() > 0 {
		inner := newReader("config.json's "+key, rotary, nil)
		_, kind := inner.get("rope_type", "type")
		l.Stated.Theta = cmp.Or(inner.number("rope_theta"), l.Stated.Theta)
		scaling := Scaling{
			Kind: kind.String(), Factor: inner.number("factor"), Low: inner.number("low_freq_factor"),
			High: inner.number("high_freq_factor"), OriginalContext: inner.size("original_max_position_embeddings"),
		}
		switch {
		case !kind.IsSet() || scaling.Kind == Unscaled:
			scaling = Scaling{Kind: Unscaled}
		case scaling.Kind == LinearScaling && scaling.Factor > 0:
			scaling = Scaling{Kind: LinearScaling, Factor: scaling.Factor}
		case scaling.Kind != Llama3Scaling || scaling.Factor*scaling.Low*scaling.High == 0 || scaling.OriginalContext == 0:
			r.reject(key, rotary)
		}
		l.Stated.Scaling, r.err = scaling, cmp.Or(r.err, inner.err)
	}
	l.Source, l.Err, l.Foreign = r.source, r.err, r.foreign
	return l
}
