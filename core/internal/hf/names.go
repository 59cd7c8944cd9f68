package hf

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/internal/lists"
)

// ClassOrGuess returns the class of a model, or for one that the table lacks a guess from the names of its tensors:
// those are its parameters, and the embedding and the head are the modules that are called as such.
func ClassOrGuess(config Config, tensors []tensor.Named) *Class {
	if class, known := ClassOf(config.Node, tensors); known && len(class.Locate(tensors)) > 0 {
		return class
	}
	c := &Class{Name: config.Class(), Guessed: true, index: map[string]int{}}
	add := func(p Parameter) { c.index[p.Name], c.Parameters = len(c.Parameters), append(c.Parameters, p) }
	for _, t := range tensors {
		add(Parameter{Name: t.Name, Shape: t.Shape()})
	}
	embedding := c.guessEmbedding(config.VocabSize())
	if embedding.Name == "" {
		return c
	}
	c.Embedding = strings.TrimSuffix(embedding.Name, ".weight")
	for _, p := range c.matrices() {
		if module := strings.TrimSuffix(p.Name, ".weight"); NamesHead(module) && p.Shape[0] == embedding.Shape[0] {
			c.Head = module
		}
	}
	// transformers 4 leaves the switch out of config.json when it is on.
	if tied, stated := config.Text(TieKey).Bool(); stated && !tied {
		return c
	}
	if c.Head == "" && (strings.HasSuffix(c.Name, "ForCausalLM") || strings.HasSuffix(c.Name, "LMHeadModel")) {
		c.Head = "lm_head"
		add(Parameter{Name: c.Head + ".weight", Shape: embedding.Shape})
	}
	if c.Head != "" {
		c.Parameters[c.index[c.Head+".weight"]].TiedTo = embedding.Name
	}
	return c
}

// matrices lists the weights outside the layers that could have a row for each token.
func (c *Class) matrices() []Parameter {
	return lists.Where(c.Parameters, func(p Parameter) bool {
		return len(p.Shape) == 2 && strings.HasSuffix(p.Name, ".weight") && !tensor.PlaceOf(p.Name).Exists()
	})
}

// guessEmbedding takes the first matrix that has the name of one, the config's size, or better both.
func (c *Class) guessEmbedding(vocabulary int64) (best Parameter) {
	var bestScore int
	for _, p := range c.matrices() {
		module, score := strings.TrimSuffix(p.Name, ".weight"), 0
		if NamesEmbedding(module) {
			score += 2
		}
		if p.Shape[0] == vocabulary && !NamesHead(module) {
			score++
		}
		if score > bestScore {
			best, bestScore = p, score
		}
	}
	return best
}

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

// The names of a GPT-2. Trainers use them too, with the matrices of nn.Linear in place of Conv1D's.
const (
	GPT2Prefix    = "transformer."
	GPT2Embedding = "wte.weight"
	// GPT2Landmark is the tensor by which it is known. Its shape shows the layout, which the square attn.c_proj cannot.
	GPT2Landmark = "h.0.attn.c_attn.weight"
)

var (
	gpt2Mask = regexp.MustCompile(`^(transformer\.)?h\.\d+\.(attn|crossattention)\.(masked_)?bias$`)
	gpt2Name = regexp.MustCompile(`^(?:(?:wte|wpe)\.weight|` +
		`(?:ln_f|h\.(0|[1-9]\d{0,3})\.(?:ln_[12]|(attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj)))\.(weight|bias))$`)
)

// IsGPT2Mask reports whether a name is that of a causal mask, which older versions saved and transformers makes itself.
func IsGPT2Mask(name string) bool { return gpt2Mask.MatchString(name) }

// A GPT2Name is what the name of a parameter says of it.
type GPT2Name struct {
	Layer        int64 // 0 outside the layers
	Conv1D, Bias bool  // at most one of them
}

// ParseGPT2Name reads a name without the prefix. It reports false if a GPT-2 without cross-attention has no such parameter.
func ParseGPT2Name(name string) (GPT2Name, bool) {
	match := gpt2Name.FindStringSubmatch(name)
	if match == nil {
		return GPT2Name{}, false
	}
	layer, _ := strconv.ParseInt(match[1], 10, 64)
	return GPT2Name{Layer: layer, Conv1D: match[2] != "" && match[3] == "weight", Bias: match[3] == "bias"}, true
}
