package compare

import (
	"bytes"
	"context"
	"math"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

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
