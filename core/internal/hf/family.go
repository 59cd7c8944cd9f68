package hf

import (
	"regexp"

	"depickle/core/internal/tree"
)

// This file knows the architectures of transformers: from a config, the names,
// shapes and ties that a class expects, and what its parts are called.

// Head is what every family calls the weight that turns hidden states into logits.
const Head = "lm_head.weight"

// MaxLayers bounds the work that a config can ask for. No model comes near it.
const MaxLayers = 10_000

// A Family is an architecture whose every tensor is known.
type Family struct {
	Name      string // "GPT-2"
	ModelType string // as config.json has it
	Stem      string // what the names of its classes start with
	Causal    string // its class that generates text
	Prefix    string // of the body's names, in a class that has a head
	Embedding string // without that prefix
	// Settings are what its forward pass depends on.
	Settings []Setting

	widthKey  string
	tokenHead string // the last layer of its token classifier
	body      func(Config) []Parameter
	buffers   *regexp.Regexp // what older versions saved, and transformers passes over
}

var families = []*Family{GPT2, Llama, Mistral, Qwen2, Qwen3}

// FamilyOf returns a config as its family reads it, or false if it is of no known family.
func FamilyOf(config tree.Node) (Config, bool) {
	modelType, _ := config.Get("model_type").Text()
	for _, f := range families {
		if f.ModelType == modelType {
			return Config{Family: f, Node: config}, true
		}
	}
	return Config{}, false
}

// IsBuffer reports whether a name, with or without the prefix, is of a constant that transformers makes itself.
func (f *Family) IsBuffer(name string) bool { return f.buffers.MatchString(name) }
