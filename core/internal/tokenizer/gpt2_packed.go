//go:build packedvocab

package tokenizer

import _ "embed"

// packedGPT2 has every token behind a byte that holds its length. Linking the module that has them would add
// 1.6 MB to the page, so web/main.go supplies this file in an overlay.
//
//go:embed gpt2.packed
var packedGPT2 string

func gpt2Tokens() []string {
	tokens := make([]string, 0, gpt2Ranks)
	for rest := packedGPT2; rest != ""; {
		end := 1 + int(rest[0])
		tokens, rest = append(tokens, rest[1:end]), rest[end:]
	}
	return tokens
}
