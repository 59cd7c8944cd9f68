package hf

import (
	"regexp"
	"strconv"
)

// The names of a GPT-2. Trainers use them too, with the matrices of nn.Linear in place of Conv1D's.
const (
	GPT2Prefix    = "transformer."
	GPT2Embedding = "wte.weight"
	// GPT2Landmark is the tensor by which it is known. Its shape shows the layout, which the square attn.c_proj cannot.
	GPT2Landmark = "h.0.attn.c_attn.weight"
)

var (
	gpt2Mask = regexp.MustCompile(`^(transformer\.)?h\.\d+\.(attn|crossattention)\.(masked_)?bias$`)
	gpt2Name = regexp.MustCompile(`^(?:(?:wte|wpe)\.weight|` +
		`(?:ln_f|h\.(0|[1-9]\d{0,3})\.(?:ln_[12]|(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)))\.(weight|bias))$`)
)

// IsGPT2Mask reports whether a name is that of a causal mask, which older versions saved and transformers makes itself.
func IsGPT2Mask(name string) bool { return gpt2Mask.MatchString(name) }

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
