package compare

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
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
		if s.weights.Path != "" && a.Path != b.Path {
			c.seeThrough("The weights of %s are those under %q.", labels[i], human.Clip(s.weights.Path, 200))
		}
		if s.weights.Prefix != "" && a.Prefix != b.Prefix {
			c.seeThrough("The names in %s start with %q.", labels[i], s.weights.Prefix)
		}
	}
	switch x, y := c.sides[0].config, c.sides[1].config; {
	case c.llamas != nil:
		c.matchLlamas(lists)
		c.supplyHead(c.llamas[0].config, c.llamas[1].config)
	case c.bothGPT2():
		c.pairs = match(kindWeights, c.alignPrefix(lists))
		c.dropMasks()
		c.supplyHead(asGPT2(x), asGPT2(y))
		c.supplyBiases()
		c.alignLayout()
	default:
		c.pairs = match(kindWeights, lists)
		c.supplyClassTies()
		c.supplyHead(x, y)
	}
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

// supplyHead does so for the head and the embedding, by each side's config, where no class is known.
func (c *comparison) supplyHead(configs ...hf.Config) {
	names := []string{hf.Head, hf.GPT2Embedding, hf.GPT2Prefix + hf.GPT2Embedding, "model.embed_tokens.weight"}
	tied := lists.Where(c.pairs, func(p *pair) bool { return slices.Contains(names, p.name) })
	for i, config := range configs {
		if config.Bool(hf.TieKey) {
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

// unwrapSides takes a side's model out of the module that trained it, if only then names pair up.
func (c *comparison) unwrapSides() {
	for i, s := range c.sides {
		other := c.sides[1-i].weights
		if len(s.weights.Unwrapped) > 0 && len(other.Unwrapped) == 0 {
			c.seeThrough("The names in %s hold steps of torch.compile, FSDP, activation checkpointing or averaging.", labels[i])
		}
		if shareNames(s.weights, other) {
			continue
		}
		if inner, outside := model.Inside(s.Checkpoint, s.weights); shareNames(inner, other) {
			for j, t := range outside {
				outside[j].Name = strings.TrimPrefix(s.weights.Path+"."+s.weights.Prefix+t.Name, ".")
			}
			s.weights = inner
			s.weights.Other = slices.Concat(inner.Other, outside)
		}
	}
}

func byName(tensors []tensor.Named) map[string]*tensor.Tensor {
	all := make(map[string]*tensor.Tensor, len(tensors))
	for _, t := range tensors {
		all[t.Name] = t.Tensor
	}
	return all
}

// without returns the tensors whose names are not among the others'.
func without(tensors, others []tensor.Named) []tensor.Named {
	taken := byName(others)
	return lists.Where(tensors, func(t tensor.Named) bool { return taken[t.Name] == nil })
}

func shareNames(a, b *checkpoint.Weights) bool {
	return len(without(a.Tensors, b.Tensors)) < len(a.Tensors)
}

// A subtree is a part of one side that may be what the other side holds.
type subtree struct {
	side    int
	weights *checkpoint.Weights
	shared  []*pair // of equal name and shape
	lone    int     // the other pairs
}

// findSubtree looks inside a side for the weights of the other, if the two have no name in common.
// A side whose weights the user chose stays as it is.
func (c *comparison) findSubtree(ctx context.Context) {
	a, b := c.sides[0].weights, c.sides[1].weights
	if len(a.Tensors) == 0 || len(b.Tensors) == 0 || shareNames(a, b) || len(c.try(ctx, 0, a).shared) > 0 {
		c.findEqualCandidate(ctx)
		return
	}
	var fitting []subtree
	for i, s := range c.sides {
		if s.selected != "" {
			continue
		}
		for _, path := range s.likelyPaths(c.sides[1-i].weights.Tensors) {
			if weights, err := s.Weights(path); err == nil {
				fitting = append(fitting, c.try(ctx, i, weights))
			}
		}
	}
	if fitting = slices.DeleteFunc(fitting, func(t subtree) bool { return len(t.shared) <= t.lone }); len(fitting) == 0 {
		return
	}
	better := func(a, b subtree) int { return cmp.Or(len(b.shared)-len(a.shared), a.lone-b.lone) }
	best := slices.MinFunc(fitting, better)
	fitting = slices.DeleteFunc(fitting, func(t subtree) bool { return better(best, t) != 0 })
	// Their values tell which of several parts with the same names it is, such as a model or its EMA.
	if i := slices.IndexFunc(fitting, func(t subtree) bool { return len(fitting) > 1 && t.isEqual(ctx) }); i >= 0 {
		best = fitting[i]
	}
	c.adopt(best, fitting)
}

// findEqualCandidate looks among the several models of one side, such as a model and its EMA, for the only one of the other.
func (c *comparison) findEqualCandidate(ctx context.Context) {
	for i, s := range c.sides {
		if s.selected != "" || len(c.sides[1-i].Candidates()) > 1 {
			continue
		}
		for _, path := range s.Candidates() {
			weights, err := s.Weights(path)
			if err != nil || weights.Path == s.weights.Path {
				continue
			}
			if other := c.try(ctx, i, weights); other.lone == 0 && other.isEqual(ctx) {
				if usual := c.try(ctx, i, s.weights); usual.lone > 0 || !usual.isEqual(ctx) {
					c.adopt(other, []subtree{other, usual})
				}
				return
			}
		}
	}
}

// findRenames sees through a few replaced prefixes, if that pairs every weight that has no counterpart with an equal one.
func (c *comparison) findRenames(ctx context.Context) {
	const mostRules = 4
	a, b := c.sides[0], c.sides[1]
	onlyA, onlyB := without(a.weights.Tensors, b.weights.Tensors), without(b.weights.Tensors, a.weights.Tensors)
	if len(onlyA) == 0 || len(onlyA) != len(onlyB) || hf.CheckFit(b.config.Node, b.weights.Tensors).Verdict == diag.DoesNotFit {
		return
	}
	var rules []string
	waiting, newNames, renamed := byName(onlyB), map[string]string{}, subtree{}
	for len(onlyA) > 0 && len(rules) < mostRules {
		from, to := likeliestRename(onlyA[0], onlyB)
		rules = append(rules, fmt.Sprintf("%q with %q", from, to))
		for _, t := range onlyA {
			if rest, applies := strings.CutPrefix(t.Name, from); applies && waiting[to+rest] != nil {
				newNames[t.Name], renamed.shared = to+rest, append(renamed.shared, &pair{of: [2]*tensor.Tensor{t.Tensor, waiting[to+rest]}})
				delete(waiting, to+rest)
			}
		}
		onlyA = lists.Where(onlyA, func(t tensor.Named) bool { return newNames[t.Name] == "" })
		onlyB = lists.Where(onlyB, func(t tensor.Named) bool { return waiting[t.Name] != nil })
	}
	if len(onlyA) > 0 || !renamed.isEqual(tensor.WithoutProgress(ctx)) {
		return
	}
	a.weights = new(*a.weights)
	a.weights.Tensors = slices.Clone(a.weights.Tensors)
	for i, t := range a.weights.Tensors {
		a.weights.Tensors[i].Name = cmp.Or(newNames[t.Name], t.Name)
	}
	c.scope += " B has other names: it replaces " + human.List(rules, mostRules) + "."
	c.seeThrough("The start of the names differs for %s.", human.Count(len(newNames), "tensor"))
}

// likeliestRename returns the starts in which a tensor's name differs from that of the one of its shape that ends most alike.
// If none ends alike, both are its own name, which pairs nothing.
func likeliestRename(t tensor.Named, others []tensor.Named) (from, to string) {
	for rest := t.Name; rest != ""; _, rest, _ = strings.Cut(rest, ".") {
		for _, other := range others {
			if strings.HasSuffix("."+other.Name, "."+rest) && slices.Equal(other.Shape(), t.Shape()) {
				return strings.TrimSuffix(t.Name, rest), strings.TrimSuffix(other.Name, rest)
			}
		}
	}
	return t.Name, t.Name
}

// likelyPaths lists the candidates, and the prefixes under which most of the wanted names come back.
func (s *side) likelyPaths(wanted []tensor.Named) []string {
	const most, deepest = 8, 8
	names, hits := map[string]bool{}, map[string]int{}
	for _, t := range wanted {
		_, inner, _ := strings.Cut(t.Name, ".") // An export may have added its class's prefix.
		names[t.Name], names[inner] = true, true
	}
	for _, t := range s.Tensors() {
		steps, end := strings.SplitN(t.Name, ".", deepest), 0
		for _, step := range steps[:len(steps)-1] {
			end += len(step) + 1
			if names[t.Name[end:]] {
				hits[t.Name[:end-1]]++
			}
		}
	}
	prefixes := slices.Sorted(maps.Keys(hits))
	slices.SortStableFunc(prefixes, func(a, b string) int { return hits[b] - hits[a] })
	paths := s.Candidates()
	for _, prefix := range prefixes[:min(len(prefixes), most)] {
		if !slices.Contains(paths, prefix) {
			paths = append(paths, prefix)
		}
	}
	return paths
}

// try matches names as the comparison would, if one side had these weights.
func (c *comparison) try(ctx context.Context, side int, weights *checkpoint.Weights) subtree {
	trial := &comparison{sides: c.sides}
	trial.sides[side] = new(*c.sides[side])
	trial.sides[side].weights = weights
	trial.findLlamas(ctx)
	trial.matchWeights()
	t := subtree{side: side, weights: weights}
	for _, p := range trial.pairs {
		switch {
		case p.supplied != "":
		case p.of[0] != nil && p.of[1] != nil && slices.Equal(p.of[0].Shape(), p.of[1].Shape()):
			t.shared = append(t.shared, p)
		default:
			t.lone++
		}
	}
	return t
}

// isEqual stops at the first difference. It leaves a tensor that cannot be read for the comparison to report.
func (t subtree) isEqual(ctx context.Context) bool {
	return !slices.ContainsFunc(t.shared, func(p *pair) bool {
		mine, theirs := p.of[t.side], p.of[1-t.side]
		if mine.Err() != nil || theirs.Err() != nil {
			return false
		}
		if mine.DType() != theirs.DType() {
			mine = mine.Cast(theirs.DType())
		}
		equal, err := mine.Equal(ctx, theirs)
		return err != nil || !equal
	})
}

func (c *comparison) adopt(t subtree, alike []subtree) {
	s, path := c.sides[t.side], human.Clip(t.weights.Path, 200)
	var choices, leftOut []string
	for _, other := range alike {
		choices = append(choices, other.weights.Path)
	}
	roles := s.Roles()
	for i, named := range s.Tensors() {
		if roles[i] == checkpoint.RoleWeights && !strings.HasPrefix(named.Name, t.weights.Path+".") {
			leftOut = append(leftOut, named.Name)
		}
	}
	f := diag.Infof("subtree-found", "Select another part if you meant that.", "This part of %s matches %s, so that is what was compared.",
		labels[t.side], labels[1-t.side]).At(path).By(diag.Heuristic).Ask(selectors[t.side], choices...)
	if len(leftOut) > 0 {
		f.Severity = diag.Warning
		f.Message += fmt.Sprintf(" %s has further weights: %s.", labels[t.side], human.List(leftOut, 3))
	}
	isOutdated := func(f diag.Diagnostic) bool { return f.Question != nil && f.Question.Option == selectors[t.side] }
	c.findings = slices.DeleteFunc(c.findings, isOutdated) // They are about the weights that were taken by default.
	s.weights, c.findings = t.weights, append(c.findings, f)
	c.scope = fmt.Sprintf(" Of %s, only the part under %q was compared.", labels[t.side], path)
}
