package train

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// LlamaNames maps a trainer's names to those of transformers, without the family's prefix.
type LlamaNames struct {
	Landmark string            // the tensor by which these names are known
	Layers   string            // what comes before a layer's number
	Top      map[string]string // outside the layers
	InLayer  map[string]string
	Fused    bool           // queries, keys and values are one tensor
	Tables   *regexp.Regexp // constants that transformers makes itself
}

const (
	// FusedQKV is the role of a fused projection, which has all queries, all keys, all values.
	FusedQKV = "self_attn.qkv_proj.weight"
	// GroupedQKV is a trainer's name for one that has, for each key head, its queries, its keys, its values.
	GroupedQKV = "attn.attn.weight"
)

// Role returns what transformers calls a tensor, or "" if the name is not the trainer's.
func (n *LlamaNames) Role(name string) string {
	rest, inLayer := strings.CutPrefix(name, n.Layers)
	if !inLayer {
		return n.Top[name]
	}
	number, rest, _ := strings.Cut(rest, ".")
	layer, err := strconv.Atoi(number)
	if err != nil || layer < 0 || layer >= hf.MaxLayers || n.InLayer[rest] == "" {
		return ""
	}
	return fmt.Sprintf("layers.%d.%s", layer, n.InLayer[rest])
}

// Own returns the shortest of the trainer's names for a role.
func (n *LlamaNames) Own(role string) string {
	start, names := "", n.Top
	_, layer, role, inLayer := tensor.SplitLayer(role)
	if inLayer {
		start, names = fmt.Sprintf("%s%d.", n.Layers, layer), n.InLayer
	}
	spellings := lists.Where(slices.Collect(maps.Keys(names)), func(own string) bool { return names[own] == role })
	return start + slices.MinFunc(spellings, func(a, b string) int { return len(a) - len(b) })
}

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
	switch s.Kind {
	case LinearScaling:
		return hf.Dict("rope_type", s.Kind, "factor", s.Factor)
	case Llama3Scaling:
		return hf.Dict("rope_type", s.Kind, "factor", s.Factor,
			"low_freq_factor", s.Low, "high_freq_factor", s.High, "original_max_position_embeddings", s.OriginalContext)
	}
	return tree.Of(nil)
}

// OfLlama returns the trainer whose names for a Llama the weights have, or nil.
// Meta's names are so widely copied that the trainer may be Unknown.
func OfLlama(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (*Trainer, Llama) {
	var root tree.Node
	if c.Main != nil {
		root = c.Main.Root
	}
	for _, t := range trainers {
		if t.llamaNames == nil || !t.llamaNames.occurIn(weights) {
			continue
		}
		if l, wrote := t.llamaSettings(c, root); wrote {
			l.Names = t.llamaNames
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

// A reader takes settings out of a dict. It remembers which, since any other may change the forward pass.
type reader struct {
	source  string
	dict    tree.Node
	known   []string
	foreign []string
	err     error
}

func newReader(source string, dict tree.Node, err error) *reader {
	if err == nil && (dict.Kind() != tree.Dict || dict.Len() == 0) {
		err = diag.Errorf("bad-config", "Replace it with the model's own.", "%s holds no settings", source)
	}
	return &reader{source: source, dict: dict, err: err}
}

// get returns the first of a setting's spellings that is set.
func (r *reader) get(keys ...string) (key string, value tree.Node) {
	r.known = append(r.known, keys...)
	for _, key := range keys {
		if r.dict.Get(key).IsSet() {
			return key, r.dict.Get(key)
		}
	}
	return keys[0], tree.Node{}
}

func (r *reader) refuse(key, wanted string) {
	r.err = cmp.Or[error](r.err, diag.Errorf("bad-config", "Write it as "+wanted+", without quotes.",
		"%s gives %s as %s", r.source, key, tree.Repr(r.dict.Get(key), 40)))
}

// number returns a positive number, or 0 if it is not set.
func (r *reader) number(keys ...string) float64 {
	key, value := r.get(keys...)
	number, _ := value.Float()
	if valid := number > 0 && !math.IsInf(number, 0) && value.Kind() != tree.Bool; value.IsSet() && !valid {
		r.refuse(key, "a positive number")
		return 0
	}
	return number
}

// size returns a positive whole number, or 0 if it is not set.
func (r *reader) size(key string) int64 {
	number := r.number(key)
	if number != math.Trunc(number) || number > math.MaxInt32 {
		r.refuse(key, "a whole number")
		return 0
	}
	return int64(number)
}

func (r *reader) flag(key string) bool {
	_, value := r.get(key)
	if value.IsSet() && value.Kind() != tree.Bool {
		r.refuse(key, "true or false")
	}
	set, _ := value.Bool()
	return set
}

// ignore passes over settings that leave the logits as they are, or that the shapes show.
func (r *reader) ignore(keys string) { r.known = append(r.known, strings.Fields(keys)...) }

// require notes a setting that is not as Llama has it. The trainer's default stands for one that is absent.
func (r *reader) require(wanted, fallback any, keys ...string) {
	key, value := r.get(keys...)
	if !value.IsSet() {
		value = tree.Of(fallback)
	}
	got, isNumber := value.Float()
	want, _ := tree.Of(wanted).Float()
	if isNumber && got != want || !isNumber && value.String() != tree.Of(wanted).String() {
		r.reject(key, value)
	}
}

func (r *reader) reject(key string, value tree.Node) {
	r.foreign = append(r.foreign, human.Clip(key, 60)+" = "+tree.Repr(value, 60))
}

// finish completes l with the faults, and with each setting that nobody asked for and that is switched on.
func (r *reader) finish(l Llama) Llama {
	for key, value := range r.dict.Children() {
		number, isNumber := value.Float()
		on, isFlag := value.Bool()
		isOff := !value.IsSet() || isFlag && !on || isNumber && number == 0
		if !isOff && !slices.Contains(r.known, key.String()) {
			r.reject(key.String(), value)
		}
	}
	l.Source, l.Err = r.source, r.err
	if r.err == nil {
		l.Foreign = r.foreign
	}
	return l
}
