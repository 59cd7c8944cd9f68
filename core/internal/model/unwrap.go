package model

import (
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/lists"
)

// Unwrap returns a copy of the weights without the steps that torch.compile, FSDP and
// activation checkpointing leave inside names, and the tensors that it renamed.
func Unwrap(weights *checkpoint.Weights) (_ *checkpoint.Weights, renamed []tensor.Named) {
	unwrapped := *weights
	unwrapped.Tensors = slices.Clone(weights.Tensors)
	for i, t := range unwrapped.Tensors {
		if hf.WrapperIn(t.Name) != "" {
			unwrapped.Tensors[i].Name = hf.Unwrapped(t.Name)
			renamed = append(renamed, t)
		}
	}
	return &unwrapped, renamed
}

// IsConfigured reports whether the files say what model the weights are, in a config.json or in a trainer's own settings.
func IsConfigured(ctx context.Context, c *checkpoint.Checkpoint, weights *checkpoint.Weights) bool {
	if given, _ := c.JSON(configName); given.Get("model_type").IsSet() || given.Get("_diffusers_version").IsSet() {
		return true
	}
	layout, _ := Recognise(c, weights)
	if layout == nil {
		return false
	}
	m, _, err := layout.Model(ctx, Answers{})
	return err == nil && m.Unanswered == nil
}

// Inside returns the one model that a wrapper, such as a LightningModule, holds as an
// attribute, and the wrapper's other tensors. Without exactly one it returns the weights as they are.
func Inside(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (_ *checkpoint.Weights, outside []tensor.Named) {
	given, _ := c.JSON(configName)
	if layout, _ := Recognise(c, weights); layout != nil || hf.CheckFit(given, weights.Tensors).IsWhole() {
		return weights, nil
	}
	prefixes := hf.Prefixes(given, weights.Tensors)
	if len(prefixes) == 0 {
		prefixes = layoutPrefixes(c, weights)
	}
	if len(prefixes) != 1 {
		return weights, nil
	}
	return below(prefixes[0], weights)
}

func below(prefix string, weights *checkpoint.Weights) (_ *checkpoint.Weights, outside []tensor.Named) {
	inner := *weights
	inner.Prefix += prefix
	inner.Tensors, outside = hf.Below(prefix, weights.Tensors)
	return &inner, outside
}

// onlyBelow spares a copy of all the tensors outside.
func onlyBelow(prefix string, weights *checkpoint.Weights) *checkpoint.Weights {
	some := *weights
	some.Tensors = lists.Where(weights.Tensors, func(t tensor.Named) bool { return strings.HasPrefix(t.Name, prefix) })
	inner, _ := below(prefix, &some)
	return inner
}

// layoutPrefixes lists the outermost prefixes below which the names are in a trainer's layout.
func layoutPrefixes(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (found []string) {
	const deepest, mostTries = 3, 32 // Each try is a pass over all names.
	tried := map[string]bool{}
	for depth := 1; depth <= deepest; depth++ {
		for _, t := range weights.Tensors {
			if len(tried) == mostTries {
				return found
			}
			steps := strings.SplitAfterN(t.Name, ".", depth+1)
			if len(steps) <= depth {
				continue
			}
			prefix := strings.Join(steps[:depth], "")
			isWithinFound := slices.ContainsFunc(found, func(outer string) bool { return strings.HasPrefix(prefix, outer) })
			// What lies beside a body, such as its head, belongs to the same model.
			if tried[prefix] || isWithinFound || steps[depth-1] == hf.GPT2.Prefix {
				continue
			}
			tried[prefix] = true
			if layout, _ := Recognise(c, onlyBelow(prefix, weights)); layout != nil {
				found = append(found, prefix)
			}
		}
	}
	return found
}
