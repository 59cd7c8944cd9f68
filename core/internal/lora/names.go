package lora

import (
	"strings"

	"depickle/core/internal/tensor"
)

// splitLeaf cuts a dotted name before its last step.
func splitLeaf(name string) (parent, leaf string) {
	dot := strings.LastIndexByte(name, '.')
	return name[:max(dot, 0)], name[dot+1:]
}

func join(parent, leaf string) string { return strings.TrimPrefix(parent+"."+leaf, ".") }

func inLayer(name string) bool { return tensor.PlaceOf(name).Exists() }
