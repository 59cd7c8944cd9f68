package hf

import (
	"cmp"

	"depickle/core/internal/tree"
)

// ConfigName is the file that says what a model is.
const ConfigName = "config.json"

// Head is what a language model calls the weight that turns hidden states into logits.
const Head = "lm_head.weight"

// MaxLayers bounds the work that a config can ask for. No model comes near it.
const MaxLayers = 10_000

// A Config is a config.json, which may be absent. It is the one place that says what that file means.
type Config struct{ Node tree.Node }

// NewConfig gives the parsed file its meaning.
func NewConfig(file tree.Node) Config { return Config{Node: file} }

// Get returns the value that transformers would use for a key.
func (c Config) Get(key string) tree.Node { return SettingOf(c.Node, key) }

// Int returns a whole number, or 0.
func (c Config) Int(key string) int64 {
	value, _ := c.Get(key).Int()
	return value
}

// Float returns a number, or 0.
func (c Config) Float(key string) float64 {
	value, _ := c.Get(key).Float()
	return value
}

// Bool returns a switch.
func (c Config) Bool(key string) bool {
	value, _ := c.Get(key).Bool()
	return value
}

// Exists reports whether there is a config at all.
func (c Config) Exists() bool { return c.Node.Exists() }

// ModelType is empty unless the config is one of transformers.
func (c Config) ModelType() string {
	modelType, _ := c.Node.Get("model_type").Text()
	return modelType
}

// IsForDiffusers reports whether it describes one model of an image pipeline.
func (c Config) IsForDiffusers() bool { return c.Node.Get("_diffusers_version").Exists() }

// Class returns the class that it names, or "".
func (c Config) Class() string {
	class, _ := c.Node.Get("architectures").At(0).Text()
	return class
}

// HasOwnCode reports whether the model is built by Python files that come with it.
func (c Config) HasOwnCode() bool { return hasOwnModelCode(c.Node) }

// VocabSize looks one level down in a multimodal model. It is 0 if the config does not say.
func (c Config) VocabSize() int64 {
	inner, _ := c.Node.Get("text_config", "vocab_size").Int()
	return cmp.Or(inner, c.Int("vocab_size"))
}

// Context returns the most tokens that the model sees at once, or 0.
func (c Config) Context() int64 {
	return cmp.Or(c.Int("max_position_embeddings"), c.Int("n_positions"))
}

// TieKey is the switch that makes the head the embedding.
const TieKey = "tie_word_embeddings"

// With returns a copy in which a key has a new value.
func (c Config) With(key string, value any) Config {
	changed := tree.Copy(c.Node)
	changed.Put(key, value)
	return NewConfig(tree.Of(changed))
}
