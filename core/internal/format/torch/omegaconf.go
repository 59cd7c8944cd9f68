package torch

import "depickle/core/internal/tree"

// flattenOmegaConf turns Hydra's configs into the dicts and lists that they stand
// for. As pickled, every value is an object of its own, buried among metadata.
func flattenOmegaConf(config *tree.Container) (copied int) {
	content := config.State.Get("_content")
	if content.Kind() != tree.Dict && content.Kind() != tree.List {
		return 0
	}
	*config = tree.Container{Kind: content.Kind(), Class: config.Class}
	for _, item := range tree.Unwrap(content).Items {
		if value := item.Value.Get("_val"); value.Exists() && item.Value.Kind() == tree.Object {
			item.Value = value
		}
		config.PutItem(item)
	}
	return len(config.Items)
}
