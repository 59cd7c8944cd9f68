package train

import (
	"cmp"
	"regexp"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// A llamaCode is a trainer's own implementation of Llama.
type llamaCode struct {
	names *LlamaNames
	// settings reads what the files record, if this trainer wrote them.
	settings func(c *checkpoint.Checkpoint, root tree.Node) (l Llama, wrote bool)
}

// LlamaNames maps a trainer's names to those of transformers, without the family's prefix.
type LlamaNames struct {
	Landmark string            // the tensor by which these names are known
	Layers   string            // what comes before a layer's number
	Top      map[string]string // outside the layers
	InLayer  map[string]string
	Tables   *regexp.Regexp // constants that transformers makes itself
}

// What a fused projection maps to, in place of a name.
const (
	StackedQKV = "stacked" // all queries, all keys, all values
	GroupedQKV = "grouped" // for each key head: its queries, its keys, its values
)

// A Llama is what a trainer's files and code say of its model. A size or a number that they leave open is 0.
type Llama struct {
	Names *LlamaNames
	// Source is where the settings were read. It is empty if nothing records them.
	Source string
	// Err says why they cannot be read, and Foreign lists those that make it another architecture.
	Err     error
	Foreign []string

	Width, Layers, Heads, KeyHeads, HeadSize, Inner, Vocab, Context int64

	// Stated is what the files say, and Fixed what the trainer's code does where they are silent.
	Stated, Fixed Numerics
	// AdjacentPairs is set if the rotary embedding turns neighbouring rows, and not rows half a head apart.
	AdjacentPairs bool
	// AlwaysTied is set if the code has one tensor for the head and the embedding.
	AlwaysTied bool
	// State starts the names of the training state that is saved among the weights.
	State []string
}

// Numerics are the settings that change the logits and that no shape shows.
type Numerics struct {
	Epsilon, Theta float64
	Scaling        Scaling
}

// Scaling stretches the rotary embedding over a longer context.
type Scaling struct {
	Kind            string // empty if it is not known
	Factor          float64
	Low, High       float64 // the frequency factors of Llama3Scaling
	OriginalContext int64
}

// The kinds of scaling, as transformers calls them.
const (
	Unscaled      = "default"
	LinearScaling = "linear"
	Llama3Scaling = "llama3"
)

// Llama31 returns the scaling of Llama 3.1 and later, whose other constants all implementations share.
func Llama31(factor float64) Scaling {
	return Scaling{Kind: Llama3Scaling, Factor: factor, Low: 1, High: 4, OriginalContext: 8192}
}

// Node returns the scaling as a config's rope_scaling.
func (s Scaling) Node() tree.Node {
	if s.Kind == "" || s.Kind == Unscaled {
		return tree.Of(nil)
	}
	scaling := tree.NewDict()
	scaling.Put("rope_type", s.Kind)
	scaling.Put("factor", s.Factor)
	if s.Kind == Llama3Scaling {
		scaling.Put("low_freq_factor", s.Low)
		scaling.Put("high_freq_factor", s.High)
		scaling.Put("original_max_position_embeddings", s.OriginalContext)
	}
	return tree.Of(scaling)
}

// OfLlama returns the trainer whose names for a Llama the weights have, or nil.
// Meta's names are so widely copied that the trainer may be Unknown.
func OfLlama(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (*Trainer, Llama) {
	var root tree.Node
	if c.Main != nil {
		root = c.Main.Root
	}
	for _, t := range trainers {
		if t.llama == nil || !t.llama.names.occurIn(weights) {
			continue
		}
		if l, wrote := t.llama.settings(c, root); wrote {
			l.Names = t.llama.names
			return t, l
		}
	}
	if metaNames.occurIn(weights) {
		return Unknown, Llama{Names: metaNames, AdjacentPairs: true}
	}
	return nil, Llama{}
}

func (n *LlamaNames) occurIn(weights *checkpoint.Weights) bool {
	return slices.ContainsFunc(weights.Tensors, func(t tensor.Named) bool { return t.Name == n.Landmark })
}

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
