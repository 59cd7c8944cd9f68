package compare

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/layer"
	"depickle/internal/human"
)

// The kinds of group that are not an optimizer's.
const (
	kindWeights = "weights"
	kindOther   = "other"
)

// groups sorts pairs by kind, in order of first appearance after the weights.
func groups(pairs []*pair) []Group {
	kinds, byKind := []string{kindWeights}, map[string][]*pair{}
	for _, p := range pairs {
		if p.kind != kindWeights && byKind[p.kind] == nil {
			kinds = append(kinds, p.kind)
		}
		byKind[p.kind] = append(byKind[p.kind], p)
	}
	all := make([]Group, len(kinds))
	for i, kind := range kinds {
		all[i] = newGroup(kind, byKind[kind])
	}
	return all
}

func newGroup(kind string, pairs []*pair) Group {
	title := cmp.Or(map[string]string{kindWeights: "Weights", kindOther: "Other tensors"}[kind], "Optimizer "+kind)
	whole := summed("", pairs)
	g := Group{Kind: kind, Title: title, Summary: count(pairs), Differ: whole.Differ, Relative: whole.Relative, Tensors: []Tensor{}, Layers: layers(pairs)}
	for _, p := range slices.SortedStableFunc(slices.Values(pairs), func(p, q *pair) int { return cmp.Compare(q.gravity(), p.gravity()) }) {
		g.Tensors = append(g.Tensors, p.report())
	}
	return g
}

// gravity orders the tensors of a group.
func (p *pair) gravity() float64 {
	_, relative := p.figures()
	switch {
	case p.status == Equal:
		return -1
	case p.elements == 0:
		return math.Inf(1)
	case !relative.Finite() || p.nonFiniteA != p.nonFiniteB:
		return math.MaxFloat64
	}
	return float64(relative)
}

// count says how many tensors differ, and how.
func count(pairs []*pair) string {
	by := map[Status]int{}
	for _, p := range pairs {
		by[p.status]++
	}
	switch equal := by[Equal]; {
	case len(pairs) == 0:
		return "Neither has any."
	case equal == len(pairs):
		return human.Int(equal) + " equal bit for bit."
	}
	var ways []string
	for _, way := range []struct {
		Status
		words string
	}{{Changed, "changed"}, {Retyped, "of another dtype"}, {Reshaped, "of another shape"}, {OnlyInA, "only in A"}, {OnlyInB, "only in B"}} {
		if by[way.Status] > 0 {
			ways = append(ways, human.Int(by[way.Status])+" "+way.words)
		}
	}
	return fmt.Sprintf("%s, %s equal.", strings.Join(ways, ", "), human.Int(by[Equal]))
}

func summed(label string, pairs []*pair) Layer {
	l := Layer{Label: label, Tensors: len(pairs)}
	var sum distance
	for _, p := range pairs {
		if sum.add(p.distance); p.status != Equal {
			l.Differ++
		}
	}
	l.Largest, l.Relative = sum.figures()
	return l
}

func layers(pairs []*pair) []Layer {
	type place struct {
		stack string
		index int
	}
	byPlace, stacks := map[place][]*pair{}, map[string]bool{}
	var outside []*pair
	for _, p := range pairs {
		if stack, index, _, ok := layer.Split(p.name); ok {
			byPlace[place{stack, index}], stacks[stack] = append(byPlace[place{stack, index}], p), true
		} else {
			outside = append(outside, p)
		}
	}
	all := []Layer{}
	for _, at := range slices.SortedFunc(maps.Keys(byPlace), func(a, b place) int { return cmp.Or(cmp.Compare(a.stack, b.stack), a.index-b.index) }) {
		label := strconv.Itoa(at.index)
		if len(stacks) > 1 {
			label = at.stack + "." + label
		}
		all = append(all, summed(label, byPlace[at]))
	}
	if len(all) > 0 && len(outside) > 0 {
		all = append(all, summed("other", outside))
	}
	return all
}
