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

// unwrapSides takes a side's model out of the module that trained it, if only then names pair up.
func (c *comparison) unwrapSides() {
	for i, s := range c.sides {
		other := c.sides[1-i].weights
		if len(s.weights.Unwrapped) > 0 && len(other.Unwrapped) == 0 {
			c.seeThrough("The names in %s hold steps of torch.compile, FSDP, activation checkpointing or averaging.", labels[i])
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

// A subtree is a part of one side that may be what the other side holds.
type subtree struct {
	side    int
	weights *checkpoint.Weights
	shared  []*pair // of equal name and shape
	lone    int     // the other pairs
}

// findSubtree looks inside a side for the weights of the other, if the two have no name in common.
// A side whose weights the user chose stays as it is.
func (c *comparison) findSubtree(ctx context.Context, selected [2]string) error {
	if !c.shareNothing(ctx) {
		c.findEqualCandidate(ctx, selected)
		return ctx.Err()
	}
	var fitting []subtree
	for i, s := range c.sides {
		other := c.sides[1-i].weights.Tensors
		if selected[i] != "" {
			continue
		}
		for _, path := range s.likelyPaths(other) {
			if weights, err := s.Weights(path); err == nil {
				fitting = append(fitting, c.try(ctx, i, weights))
			}
		}
	}
	fitting = slices.DeleteFunc(fitting, func(t subtree) bool { return len(t.shared) <= t.lone })
	if len(fitting) == 0 {
		return nil
	}
	better := func(a, b subtree) int { return cmp.Or(len(b.shared)-len(a.shared), a.lone-b.lone) }
	slices.SortStableFunc(fitting, better)
	best := fitting[0]
	fitting = slices.DeleteFunc(fitting, func(t subtree) bool { return better(best, t) != 0 })
	found, err := firstEqual(ctx, fitting)
	if err == nil {
		c.adopt(found, fitting)
	}
	return err
}

func (c *comparison) shareNothing(ctx context.Context) bool {
	a, b := c.sides[0].weights, c.sides[1].weights
	if len(a.Tensors) == 0 || len(b.Tensors) == 0 || namesInBoth(a, b) > 0 {
		return false
	}
	return len(c.try(ctx, 0, c.sides[0].weights).shared) == 0
}

// findEqualCandidate looks among the several models of one side, such as a model and its EMA, for the only one of the other.
func (c *comparison) findEqualCandidate(ctx context.Context, selected [2]string) {
	ctx = tensor.WithoutProgress(ctx)
	for i, s := range c.sides {
		if selected[i] != "" || len(c.sides[1-i].Candidates()) > 1 {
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
	var lone [2][]tensor.Named
	for _, p := range match(kindWeights, [2][]tensor.Named{a.weights.Tensors, b.weights.Tensors}) {
		if side := slices.Index(p.of[:], nil); side >= 0 {
			lone[1-side] = append(lone[1-side], tensor.Named{Name: p.name, Tensor: p.of[1-side]})
		}
	}
	if len(lone[0]) == 0 || len(lone[0]) != len(lone[1]) || hf.CheckFit(b.config.Node, b.weights.Tensors).Verdict == diag.DoesNotFit {
		return
	}
	var rules []string
	newNames, renamed := map[string]string{}, subtree{}
	for len(lone[0]) > 0 && len(rules) < mostRules {
		from, to := likeliestRename(lone[0][0], lone[1])
		rules = append(rules, fmt.Sprintf("%q with %q", from, to))
		waiting := map[string]*tensor.Tensor{}
		for _, t := range lone[1] {
			waiting[t.Name] = t.Tensor
		}
		lone[0] = slices.DeleteFunc(lone[0], func(t tensor.Named) bool {
			rest, applies := strings.CutPrefix(t.Name, from)
			if applies = applies && waiting[to+rest] != nil; applies {
				newNames[t.Name], renamed.shared = to+rest, append(renamed.shared, &pair{of: [2]*tensor.Tensor{t.Tensor, waiting[to+rest]}})
				delete(waiting, to+rest)
			}
			return applies
		})
		lone[1] = lists.Where(lone[1], func(t tensor.Named) bool { return waiting[t.Name] != nil })
	}
	if len(lone[0]) > 0 || !renamed.isEqual(tensor.WithoutProgress(ctx)) {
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

// firstEqual tells by their values which of several parts with the same names it is, such as a model or its EMA.
// If none is equal, it is the first.
func firstEqual(ctx context.Context, parts []subtree) (subtree, error) {
	if len(parts) == 1 {
		return parts[0], nil
	}
	for _, part := range parts {
		if part.isEqual(tensor.WithoutProgress(ctx)) {
			return part, nil
		}
	}
	return parts[0], ctx.Err()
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
