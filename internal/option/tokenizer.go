package option

// Tokenizer chooses the tokenizer of a model whose files have none, or overrides theirs.
const Tokenizer = "tokenizer"

// The values of Tokenizer.
const (
	TokenizerGPT2 = "gpt2"
	TokenizerNone = "none"
)
