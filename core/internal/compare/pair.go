package compare

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A pair is the tensors of A and B that stand for the same thing. One may be nil.
type pair struct {
	name, kind string
	of         [2]*tensor.Tensor
	// derived has a transform where a tensor was rearranged to match the other, and holds its stored form.
	derived [2]model.Param
	// supplied says what stands in for a tensor that one side leaves out.
	supplied string

	status Status
	distance
	notes   []string
	rounded bool // one is the other, cast to its dtype
}

// match pairs tensors by name, in A's order and then B's.
func match(kind string, lists [2][]tensor.Named) (pairs []*pair) {
	pairs = make([]*pair, len(lists[0]))
	waiting := make(map[string][]*pair, len(lists[0])) // Two paths can spell the same name.
	for i, t := range lists[0] {
		pairs[i] = &pair{name: t.Name, kind: kind, of: [2]*tensor.Tensor{t.Tensor, nil}}
		waiting[t.Name] = append(waiting[t.Name], pairs[i])
	}
	for _, t := range lists[1] {
		if same := waiting[t.Name]; len(same) > 0 {
			same[0].of[1], waiting[t.Name] = t.Tensor, same[1:]
		} else {
			pairs = append(pairs, &pair{name: t.Name, kind: kind, of: [2]*tensor.Tensor{nil, t.Tensor}})
		}
	}
	return pairs
}

// classify sets the status as far as the headers tell, and reports whether values are to be read.
func (p *pair) classify() bool {
	switch a, b := p.of[0], p.of[1]; {
	case b == nil:
		p.status = OnlyInA
	case a == nil:
		p.status = OnlyInB
	case a.Err() != nil || b.Err() != nil:
		p.status = Unread
		for side, t := range p.of {
			if t.Err() != nil {
				p.notes = append(p.notes, strings.ReplaceAll(diag.CodeOf(t.Err()), "-", " ")+" in "+labels[side])
			}
		}
	case !slices.Equal(a.Shape(), b.Shape()):
		p.status = Reshaped
		if len(a.Shape()) == 2 && slices.Equal(b.Shape(), tensor.Shape{a.Shape()[1], a.Shape()[0]}) {
			p.notes = append(p.notes, "the shape is transposed")
		}
	case a.DType() != b.DType():
		p.status = Retyped
		return !packed(a) && !packed(b) && plain(a).Elements() == plain(b).Elements()
	default:
		p.status = Equal
		return true
	}
	return false
}

// readAll compares the values of all pairs.
func readAll(ctx context.Context, pool *tensor.Pool, pairs []*pair) error {
	var toRead []*pair
	var heaviest []*tensor.Tensor
	var total int64
	for _, p := range pairs {
		for side, t := range p.of {
			if t != nil && t.Err() != nil && !diag.Unsupported(t.Err()) {
				return cannotCompare(p.name, side, t.Err())
			}
		}
		if p.classify() {
			toRead, total = append(toRead, p), total+p.of[0].Size()
			if p.derived[1].Transform != nil {
				heaviest = append(heaviest, p.of[1])
			} else {
				heaviest = append(heaviest, p.of[0])
			}
		}
	}
	tensor.StartStage(ctx, "Comparing", total)
	readings, err := tensor.Share(ctx, pool, heaviest, func(ctx context.Context, i int) (reading, error) {
		p := toRead[i]
		if err := p.read(ctx); err != nil {
			return reading{}, blame(ctx, p.name, p.of, err)
		}
		figures, err := binary.Append(nil, binary.LittleEndian, p.distance)
		return reading{p.status, figures, p.notes, p.rounded}, err
	})
	for i, r := range readings {
		p := toRead[i]
		if p.status, p.notes, p.rounded = r.Status, r.Notes, r.Rounded; err == nil {
			_, err = binary.Decode(r.Distance, binary.LittleEndian, &p.distance)
		}
	}
	return err
}

// A reading is what [pair.read] sets, which another worker may have done.
type reading struct {
	Status   Status
	Distance []byte // JSON has no Inf
	Notes    []string
	Rounded  bool
}

func cannotCompare(name string, side int, err error) error {
	return fmt.Errorf("%s of %s cannot be compared: %w", human.Clip(name, 200), labels[side], err)
}

