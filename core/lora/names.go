package lora

import (
	"slices"
	"strings"

	"depickle/core/internal/model/layer"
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
		"lm_head", "embed_out", "output", "output_layer", "output_projection", "proj_out", "head", "decoder", "lm_loss", "generator_lm_head", "vocab_projector",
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

// transformers 5 renames these heads to lm_head when it loads them: GPT-NeoX's, and that of most multimodal models.
var storedHeadNames = []string{"embed_out.weight", "language_model.lm_head.weight"}

var (
	vitLayers  = visionLayers(".attention.attention.")
	swinLayers = visionLayers(".attention.self.")
	oldNorms   = strings.NewReplacer("LayerNorm.weight", "LayerNorm.gamma", "LayerNorm.bias", "LayerNorm.beta")
)

func visionLayers(attention string) *strings.Replacer {
	return strings.NewReplacer(
		".attention.q_proj.", attention+"query.", ".attention.k_proj.", attention+"key.", ".attention.v_proj.", attention+"value.",
		".attention.o_proj.", ".attention.output.dense.", ".mlp.fc1.", ".intermediate.dense.", ".mlp.fc2.", ".output.dense.",
	)
}

// storedName undoes what transformers renames inside the layers as it loads them, where no
// rename of a prefix could: in vision transformers, and the layer norms of the first BERT models.
func storedName(modelType, name string) string {
	switch modelType {
	case "vit", "deit", "beit", "audio-spectrogram-transformer":
		return vitLayers.Replace(strings.Replace(name, "layers.", "encoder.layer.", 1))
	case "swin":
		return swinLayers.Replace(name)
	}
	return oldNorms.Replace(name)
}
