package tokenizer

import (
	"depickle/internal/diag"
)

var (
	assumedGPT2 = diag.Template{
		Severity: diag.Info, Code: "assumed-tokenizer", Basis: diag.Heuristic,
		Message: "No tokenizer came with the checkpoint. GPT-2's is assumed, because it is the usual one and fits the embedding's %s rows.",
		Fix:     "If the model was trained with another, add that tokenizer's file, or do without one (--tokenizer none).",
	}
	assumedLlama3 = diag.Template{
		Severity: diag.Info, Code: "assumed-tokenizer", Basis: diag.Heuristic,
		Message: "A rank file records neither how a text is cut into words nor any special token. Llama 3's are assumed.",
		Fix:     "If the model was trained with others, add its tokenizer.json.",
	}
	tooManyTokens = diag.Template{
		Severity: diag.Warning, Code: "tokenizer-too-large",
		Message: "The tokenizer has %s tokens, but the embedding has only %s rows. A text with one of the higher ids makes the model fail.",
		Fix:     "Check that this is the model's own tokenizer. If tokens were added to it, use the weights that were resized for them.",
	}
	tooFewTokens = diag.Template{
		Severity: diag.Warning, Code: "tokenizer-too-small", Basis: diag.Heuristic,
		Message: "The tokenizer has %s tokens and the embedding has %s rows, which padding does not explain.",
		Fix:     "Check that this is the tokenizer that the model was trained with: with another, it loads and writes nonsense.",
	}
)
