package compare

import (
	"cmp"
	"slices"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// matchWeights pairs the weights, looking through what an export changes.
func (c *comparison) matchWeights() {
	a, b := c.sides[0].weights, c.sides[1].weights
	lists := [2][]tensor.Named{a.Tensors, b.Tensors}
	for i, s := range c.sides {
		// Where no key marks the weights they include the optimizer, as their export does.
		if s.weights.Path == "" && c.bothTrain() {
			lists[i] = s.outsideOptimizers(lists[i])
		}
		if other := c.sides[1-i].weights; s.weights.Path != "" && s.weights.Path != other.Path {
			c.seeThrough("The weights of %s are those under %q.", labels[i], human.Clip(s.weights.Path, 200))
		}
		if s.weights.Prefix != "" && a.Prefix != b.Prefix {
			c.seeThrough("The names in %s start with %q.", labels[i], s.weights.Prefix)
		}
	}
	if c.llamas != nil {
		c.matchLlamas(lists)
		return
	}
	if !c.bothGPT2() {
		c.pairs = match(kindWeights, lists)
		c.supplyClassTies()
		c.supplyTied(func(s *side) bool { return s.config.Bool(hf.TieKey) })
		return
	}
	c.pairs = match(kindWeights, c.alignPrefix(lists))
	c.dropMasks()
	c.supplyTied(func(s *side) bool { return asGPT2(s.config.Node).Bool(hf.TieKey) })
	c.supplyBiases()
	c.alignLayout()
}

// supplyClassTies lets one tensor stand for all that a side's class of transformers ties to it.
func (c *comparison) supplyClassTies() {
	all, byName := make([]tensor.Named, len(c.pairs)), map[string]*pair{}
	for i, p := range c.pairs {
		all[i], byName[p.name] = tensor.Named{Name: p.name, Tensor: cmp.Or(p.of[0], p.of[1])}, p
	}
	for i, s := range c.sides {
		if !slices.ContainsFunc(c.pairs, func(p *pair) bool { return p.of[i] == nil }) {
			continue
		}
		class, isKnown := hf.ClassOf(s.config.Node, s.weights.Tensors)
		if !isKnown {
			continue
		}
		located := class.Locate(all)
		for _, tied := range lists.GroupBy(class.Parameters, func(p hf.Parameter) string { return cmp.Or(p.TiedTo, p.Name) }) {
			var pairs []*pair
			for _, p := range tied {
				if pieces := located[p.Name]; len(pieces) == 1 {
					pairs = append(pairs, byName[pieces[0].Name])
				}
			}
			c.supply(i, pairs...)
		}
	}
}

// supplyTied does so for the head and the embedding where no class is known.
func (c *comparison) supplyTied(isTied func(*side) bool) {
	tied := lists.Where(c.pairs, func(p *pair) bool { return p.name == hf.Head || isEmbedding(p.name) })
	for i, s := range c.sides {
		if isTied(s) {
			c.supply(i, tied...)
		}
	}
}

// supply gives a side that stores some tied tensors once that tensor for each of them.
func (c *comparison) supply(side int, tied ...*pair) {
	at := slices.IndexFunc(tied, func(p *pair) bool { return p.of[side] != nil })
	for _, p := range tied {
		if at >= 0 && p.of[side] == nil {
			p.of[side], p.supplied = tied[at].of[side], labels[side]+" ties it to "+tied[at].name
			c.seeThrough("%s ties %s to %s and stores it once, so that is what was compared.", labels[side], p.name, tied[at].name)
		}
	}
}
