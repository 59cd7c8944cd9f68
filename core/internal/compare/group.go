package compare

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// The kinds of group that are not an optimizer's.
const (
	kindWeights = "weights"
	kindOther   = "other"
)

// groups sorts pairs by kind, in order of first appearance after the weights.
func groups(pairs []*pair) []Group {
	all := []Group{newGroup(kindWeights, nil)}
	for _, set := range lists.GroupBy(pairs, func(p *pair) string { return p.kind }) {
		if g := newGroup(set[0].kind, set); g.Kind == kindWeights {
			all[0] = g
		} else {
			all = append(all, g)
		}
	}
	return all
}

func newGroup(kind string, pairs []*pair) Group {
	title := cmp.Or(map[string]string{kindWeights: "Weights", kindOther: "Other tensors"}[kind], "Optimizer "+kind)
	whole := summed("", pairs)
	g := Group{Kind: kind, Title: title, Summary: count(pairs), Differ: whole.Differ, Relative: whole.Relative, Tensors: make([]Tensor, 0, len(pairs)), Layers: layers(pairs)}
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
		return -2
	case p.status == Unread:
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
	}{
		{Changed, "changed"}, {Retyped, "of another dtype"}, {Reshaped, "of another shape"},
		{OnlyInA, "only in A"}, {OnlyInB, "only in B"}, {Unread, "not compared"},
	} {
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
		sum.add(p.distance)
		if p.differs() {
			l.Differ++
		}
	}
	l.Largest, l.Relative = sum.figures()
	return l
}

func layers(pairs []*pair) []Layer {
	placeOf := func(p *pair) tensor.Place { return tensor.PlaceOf(p.name) }
	sets := lists.GroupBy(pairs, placeOf)
	slices.SortFunc(sets, func(a, b []*pair) int { return placeOf(a[0]).Compare(placeOf(b[0])) })
	if len(sets) == 0 || !placeOf(sets[0][0]).Exists() {
		return []Layer{}
	}
	places, all := make([]tensor.Place, len(sets)), make([]Layer, len(sets))
	for i, set := range sets {
		places[i] = placeOf(set[0])
	}
	for i, label := range tensor.LayerLabels(places) {
		all[i] = summed(label, sets[i])
	}
	return all
}
