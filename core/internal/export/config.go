package export

import (
	"slices"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// fitConfig returns a config that describes the output. It drops the setting that would
// send transformers to the source's file of weights.
func fitConfig(config tree.Node, dtype tensor.DType) tree.Node {
	if config.Kind() != tree.Dict {
		return config
	}
	fitted := tree.NewDict()
	for key, value := range config.Children() {
		if key.String() != "transformers_weights" {
			fitted.Put(key, value)
		}
	}
	if dtype == "" {
		return tree.Of(fitted)
	}
	return withDType(tree.Of(fitted), dtype)
}

// withDType sets the dtype that the tensors are cast to. Only a config of transformers
// gains the key: other libraries pass theirs to a constructor that may not know it.
func withDType(config tree.Node, dtype tensor.DType) tree.Node {
	updated := replaceDType(config, dtype, 0, map[tree.Node]bool{})
	if config.Get("model_type").Exists() && !config.Get("torch_dtype").Exists() {
		updated.Put("dtype", dtype.Torch())
	}
	return tree.Of(updated)
}

// replaceDType goes into the configs of a model's parts. One that came from a pickle may contain itself.
func replaceDType(config tree.Node, dtype tensor.DType, depth int, seen map[tree.Node]bool) *tree.Container {
	const deepest = 8
	updated := tree.NewDict()
	seen[config] = true
	for key, value := range config.Children() {
		name := key.String()
		isPart := value.Get("model_type").Exists() || slices.Contains([]string{"text_config", "vision_config", "audio_config"}, name)
		switch {
		case name == "dtype" || name == "torch_dtype": // transformers 5 and 4
			value = tree.Of(dtype.Torch())
		case isPart && value.Kind() == tree.Dict && depth < deepest && !seen[value]:
			value = tree.Of(replaceDType(value, dtype, depth+1, seen))
		}
		updated.Put(key, value)
	}
	return updated
}
