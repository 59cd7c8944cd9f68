package hf

import (
	"slices"

	"depickle/core/internal/tree"
)

// A Setting is a key of config.json, as a family's config class takes it.
type Setting struct {
	Name, Alias string
	Default     any // for a config that lacks the key
	// Derive gives a size that is null, or that is absent and has no default.
	Derive func(Config) int64
}

// A Config is a config.json together with the family that gives it meaning.
type Config struct {
	Family *Family
	Node   tree.Node
}

// Get returns the value that transformers would use for a key.
func (c Config) Get(key string) tree.Node {
	i := slices.IndexFunc(c.Family.Settings, func(s Setting) bool { return s.Name == key })
	if i < 0 {
		return c.Node.Get(key)
	}
	setting, value := c.Family.Settings[i], c.Node.Get(key)
	if aliased := c.Node.Get(setting.Alias); setting.Alias != "" && aliased.Exists() {
		value = aliased
	}
	if !value.Exists() {
		value = tree.Of(setting.Default)
	}
	if !value.IsSet() && setting.Derive != nil {
		return tree.Of(setting.Derive(c))
	}
	return value
}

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

// Body lists the parameters of all but the head, without the family's prefix.
func (c Config) Body() []Parameter { return c.Family.body(c) }
