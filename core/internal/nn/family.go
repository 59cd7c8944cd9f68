package nn

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/tree"
)

// A Family is an architecture that runs. Each is one file of this package, which passes it to [register].
type Family struct {
	Name      string // "GPT-2"
	ModelType string // as config.json has it

	prefix  string         // of the names of all tensors but the head
	buffers *regexp.Regexp // constants that older versions saved, and transformers passes over
	// defaults are those of the config class, for every setting that build reads and that has one.
	defaults settings
	aliases  map[string]string // another key for a setting, which wins if a config has both
	// build reads the settings and takes the weights.
	build func(*builder) body
	gguf  llamaCpp
}

// settings map keys of config.json to values.
type settings map[string]any

// with returns a copy in which other's values stand.
func (s settings) with(other settings) settings {
	all := maps.Clone(s)
	maps.Copy(all, other)
	return all
}

var families = map[string]*Family{}

// register returns something only so that a declaration can call it.
func register(f *Family) *Family { //nolint:unparam // See above.
	families[f.ModelType] = f
	return f
}

// FamilyOf returns the family of a config.json, or nil if it is of none that runs.
func FamilyOf(config tree.Node) *Family {
	modelType, _ := config.Get("model_type").Text()
	return families[modelType]
}

// FamilyNames lists the families in words: "Gemma 3, GPT-2 or Llama".
func FamilyNames() string {
	var names []string
	for _, modelType := range slices.Sorted(maps.Keys(families)) {
		names = append(names, families[modelType].Name)
	}
	return strings.Join(names[:len(names)-1], ", ") + " or " + names[len(names)-1]
}

// Setting returns a config's value for a key, or the family's default if the config lacks the key.
func (f *Family) Setting(config tree.Node, key string) tree.Node {
	if alias, has := f.aliases[key]; has && config.Get(alias).Exists() {
		return config.Get(alias)
	}
	if value, has := f.defaults[key]; has && !config.Get(key).Exists() {
		return tree.Of(value)
	}
	return config.Get(key)
}
