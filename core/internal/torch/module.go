package torch

import (
	"strings"

	"depickle/core/internal/tree"
)

// flattenModule lays an nn.Module out as Python shows it, so that the path of a
// parameter is its name in state_dict().
func flattenModule(module *tree.Container) {
	state := module.State
	transient := map[string]bool{}
	for _, name := range state.Get("_non_persistent_buffers_set").Children() {
		transient[name.String()] = true
	}
	module.State, module.Payload = tree.Node{}, tree.Module{}
	registries := map[string]bool{"_parameters": true, "_buffers": true, "_modules": true, "_non_persistent_buffers_set": true}
	for name, value := range state.Children() {
		// Every module has a dozen empty tables of hooks.
		noise := strings.HasPrefix(name.String(), "_") && (!value.IsSet() || value.Kind() == tree.Dict && value.Len() == 0)
		if !noise && !registries[name.String()] {
			module.PutItem(tree.Item{Key: name, Value: value, Unsaved: true})
		}
	}
	for _, registry := range []string{"_parameters", "_buffers", "_modules"} {
		for name, value := range state.Get(registry).Children() {
			module.PutItem(tree.Item{Key: name, Value: value, Unsaved: registry == "_buffers" && transient[name.String()]})
		}
	}
}

// flattenScripted does the same for a TorchScript module, whose attributes are
// all alike in the pickle: saved names those that its code declares as weights.
func flattenScripted(module *tree.Container, saved map[string]bool) {
	state := module.State
	if state.Kind() != tree.Dict {
		return
	}
	module.State, module.Payload = tree.Node{}, tree.Module{}
	for name, value := range state.Children() {
		module.PutItem(tree.Item{Key: name, Value: value, Unsaved: !saved[name.String()] && !tree.IsModule(value)})
	}
}
