//go:build !packedvocab

package gpt2vocab

import "github.com/tiktoken-go/tokenizer/codec"

// Packed returns every token behind a byte that holds its length.
func Packed() string {
	var packed []byte
	gpt2 := codec.NewR50kBase()
	for id := range uint(Size) {
		token, _ := gpt2.Decode([]uint{id}) // It fails only for an id that it lacks.
		packed = append(append(packed, byte(len(token))), token...)
	}
	return string(packed)
}
