package lora

import (
	"slices"
	"strings"

	"depickle/core/internal/layer"
)

// splitLeaf cuts a dotted name before its last step.
func splitLeaf(name string) (parent, leaf string) {
	dot := strings.LastIndexByte(name, '.')
	return name[:max(dot, 0)], name[dot+1:]
}

func join(parent, leaf string) string { return strings.TrimPrefix(parent+"."+leaf, ".") }

// What transformers calls the token embedding and the output layer.
var (
	embeddingNames = []string{
		"embed_tokens", "wte", "word_embeddings", "word_embedding", "embed_in", "shared", "tok_embeddings", "tokens_embed", "embeddings", "embedding",
	}
	headNames = []string{
		"lm_head", "embed_out", "output", "output_layer", "output_projection", "proj_out", "head", "decoder", "lm_loss", "generator_lm_head",
	}
)

func inLayer(name string) bool { return layer.Of(name).Exists() }

func namesOneOf(module string, names []string) bool {
	_, leaf := splitLeaf(module)
	return slices.Contains(names, leaf) && !inLayer(module)
}

func namesHead(module string) bool { return namesOneOf(module, headNames) }

func namesVocabulary(module string) bool {
	return namesHead(module) || namesOneOf(module, embeddingNames)
}
