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

// unwrapSides takes out of a side's names what a conversion would, where more names then pair up.
func (c *comparison) unwrapSides() {
	for i, s := range c.sides {
		other := c.sides[1-i].weights
		unwrapped := new(*s.weights)
		unwrapped.Tensors = slices.Clone(unwrapped.Tensors)
		for j, t := range unwrapped.Tensors {
			unwrapped.Tensors[j].Name = hf.Unwrapped(t.Name)
		}
		if namesInBoth(unwrapped, other) > namesInBoth(s.weights, other) {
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
	if !c.areStrangers(ctx) {
		return nil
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

func (c *comparison) areStrangers(ctx context.Context) bool {
	a, b := c.sides[0].weights, c.sides[1].weights
	if len(a.Tensors) == 0 || len(b.Tensors) == 0 || namesInBoth(a, b) > 0 {
		return false
	}
	return len(c.try(ctx, 0, c.sides[0].weights).shared) == 0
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
	f := diag.Diagnostic{
		Severity: diag.Info, Code: "subtree-found", Path: path, Basis: diag.Heuristic,
		Message: fmt.Sprintf("The names in %s are those of this part of %s, so that is what was compared.", labels[1-t.side], labels[t.side]),
		Fix:     "Select another part if you meant that.", Question: diag.Ask(selectors[t.side], choices...),
	}
	if len(leftOut) > 0 {
		f.Severity = diag.Warning
		f.Message += fmt.Sprintf(" %s has further weights: %s.", labels[t.side], human.List(leftOut, 3))
	}
	isOutdated := func(f diag.Diagnostic) bool { return f.Question != nil && f.Question.Option == selectors[t.side] }
	c.findings = slices.DeleteFunc(c.findings, isOutdated) // They are about the weights that were taken by default.
	s.weights, c.findings = t.weights, append(c.findings, f)
	c.scope = fmt.Sprintf(" Of %s, only the part under %q was compared.", labels[t.side], path)
}
