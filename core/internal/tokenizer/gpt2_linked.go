//go:build !packedvocab

package tokenizer

import "github.com/tiktoken-go/tokenizer/codec"

// gpt2Tokens returns the bytes of each token, in the order of their ids. OpenAI published them with GPT-2 and, as r50k_base,
// with tiktoken, under the MIT licence. They come here from github.com/tiktoken-go/tokenizer (MIT, copyright 2023 tiktoken-go).
func gpt2Tokens() []string {
	gpt2, tokens := codec.NewR50kBase(), make([]string, gpt2Ranks)
	for id := range tokens {
		tokens[id], _ = gpt2.Decode([]uint{uint(id)}) // It fails only for an id that it lacks.
	}
	return tokens
}
