package gguf

import (
	"strconv"
	"strings"
)

// A Mix is a choice of types for a whole file, by llama-quantize's name for it.
type Mix struct {
	Name     string
	FileType uint32 // what general.file_type calls it
	Usual    Type   // the type of most matrices
}

// Mixes lists them from the largest file to the smallest.
var Mixes = []Mix{
	{"f32", 0, F32}, {"f16", 1, F16}, {"bf16", 32, BF16},
	{"q8_0", 7, Q8_0}, {"q6_k", 18, Q6K}, {"q5_k_m", 17, Q5K}, {"q4_k_m", 15, Q4K},
}

// Traits are what a mix has to know of the model.
type Traits struct {
	Layers, Experts int
	Tied            bool // the file has no output.weight
	Is70B           bool // llama.cpp takes the model for one
}

// TypeOf returns the type that llama.cpp's converter and llama-quantize give a tensor.
func (m Mix) TypeOf(name string, shape []int64, traits Traits) Type {
	layer, role := 0, strings.TrimSuffix(name, ".weight")
	if parts := strings.SplitN(role, ".", 3); len(parts) == 3 && parts[0] == "blk" {
		layer, _ = strconv.Atoi(parts[1])
		role = parts[2]
	}
	if len(shape) < 2 || role == "position_embd" || role == "ffn_gate_inp" {
		return F32
	}
	if m.Usual.DType() != "" {
		return m.Usual
	}
	t, row := m.preferred(role, layer, traits), shape[len(shape)-1]
	if role == "output" || role == "token_embd" && traits.Tied {
		t = Q6K
		if m.Usual == Q8_0 {
			t = Q8_0
		}
	}
	if standIn, ok := standIns[t]; ok && !t.fits(row) {
		t = standIn
	}
	if !t.fits(row) {
		return F16
	}
	return t
}

var standIns = map[Type]Type{Q4K: Q5_0, Q5K: Q5_1, Q6K: Q8_0}

// preferred gives more bits to the matrices that a model is most sensitive to: values and
// down projections, in the first and last eighth of the layers and in every third between.
func (m Mix) preferred(role string, layer int, traits Traits) Type {
	n := traits.Layers
	values, eightExperts := role == "attn_v" || role == "attn_qkv", traits.Experts == 8
	sensitive := layer < n/8 || layer >= 7*n/8 || (layer-n/8)%3 == 2
	switch {
	case eightExperts && (values || role == "attn_k"):
		return Q8_0
	case m.Usual != Q4K && m.Usual != Q5K:
		return m.Usual
	case sensitive && (values || strings.HasPrefix(role, "ffn_down")):
		return Q6K
	case values && traits.Is70B, eightExperts && role == "attn_output":
		return Q5K
	}
	return m.Usual
}
