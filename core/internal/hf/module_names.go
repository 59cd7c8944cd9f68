package hf

import (
	"slices"
	"strings"

	"depickle/core/internal/tensor"
)

// What transformers calls the token embedding and the output layer.
var (
	embeddingNames = []string{
		"embed_tokens", "wte", "word_embeddings", "word_embedding", "embed_in", "shared", "tok_embeddings", "tokens_embed", "embeddings",
		"embedding",
	}
	outputNames = []string{
		"lm_head", "embed_out", "output", "output_layer", "output_projection", "proj_out", "head", "decoder", "lm_loss",
		"generator_lm_head", "vocab_projector",
	}
)

func lastStep(name string) string { return name[strings.LastIndexByte(name, '.')+1:] }

func namesOneOf(module string, names []string) bool {
	return slices.Contains(names, lastStep(module)) && !tensor.PlaceOf(module).Exists()
}

// NamesHead reports whether a module is called as an output layer is.
func NamesHead(module string) bool { return namesOneOf(module, outputNames) }

// NamesEmbedding reports whether a module is called as a token embedding is.
func NamesEmbedding(module string) bool { return namesOneOf(module, embeddingNames) }

// NamesVocabulary reports whether a module is called as one with a row for each token is.
func NamesVocabulary(module string) bool { return NamesHead(module) || NamesEmbedding(module) }

// conv1DNames are the only layers that transformers builds as Conv1D. Other
// models, such as nanoGPT, use the same names for nn.Linear.
var conv1DNames = []string{"c_attn", "q_attn", "c_proj", "c_fc"}

// NamesConv1D reports whether a module is called as a Conv1D is.
func NamesConv1D(module string) bool { return slices.Contains(conv1DNames, lastStep(module)) }

// NamesFusedAttention reports whether a module gives query, key and value at once, so that its longer side is its output.
func NamesFusedAttention(module string) bool { return lastStep(module) == "c_attn" }
