package hf

import (
	"fmt"
	"regexp"
	"strconv"

	"depickle/core/internal/tensor"
)

// GPT2 is OpenAI's GPT-2. Its blocks are made of Conv1D, which stores a weight as in × out.
var GPT2 = &Family{
	Name: "GPT-2", ModelType: "gpt2", Stem: "GPT2", Causal: "GPT2LMHeadModel", Prefix: "transformer.", Embedding: "wte.weight",
	Settings: []Setting{
		{Name: "vocab_size", Default: 50257},
		{Name: "n_positions", Alias: "max_position_embeddings", Default: 1024},
		{Name: "n_embd", Alias: "hidden_size", Default: 768},
		{Name: "n_layer", Alias: "num_hidden_layers", Default: 12},
		{Name: "n_inner", Derive: func(c Config) int64 { return 4 * c.Int("n_embd") }},
		{Name: "add_cross_attention", Default: false},
		{Name: "tie_word_embeddings", Default: true},
		{Name: "n_head", Alias: "num_attention_heads", Default: 12},
		{Name: "activation_function", Default: "gelu_new"},
		{Name: "layer_norm_epsilon", Default: 1e-5},
		{Name: "scale_attn_weights", Default: true},
		{Name: "scale_attn_by_inverse_layer_idx", Default: false},
		{Name: "reorder_and_upcast_attn", Default: false},
	},
	widthKey: "n_embd", tokenHead: "classifier",
	body: func(c Config) []Parameter {
		return GPT2Sizes{
			Vocab: c.Int("vocab_size"), Positions: c.Int("n_positions"), Width: c.Int("n_embd"), Inner: c.Int("n_inner"),
			Layers: c.Int("n_layer"), CrossAttention: c.Bool("add_cross_attention"),
		}.Parameters()
	},
	buffers: regexp.MustCompile(`^(transformer\.)?h\.\d+\.(attn|crossattention)\.(masked_)?bias$`),
}

// GPT2Landmark is the tensor by which a GPT-2 is known. Its shape shows the layout, which the square attn.c_proj cannot.
const GPT2Landmark = "h.0.attn.c_attn.weight"

// GPT2Sizes settle every shape of a GPT-2.
type GPT2Sizes struct {
	Vocab, Positions, Width, Inner, Layers int64
	CrossAttention                         bool
}

// Parameters lists those of GPT2Model.
func (s GPT2Sizes) Parameters() []Parameter {
	all := []Parameter{
		{Name: "wte.weight", Shape: tensor.Shape{s.Vocab, s.Width}},
		{Name: "wpe.weight", Shape: tensor.Shape{s.Positions, s.Width}},
	}
	module := func(name string, weight ...int64) {
		all = append(all,
			Parameter{Name: name + ".weight", Shape: weight, Conv1D: len(weight) == 2},
			Parameter{Name: name + ".bias", Shape: weight[len(weight)-1:]})
	}
	for layer := range min(s.Layers, MaxLayers) {
		block := fmt.Sprintf("h.%d.", layer)
		module(block+"ln_1", s.Width)
		module(block+"attn.c_attn", s.Width, 3*s.Width)
		module(block+"attn.c_proj", s.Width, s.Width)
		module(block+"ln_2", s.Width)
		if s.CrossAttention {
			module(block+"crossattention.c_attn", s.Width, 2*s.Width)
			module(block+"crossattention.q_attn", s.Width, s.Width)
			module(block+"crossattention.c_proj", s.Width, s.Width)
			module(block+"ln_cross_attn", s.Width)
		}
		module(block+"mlp.c_fc", s.Width, s.Inner)
		module(block+"mlp.c_proj", s.Inner, s.Width)
	}
	module("ln_f", s.Width)
	return all
}

var gpt2Name = regexp.MustCompile(`^(?:(?:wte|wpe)\.weight|` +
	`(?:ln_f|h\.(0|[1-9]\d{0,3})\.(?:ln_[12]|(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)))\.(weight|bias))$`)

// A GPT2Name is what the name of a parameter says of it.
type GPT2Name struct {
	Layer        int64 // 0 outside the layers
	Conv1D, Bias bool  // at most one of them
}

// ParseGPT2Name reads a name without the prefix. It reports false if a GPT-2 without cross-attention has no such parameter.
func ParseGPT2Name(name string) (GPT2Name, bool) {
	match := gpt2Name.FindStringSubmatch(name)
	if match == nil {
		return GPT2Name{}, false
	}
	layer, _ := strconv.ParseInt(match[1], 10, 64)
	return GPT2Name{Layer: layer, Conv1D: match[2] != "" && match[3] == "weight", Bias: match[3] == "bias"}, true
}
