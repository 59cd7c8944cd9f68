package compare

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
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
	c.differ.isModel = nil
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
	c.compareFiles(ctx)
	return nil
}

func (c *comparison) matchSections(sections [2][]section) {
	for i, s := range c.sides {
		var alone []string
		for _, own := range sections[i] {
			var both [2]section
			both[i] = own
			switch at := slices.IndexFunc(sections[1-i], func(other section) bool { return other.name == own.name }); {
			case at >= 0 && i == 0:
				c.compareSections(own.name, own, sections[1][at])
			case at >= 0:
			case c.bothTrain():
				c.compareSections(own.name, both[0], both[1])
			case own.name == "":
				alone = append(alone, own.keys...)
			default:
				alone = append(alone, own.name)
			}
		}
		// Where no key marks the weights, all tensors count as such.
		amongWeights := s.weights.Path == "" && slices.ContainsFunc(s.weights.Tensors, func(t tensor.Named) bool { return s.inOptimizer[t.Tensor] })
		if !c.bothTrain() && len(s.optimizers) > 0 && !amongWeights {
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

// optimizerTensors returns the tensors that lie in a side's optimizers, and nowhere
// else: a pickled optimizer refers to the weights themselves.
func optimizerTensors(c *checkpoint.Checkpoint, optimizers []tree.Node) map[*tensor.Tensor]bool {
	inside := map[*tensor.Tensor]bool{}
	leaves, _ := tree.Leaves(tree.Sequence(tree.List, optimizers...)) // Opening has checked the limits.
	for _, leaf := range leaves {
		inside[leaf.Tensor] = true
	}
	for _, p := range c.Parts {
		for _, leaf := range p.Leaves {
			if !leaf.Optimizer {
				delete(inside, leaf.Tensor)
			}
		}
	}
	return inside
}

// outsideOptimizers returns those of the tensors that are no optimizer's.
func (s *side) outsideOptimizers(tensors []tensor.Named) []tensor.Named {
	return slices.DeleteFunc(slices.Clone(tensors), func(t tensor.Named) bool { return s.inOptimizer[t.Tensor] })
}

// compareOptimizers matches optimizers by their order, whatever file or key holds them.
func (c *comparison) compareOptimizers() {
	for n := range max(len(c.sides[0].optimizers), len(c.sides[1].optimizers)) {
		title, suffix := "optimizer", ""
		if n > 0 {
			title, suffix = fmt.Sprint("optimizer ", n+1), fmt.Sprintf(" (optimizer %d)", n+1)
		}
		roots := c.relabel(n)
		c.differ.children(title, roots[0], roots[1], 0)
		var tensors [2][]tensor.Named
		for i, root := range roots {
			leaves, _ := tree.Leaves(root)
			for _, leaf := range leaves {
				if !isNumber(leaf.Tensor) {
					tensors[i] = append(tensors[i], leaf.Named)
				}
			}
		}
		for _, p := range match(kindOther, tensors) {
			rest, isState := strings.CutPrefix(p.name, "state.")
			if dot := strings.LastIndexByte(rest, '.'); isState && dot >= 0 && rest[dot+1:] != kindWeights {
				p.name, p.kind = rest[:dot]+suffix, rest[dot+1:]
			} else {
				p.name = title + "." + p.name
			}
			c.pairs = append(c.pairs, p)
		}
	}
}

// relabel returns each side's nth optimizer with its parameters under common labels.
// They are matched by name if both sides record names, and otherwise by position.
func (c *comparison) relabel(n int) (roots [2]tree.Node) {
	var params [2][]train.Param
	regular := true
	for i, s := range c.sides {
		if n >= len(s.optimizers) {
			continue
		}
		roots[i] = s.optimizers[n]
		var err error
		params[i], err = train.Params(train.Saved{Nodes: roots[i : i+1]})
		// A pickled optimizer keys its state by tensors, which have no spelling that tells them apart.
		withState := lists.Where(params[i], func(p train.Param) bool { return p.State.Exists() })
		regular = regular && err == nil && roots[i].Kind() == tree.Dict && len(withState) == roots[i].Get("state").Len()
	}
	if !regular {
		return roots
	}
	if slices.ContainsFunc(slices.Concat(params[0], params[1]), func(p train.Param) bool { return p.Name == "" }) {
		c.nameByPosition(params)
	}
	for i, root := range roots {
		if root.Exists() {
			roots[i] = withLabels(root, params[i])
		}
	}
	return roots
}

// nameByPosition gives the parameters of one id the same name, from whichever side knows it.
func (c *comparison) nameByPosition(params [2][]train.Param) {
	names, taken := map[int64]string{}, map[string]bool{}
	learn := func(params []train.Param) (learnt bool) {
		for _, p := range params {
			if p.Name != "" && names[p.ID] == "" && !taken[p.Name] {
				names[p.ID], taken[p.Name], learnt = p.Name, true, true
			}
		}
		return learnt
	}
	learn(slices.Concat(params[0], params[1]))
	for i, s := range c.sides {
		train.InferNames(s.Checkpoint, params[i])
		if learn(params[i]) {
			c.findings = append(c.findings, diag.Infof("names-inferred", "",
				"Optimizer state is matched by parameter id. The names shown are inferred from the order and shapes of the weights.").By(diag.Heuristic))
		}
	}
	for _, list := range params {
		for i, p := range list {
			list[i].Name = cmp.Or(names[p.ID], "parameter "+strconv.FormatInt(p.ID, 10))
		}
	}
}

// withLabels rebuilds an optimizer's state dict with names in place of ids.
func withLabels(root tree.Node, params []train.Param) tree.Node {
	state, members := tree.NewDict(), map[int][]tree.Node{}
	for _, p := range params {
		members[p.Group] = append(members[p.Group], tree.Of(p.Name))
		if p.State.Exists() {
			// Appending keeps both, if a file gives two parameters one name.
			state.Items = append(state.Items, tree.Item{Key: tree.Of(p.Name), Value: p.State})
		}
	}
	var groups []tree.Node
	for _, group := range root.Get("param_groups").Children() {
		labelled := tree.NewDict()
		for key, value := range group.Children() {
			if key.String() != "param_names" {
				labelled.Put(key, value)
			}
		}
		labelled.Put("params", tree.Sequence(tree.List, members[len(groups)]...))
		groups = append(groups, tree.Of(labelled))
	}
	whole := tree.Copy(root)
	whole.Put("state", state)
	whole.Put("param_groups", tree.Sequence(tree.List, groups...))
	return tree.Of(whole)
}
