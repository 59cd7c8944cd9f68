package compare

import (
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/lists"
)

// unwrapSides takes out of a side's names what a conversion would, where more names then pair up.
func (c *comparison) unwrapSides() {
	for i, s := range c.sides {
		other := c.sides[1-i].weights
		unwrapped, renamed := model.Unwrap(s.weights)
		if len(renamed) > 0 && namesInBoth(unwrapped, other) > namesInBoth(s.weights, other) {
			s.weights = unwrapped
			c.seeThrough("The names in %s hold steps of torch.compile, FSDP or activation checkpointing.", labels[i])
		}
		if namesInBoth(s.weights, other) > 0 {
			continue
		}
		if inner, outside := model.Inside(s.Checkpoint, s.weights); namesInBoth(inner, other) > 0 {
			for j, t := range outside {
				outside[j].Name = strings.TrimPrefix(s.weights.Path+"."+s.weights.Prefix+t.Name, ".")
			}
			s.weights = inner
			s.weights.Other = slices.Concat(inner.Other, outside)
		}
	}
}

func namesInBoth(a, b *checkpoint.Weights) int {
	names := make(map[string]bool, len(a.Tensors))
	for _, t := range a.Tensors {
		names[t.Name] = true
	}
	return len(lists.Where(b.Tensors, func(t tensor.Named) bool { return names[t.Name] }))
}
