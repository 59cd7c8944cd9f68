// Package gguf writes the file format of llama.cpp and Ollama, with its quantized types, and checks what was written.
//
// A quantized type cuts each row into blocks, and a block into groups. A group has evenly spaced
// levels of its own, and stores a small code for each weight. quantize.go chooses the levels and packs
// them; check.go unpacks them with code of its own.
package gguf

import (
	"encoding/binary"
	"strconv"
	"strings"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
)

// A Type is a way to store a tensor, by ggml's number for it.
type Type uint32

// The types that we write. Q5_0 and Q5_1 stand in for Q4_K and Q5_K where rows are no multiple of 256.
const (
	F32  Type = 0
	F16  Type = 1
	Q5_0 Type = 6
	Q5_1 Type = 7
	Q8_0 Type = 8
	Q4K  Type = 12
	Q5K  Type = 13
	Q6K  Type = 14
	BF16 Type = 30
)

type layout struct {
	name         string
	block, bytes int          // the weights in a block, and its size
	dtype        tensor.DType // of a type that is not quantized
	group        int          // the weights that share their levels
	codes        kernel.Codes
}

var layouts = map[Type]layout{
	F32:  {name: "f32", block: 1, bytes: 4, dtype: tensor.F32},
	F16:  {name: "f16", block: 1, bytes: 2, dtype: tensor.F16},
	BF16: {name: "bf16", block: 1, bytes: 2, dtype: tensor.BF16},
	Q8_0: {name: "q8_0", block: 32, bytes: 34, group: 32, codes: kernel.Codes{Low: -127, High: 127}},
	Q5_0: {name: "q5_0", block: 32, bytes: 22, group: 32, codes: kernel.Codes{Low: -16, High: 15}},
	Q5_1: {name: "q5_1", block: 32, bytes: 24, group: 32, codes: kernel.Codes{High: 31}},
	Q4K:  {name: "q4_k", block: 256, bytes: 144, group: 32, codes: kernel.Codes{High: 15}},
	Q5K:  {name: "q5_k", block: 256, bytes: 176, group: 32, codes: kernel.Codes{High: 31}},
	Q6K:  {name: "q6_k", block: 256, bytes: 210, group: 16, codes: kernel.Codes{Low: -32, High: 31}},
}

var le = binary.LittleEndian

// TypeOf returns the type that stores a dtype as it is: F16, BF16, or else F32.
func TypeOf(dtype tensor.DType) Type {
	for t, l := range layouts {
		if l.dtype == dtype && dtype != "" {
			return t
		}
	}
	return F32
}

func (t Type) String() string { return layouts[t].name }

// DType returns the dtype of the type's elements, or "" if it is quantized.
func (t Type) DType() tensor.DType { return layouts[t].dtype }

// Bytes returns the size of that many weights, which fill whole blocks.
func (t Type) Bytes(weights int64) int64 {
	return weights / int64(layouts[t].block) * int64(layouts[t].bytes)
}

// fits reports whether rows of that length are whole blocks.
func (t Type) fits(row int64) bool { return row%int64(layouts[t].block) == 0 }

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
