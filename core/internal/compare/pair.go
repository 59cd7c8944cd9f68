package compare

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/kernel"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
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
			lead := p.of[0]
			if p.derived[1].Transform != nil {
				lead = p.of[1]
			}
			toRead, heaviest, total = append(toRead, p), append(heaviest, lead), total+p.of[0].Size()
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

// A distance sums up how the values of B lie from those of A.
type distance struct {
	Elements, Differing int64
	// These cover the elements that are finite on both sides.
	Largest, SquaresA, SquaresB, SquaresApart float64
	NonFiniteA, NonFiniteB                    int64
}

func (d *distance) add(other distance) {
	d.Elements += other.Elements
	d.Differing += other.Differing
	d.Largest = max(d.Largest, other.Largest)
	d.SquaresA += other.SquaresA
	d.SquaresB += other.SquaresB
	d.SquaresApart += other.SquaresApart
	d.NonFiniteA += other.NonFiniteA
	d.NonFiniteB += other.NonFiniteB
}

var unknown = diag.Number(math.NaN())

// figures returns max |b−a| and ‖B−A‖ / ‖A‖.
func (d distance) figures() (largest, relative diag.Number) {
	switch {
	case d.Elements == 0 || d.Differing > 0 && d.SquaresApart == 0 && d.NonFiniteA+d.NonFiniteB > 0:
		return unknown, unknown // A zero would hide that values turned into NaN.
	case d.SquaresApart == 0:
		return diag.Number(d.Largest), 0
	case d.SquaresA == 0:
		return diag.Number(d.Largest), unknown
	}
	return diag.Number(d.Largest), diag.Number(math.Sqrt(d.SquaresApart / d.SquaresA))
}

// blockElements is how many values are decoded at a time: few enough to stay in the cache.
const blockElements = 2 << 10

// measure reads two tensors of equally many real, unpacked elements side by side.
// Elements of one dtype differ when their bits do, those of two when their values do.
// A nil b is known to equal a.
func measure(ctx context.Context, a, b *tensor.Tensor) (distance, error) {
	both := []*tensor.Tensor{a, b}
	if b == nil {
		b, both = a, both[:1]
	}
	size := min(blockElements, a.Elements())
	m := meter{a: a.DType(), b: b.DType(), x: make([]float64, size), y: make([]float64, size), narrow: make([]float32, size)}
	widthA, widthB := int(m.a.Bytes(1)), int(m.b.Bytes(1))
	err := tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		for start, count := 0, len(chunks[0])/widthA; start < count; start += blockElements {
			end := min(start+blockElements, count)
			p, q := chunks[0][start*widthA:end*widthA], chunks[len(both)-1][start*widthB:end*widthB]
			m.Elements += int64(end - start)
			if !m.addEqual(p, q, end-start) {
				m.addEach(p, q, end-start)
			}
		}
		return nil
	}, both...)
	return m.distance, err
}

type meter struct {
	distance
	a, b   tensor.DType
	x, y   []float64
	narrow []float32
}

// addEqual is the quick way through the usual block, of equal and finite floats.
// It reports whether this was such a block.
func (m *meter) addEqual(p, q []byte, count int) bool {
	format, ok := tensor.Formats[m.a]
	if !ok || m.a != m.b || !kernel.Equal(p, q) {
		return false
	}
	kernel.Widen(m.narrow[:count], p, format)
	_, squares := kernel.Sums(m.narrow[:count])
	if !finite(squares) {
		return false
	}
	m.SquaresA += squares
	m.SquaresB += squares
	return true
}

// decode is [tensor.DType.Decode] without its buffer, which costs more than a small tensor does.
func (m *meter) decode(dst []float64, src []byte, dtype tensor.DType) {
	format, ok := tensor.Formats[dtype]
	if !ok {
		dtype.Decode(dst, src)
		return
	}
	kernel.Widen(m.narrow[:len(dst)], src, format)
	for i := range dst {
		dst[i] = float64(m.narrow[i])
	}
}

func (m *meter) addEach(p, q []byte, count int) {
	xs, ys, width, byBits := m.x[:count], m.y[:count], len(p)/count, m.a == m.b
	m.decode(xs, p, m.a)
	m.decode(ys, q, m.b)
	var d distance
	for i, x := range xs {
		y := ys[i]
		apart := math.Abs(y - x)
		switch {
		case apart > 0:
			d.Differing++
		case byBits:
			if !bytes.Equal(p[i*width:][:width], q[i*width:][:width]) {
				d.Differing++
			}
		case math.IsNaN(x) != math.IsNaN(y):
			d.Differing++
		}
		if finite(x) && finite(y) {
			if apart > d.Largest {
				d.Largest = apart
			}
			d.SquaresA, d.SquaresB, d.SquaresApart = d.SquaresA+x*x, d.SquaresB+y*y, d.SquaresApart+apart*apart
			continue
		}
		if !finite(x) {
			d.NonFiniteA++
		}
		if !finite(y) {
			d.NonFiniteB++
		}
	}
	m.add(d)
}

func finite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }

// plain returns a tensor in a form that measure takes: a complex element becomes
// two real ones, and elements of less than a byte become the bytes they are packed in.
func plain(t *tensor.Tensor) *tensor.Tensor {
	part, isComplex := map[tensor.DType]tensor.DType{tensor.C32: tensor.F16, tensor.C64: tensor.F32, tensor.C128: tensor.F64}[t.DType()]
	switch {
	case isComplex:
		return t.Reinterpret(part, tensor.Shape{t.Elements(), 2})
	case packed(t):
		return t.Reinterpret(tensor.U8, tensor.Shape{t.Size()})
	}
	return t
}

func packed(t *tensor.Tensor) bool { return t.DType().Bits()%8 != 0 }
