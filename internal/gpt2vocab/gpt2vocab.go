// Package gpt2vocab holds GPT-2's vocabulary. OpenAI published it with GPT-2 and, as r50k_base, with tiktoken,
// under the MIT licence. It comes here from github.com/tiktoken-go/tokenizer (MIT, copyright 2023 tiktoken-go).
//
// Linking that module would add 1.6 MB to the page, so the page's build embeds the result of [Packed] instead.
package gpt2vocab

// Size counts the tokens. GPT-2's one special token follows them.
const Size = 50256

// Tokens returns the bytes of each token, in the order of their ids.
func Tokens() []string {
	tokens := make([]string, 0, Size)
	for rest := Packed(); rest != ""; {
		end := 1 + int(rest[0])
		tokens, rest = append(tokens, rest[1:end]), rest[end:]
	}
	return tokens
}
