// Package gguf writes the file format of llama.cpp and Ollama, with its quantized types, and checks what was written.
//
// A quantized type cuts each row into blocks, and a block into groups. A group has evenly spaced
// levels of its own, and stores a small code for each weight. quantize.go chooses the levels and packs
// them; check.go unpacks them with code of its own.
package gguf

import (
	"encoding/binary"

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
