package nn

import (
	"maps"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
)

// A Family is an architecture that runs. Each is one file of this package, which passes it to [register].
type Family struct {
	Name      string // "GPT-2"
	ModelType string // as config.json has it

	prefix  string         // of the names of all tensors but the head
	buffers *regexp.Regexp // constants that older versions saved, and transformers passes over
	// ropeTheta is the default of rope_theta if that is not 10000. The table of classes has all other defaults.
	ropeTheta float64
	// build reads the settings and takes the weights.
	build func(*builder) body
	gguf  llamaCpp
}

var families = map[string]*Family{}

// register returns something only so that a declaration can call it.
func register(f *Family) *Family { //nolint:unparam // See above.
	families[f.ModelType] = f
	return f
}

// FamilyOf returns the family of a config.json, or nil if it is of none that runs.
func FamilyOf(config tree.Node) *Family { return families[hf.NewConfig(config).ModelType()] }

// FamilyNames lists the families in words: "Gemma 3, GPT-2 or Llama".
func FamilyNames() string {
	var names []string
	for _, modelType := range slices.Sorted(maps.Keys(families)) {
		names = append(names, families[modelType].Name)
	}
	return strings.Join(names[:len(names)-1], ", ") + " or " + names[len(names)-1]
}

// Setting returns the value that transformers would use for a key.
func (f *Family) Setting(config tree.Node, key string) tree.Node {
	if key == "rope_theta" && f.ropeTheta != 0 && !config.Get(key).Exists() {
		return tree.Of(f.ropeTheta)
	}
	return hf.SettingOf(config, key)
}