// blame names the side that err came from. The two were read together, so it reads each alone.
func blame(ctx context.Context, name string, both [2]*tensor.Tensor, err error) error {
	for side, t := range both {
		alone := tensor.Stream(tensor.WithoutProgress(ctx), 1, func(int64, [][]byte) error { return nil }, t)
		if alone != nil && ctx.Err() == nil {
			return cannotCompare(name, side, alone)
		}
	}
	return fmt.Errorf("%s cannot be compared: %w", human.Clip(name, 200), err)
}

func (p *pair) differs() bool { return p.status != Equal && p.status != Unread }

func (p *pair) read(ctx context.Context) (err error) {
	a, b := p.of[0], p.of[1]
	for side, stored := range p.derived {
		if stored.Transform == nil {
			continue
		}
		// This route shares no code with the transform that an export is written by.
		other := p.of[1-side]
		same, err := stored.Transform.Check(tensor.WithoutProgress(ctx), other, stored.Source)
		if err != nil {
			return err
		}
		if same {
			p.distance, err = measure(ctx, plain(other), nil)
			return err
		}
		if p.status == Equal {
			p.status = Changed
		}
	}
	if p.distance, err = measure(ctx, plain(a), plain(b)); err != nil {
		return err
	}
	if p.status == Equal && p.Differing > 0 {
		p.status = Changed
	}
	return p.explain(tensor.WithoutProgress(ctx))
}

// explain looks for the simple causes of a difference.
func (p *pair) explain(ctx context.Context) (err error) {
	a, b := p.of[0], p.of[1]
	note := func(holds bool, format string, args ...any) {
		if holds {
			p.notes = append(p.notes, fmt.Sprintf(format, args...))
		}
	}
	switch shape := a.Shape(); {
	case p.status == Equal:
		return nil
	case p.status == Retyped && p.Differing == 0:
		p.rounded = p.Elements > 0
		note(p.rounded, "the same values")
	case p.status == Retyped:
		from := 0
		if a.DType().Bits() < b.DType().Bits() {
			from = 1
		}
		if cast := p.of[from].Cast(p.of[1-from].DType()); cast.Err() == nil {
			p.rounded, err = cast.Equal(ctx, p.of[1-from])
			note(p.rounded, "%s is %s, rounded", labels[1-from], labels[from])
		}
	case len(shape) == 2 && shape[0] == shape[1] && !packed(a) && math.Abs(p.SquaresA-p.SquaresB) <= 1e-6*p.SquaresA:
		var transposed bool
		transposed, err = b.IsTransposed(ctx, a)
		note(transposed, "one is the transpose of the other")
	}
	note(p.supplied != "", "%s", p.supplied)
	note(p.zeroed() && p.supplied == "", "all zero in B")
	note(p.SquaresA == 0 && p.NonFiniteA == 0 && p.SquaresB > 0 && p.supplied == "", "all zero in A")
	note(p.NonFiniteA+p.NonFiniteB > 0, "NaN or Inf: %s in A, %s in B", human.Int(p.NonFiniteA), human.Int(p.NonFiniteB))
	note(packed(a), "figures are of the packed bytes")
	return err
}

// zeroed reports whether B holds only zeros where A did not.
func (p *pair) zeroed() bool { return p.SquaresB == 0 && p.NonFiniteB == 0 && p.SquaresA > 0 }

func (p *pair) report() Tensor {
	form := func(t *tensor.Tensor) *Form {
		if t == nil {
			return nil
		}
		return &Form{DType: string(t.DType()), Shape: t.Shape()}
	}
	largest, relative := p.figures()
	return Tensor{
		Name: p.name, Status: p.status, A: form(p.of[0]), B: form(p.of[1]), Note: strings.Join(p.notes, "; "),
		Differing: p.Differing, Elements: p.Elements, Largest: largest, Relative: relative,
	}
}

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
	for _, p := range slices.SortedStableFunc(slices.Values(pairs), func(p, q *pair) int { return cmp.Compare(q.severity(), p.severity()) }) {
		g.Tensors = append(g.Tensors, p.report())
	}
	return g
}

// severity orders the tensors of a group.
func (p *pair) severity() float64 {
	_, relative := p.figures()
	switch {
	case p.status == Equal:
		return -2
	case p.status == Unread:
		return -1
	case p.Elements == 0:
		return math.Inf(1)
	case !relative.Finite() || p.NonFiniteA != p.NonFiniteB:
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
