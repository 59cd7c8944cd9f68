package compare

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A section is what one file holds apart from weights and optimizers.
type section struct {
	name    string // empty for the file of the weights
	root    tree.Node
	tensors []tensor.Named
	keys    []string // those at the top that lead to any of it
}

// hideTensorsFromSettings keeps the differ away from the weights and optimizers, which are compared as such.
func (c *comparison) hideTensorsFromSettings() {
	isWeight := make(map[*tensor.Tensor]bool, 2*len(c.pairs))
	for _, p := range c.pairs {
		isWeight[p.of[0]], isWeight[p.of[1]] = true, true
	}
	delete(isWeight, nil)
	isOptimizer := map[tree.Node]bool{}
	for _, n := range slices.Concat(c.sides[0].optimizers, c.sides[1].optimizers) {
		isOptimizer[n] = true
	}
	c.differ.skip = func(n tree.Node) bool { return isWeight[n.Tensor()] || isOptimizer[n] }
}

// compareRest compares all but the weights. What only one side has is a difference
// between two training states, but is merely left out by an export.
func (c *comparison) compareRest(ctx context.Context) error {
	var sections [2][]section
	for i, s := range c.sides {
		leftOut := s.leftOut(c.sides[1-i].weights.Path)
		for _, p := range s.Parts {
			if p.Err != nil {
				err := fmt.Errorf("the training state of %s cannot be compared, though its weights alone can (--weights-only): %w", labels[i], p.Err)
				return diag.Asking(err, diag.Ask(option.WeightsOnly))
			}
			if found := s.section(ctx, p, leftOut, c.differ.skip); len(found.keys) > 0 {
				sections[i] = append(sections[i], found)
			}
		}
	}
	if c.bothTrain() {
		c.compareOptimizers()
	}
	c.matchSections(sections)
	c.compareMetadata()
	return c.compareFiles(ctx)
}

func (c *comparison) matchSections(sections [2][]section) {
	for i, own := range sections {
		var alone []string
		for _, s := range own {
			at := slices.IndexFunc(sections[1-i], func(other section) bool { return other.name == s.name })
			var both [2]section
			both[i] = s
			switch {
			case at >= 0 && i == 0:
				c.compareSections(s.name, s, sections[1][at])
			case at >= 0:
			case c.bothTrain():
				c.compareSections(s.name, both[0], both[1])
			case s.name == "":
				alone = append(alone, s.keys...)
			default:
				alone = append(alone, s.name)
			}
		}
		if s := c.sides[i]; !c.bothTrain() && len(s.optimizers) > 0 && !s.weightsHoldOptimizer() {
			c.notCompared("The optimizer state, which only %s has.", labels[i])
		}
		if len(alone) > 0 {
			c.notCompared("Training state that only %s has: %s.", labels[i], human.List(alone, 12))
		}
	}
}

func (c *comparison) bothTrain() bool {
	return len(c.sides[0].optimizers) > 0 && len(c.sides[1].optimizers) > 0
}

// weightsHoldOptimizer is true where no key marks the weights, so that all tensors count as such.
func (s *side) weightsHoldOptimizer() bool {
	return s.weights.Path == "" && len(s.outsideOptimizers(s.weights.Tensors)) < len(s.weights.Tensors)
}

// leftOut returns the paths of the tensors that are neither weights nor an optimizer's.
// Those where the other side has its weights are no such thing, as when a model is compared with its EMA.
func (s *side) leftOut(otherWeights string) map[string]bool {
	paths := map[string]bool{}
	for _, t := range s.outsideOptimizers(slices.Concat(s.weights.Optimizer, s.weights.Other)) {
		paths[t.Name] = otherWeights == s.weights.Path || !strings.HasPrefix(t.Name, otherWeights+".")
	}
	return paths
}

func (s *side) section(ctx context.Context, p *checkpoint.Part, leftOut map[string]bool, skip func(tree.Node) bool) section {
	prefix := s.Prefix(p)
	found := section{name: strings.TrimSuffix(prefix, "."), root: p.Root}
	var paths []string
	for _, t := range p.Tensors() {
		if leftOut[prefix+t.Name] && !isNumber(t.Tensor) {
			found.tensors, paths = append(found.tensors, tensor.Named{Name: prefix + t.Name, Tensor: t.Tensor}), append(paths, t.Name)
		}
	}
	// Whatever differs from nothing is there.
	probe := newDiffer(ctx)
	probe.skip = skip
	probe.walk("", p.Root, tree.Node{}, 0)
	for _, setting := range probe.settings {
		paths = append(paths, setting.Path)
	}
	for _, path := range paths {
		if key, _, _ := strings.Cut(path, "."); len(found.keys) < maxSettings && !slices.Contains(found.keys, key) {
			found.keys = append(found.keys, key)
		}
	}
	return found
}

func (c *comparison) compareSections(name string, a, b section) {
	c.pairs = append(c.pairs, match(kindOther, [2][]tensor.Named{a.tensors, b.tensors})...)
	switch {
	case name == "":
		c.differ.walk("", a.root, b.root, 0)
	case !a.root.Exists():
		c.differ.add(name, nil, new("present"))
	case !b.root.Exists():
		c.differ.add(name, new("present"), nil)
	default:
		c.differ.walk(name+": ", a.root, b.root, 0)
	}
}
