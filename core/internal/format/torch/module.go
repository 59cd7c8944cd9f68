package torch

import (
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

const transientBuffers = "_non_persistent_buffers_set"

// registries are the attributes that state_dict() goes through.
var registries = []string{"_parameters", "_buffers", "_modules"}

// nameOf clips, because a small file can name one huge string a million times.
func nameOf(key tree.Node) string {
	name, _ := key.Text()
	return human.Clip(name, maxName)
}

// flattenModule lays an nn.Module out as Python shows it, so that the path of a
// parameter is its name in state_dict().
func flattenModule(module *tree.Container) (copied int) {
	state := module.State
	transient := map[string]bool{}
	for _, name := range state.Get(transientBuffers).Children() {
		transient[nameOf(name)] = true
	}
	module.State, module.Payload = tree.Node{}, tree.Module{}
	for key, value := range state.Children() {
		// Every module has a dozen empty tables of hooks.
		name := nameOf(key)
		noise := strings.HasPrefix(name, "_") && (!value.IsSet() || value.Kind() == tree.Dict && value.Len() == 0)
		if !noise && name != transientBuffers && !slices.Contains(registries, name) {
			module.PutItem(tree.Item{Key: key, Value: value, Unsaved: true})
		}
	}
	for _, registry := range registries {
		for key, value := range state.Get(registry).Children() {
			module.PutItem(tree.Item{Key: key, Value: value, Unsaved: registry == "_buffers" && transient[nameOf(key)]})
		}
	}
	return len(module.Items) + state.Get(transientBuffers).Len()
}

// compiled rebuilds torch.compile's wrapper, which is pickled as a call of its
// constructor. Older versions pickle it like any module, without an argument.
func compiled(class string, inner tree.Node) tree.Node {
	if !inner.Exists() {
		return tree.Node{}
	}
	wrapper := &tree.Container{Kind: tree.Object, Class: class, Payload: tree.Module{}}
	wrapper.Put("_orig_mod", inner)
	return tree.Of(wrapper)
}

// flattenScripted is flattenModule for a TorchScript module, whose attributes are
// all alike in the pickle: saved names those that its code declares as weights.
func flattenScripted(module *tree.Container, saved map[string]bool) (copied int) {
	state := module.State
	if state.Kind() != tree.Dict {
		return 0
	}
	module.State, module.Payload = tree.Node{}, tree.Module{}
	for key, value := range state.Children() {
		module.PutItem(tree.Item{Key: key, Value: value, Unsaved: !saved[nameOf(key)] && !tree.IsModule(value)})
	}
	return len(module.Items)
}
