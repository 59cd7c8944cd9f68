package adapter

import (
	"context"
	"math"
	"slices"
	"sync/atomic"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// This file adds a low-rank update to a weight as it streams by.

// An Update is Scale·B·A. The caller has checked that the shapes fit and that none is empty.
type Update struct {
	A     *tensor.Tensor // rank × in; a convolution's further dimensions belong to in
	B     *tensor.Tensor // out × rank
	Scale float64
	// Transposed says that the weight is stored in × out.
	Transposed bool
	// Magnitude is DoRA's length for each output feature, or nil.
	Magnitude *tensor.Tensor
}

// maxFactor leaves room for rank 512 over a vocabulary of 262,144 tokens.
const maxFactor = 1 << 27

// operands are an update's values, held for one reading of its weight.
type operands struct {
	a, b, magnitude []float32
	rank, in, out   int
	scale           float64
	transposed      bool
}

func (u Update) load(ctx context.Context) (o *operands, err error) {
	rank := u.A.Shape()[0]
	o = &operands{rank: int(rank), in: int(u.A.Elements() / rank), out: int(u.B.Shape()[0]), scale: u.Scale, transposed: u.Transposed}
	if o.a, err = floats(ctx, u.A); err == nil {
		o.b, err = floats(ctx, u.B)
	}
	if err == nil && u.Magnitude != nil {
		o.magnitude, err = floats(ctx, u.Magnitude)
	}
	return o, err
}

// columns returns the length of a stored row of the weight.
func (o *operands) columns() int {
	if o.transposed {
		return o.out
	}
	return o.in
}

// CheckFactorSize refuses a tensor that is too large to be held in memory as a factor is.
func CheckFactorSize(t *tensor.Tensor) error {
	if t.Elements() > maxFactor {
		return diag.Errorf("lora-too-large", "Use PEFT for this adapter.",
			"a factor of shape %s is over the limit of %s elements", t.Shape(), human.Int(maxFactor))
	}
	return nil
}

func floats(ctx context.Context, t *tensor.Tensor) ([]float32, error) {
	if err := CheckFactorSize(t); err != nil {
		return nil, err
	}
	values := make([]float32, t.Elements())
	return values, tensor.Stream(tensor.WithoutProgress(ctx), 1, func(first int64, chunks [][]byte) error {
		kernel.Widen(values[first:][:len(chunks[0])/4], chunks[0], kernel.F32)
		return nil
	}, t.Cast(tensor.F32))
}

func transpose(values []float32, rows, cols int) []float32 {
	result := make([]float32, len(values))
	for i := range rows {
		for j, value := range values[i*cols:][:cols] {
			result[j*rows+i] = value
		}
	}
	return result
}

// Norm returns the Frobenius norm of B·A, unscaled, without forming that product:
// its square is the inner product of A·Aᵀ and Bᵀ·B.
func (u Update) Norm(ctx context.Context) (float64, error) {
	o, err := u.load(ctx)
	if err != nil {
		return 0, err
	}
	bt := transpose(o.b, o.out, o.rank)
	wideA, wideB := make([]float64, o.in), make([]float64, o.out)
	var square float64
	for j := 0; j < o.rank && ctx.Err() == nil; j++ {
		widen(wideA, o.a[j*o.in:])
		widen(wideB, bt[j*o.out:])
		for k := range j + 1 {
			term := kernel.Dot(o.a[k*o.in:][:o.in], wideA) * kernel.Dot(bt[k*o.out:][:o.out], wideB)
			if k < j {
				term *= 2
			}
			square += term
		}
	}
	return math.Sqrt(max(square, 0)), ctx.Err()
}

func widen(dst []float64, src []float32) {
	for i := range dst {
		dst[i] = float64(src[i])
	}
}

// A Weight is a base weight with its update added. Reading it audits every block,
// and fails at the first that is wrong.
type Weight struct {
	*tensor.Tensor
	audited atomic.Pointer[auditResult]
}

// An auditResult is left by a reading that passed the audit to its end.
type auditResult struct {
	checksum uint32
	effect   Effect
}

type starter func(context.Context, *operands, *tensor.Tensor, tensor.DType) (mergeFunc, error)

// Add returns base plus an update, summed in float32 and rounded once to F32, F16 or BF16.
// Several updates are for as many matrices, which base holds one after the other.
func Add(base *tensor.Tensor, dtype tensor.DType, updates ...Update) *Weight {
	if base.DType() == tensor.F64 {
		base = base.Cast(tensor.F32)
	}
	return add(base, dtype, startMerger, updates...)
}

func add(base *tensor.Tensor, dtype tensor.DType, start starter, updates ...Update) *Weight {
	w, from, to := &Weight{}, tensor.Formats[base.DType()], tensor.Formats[dtype]
	columns, each := updates[0].A.Elements()/updates[0].A.Shape()[0], base.Elements()/int64(len(updates))
	if updates[0].Transposed {
		columns = updates[0].B.Shape()[0]
	}
	begin := func(ctx context.Context, u Update) (mergeFunc, *auditor, error) {
		operands, err := u.load(ctx)
		if err != nil {
			return nil, nil, err
		}
		merge, err := start(ctx, operands, base, dtype)
		return merge, newAuditor(operands, to), err
	}
	w.Tensor = base.Map(dtype, columns, func(ctx context.Context) (tensor.MapFunc, error) {
		var merge mergeFunc
		var audit *auditor
		var passed auditResult
		return func(dst, src []byte, first int64) (err error) {
			for len(src) > 0 {
				if first%each == 0 {
					merge, audit, err = begin(ctx, updates[first/each])
				}
				if err != nil {
					return err
				}
				count := min(len(src)/from.Size(), blockRows(int(columns))*int(columns), int(each-first%each))
				block := merge(dst[:count*to.Size()], src[:count*from.Size()], int(first%each/columns))
				if err := audit.check(block); err != nil {
					return err
				}
				passed.checksum = kernel.CRC32(passed.checksum, block.merged)
				if dst, src, first = dst[count*to.Size():], src[count*from.Size():], first+int64(count); first%each != 0 {
					continue
				}
				if err := audit.checkGains(block.gain); err != nil {
					return err
				}
				if passed.effect.Add(audit.effect); first == base.Elements() {
					w.audited.Store(&passed)
				}
			}
			return nil
		}, nil
	})
	return w
}

// Verify checks that stored, read back from the output, holds the bytes that passed the audit.
func (w *Weight) Verify(ctx context.Context, stored *tensor.Tensor) error {
	var checksum uint32
	err := tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		checksum = kernel.CRC32(checksum, chunks[0])
		return nil
	}, stored)
	if err != nil {
		return err
	}
	if audited := w.audited.Load(); audited == nil || audited.checksum != checksum {
		return failure("the bytes read back are not those that were computed and checked")
	}
	return nil
}

// Effect returns what the last complete reading measured.
func (w *Weight) Effect() Effect {
	if audited := w.audited.Load(); audited != nil {
		return audited.effect
	}
	return Effect{}
}

// A block is a few rows of a weight on their way through the merge.
type block struct {
	row         int       // the first one
	base, delta []float32 // the weight and the update
	gain        []float32 // DoRA's factor for each output feature, or nil
	merged      []byte    // gain·(base + delta), rounded
}

// A mergeFunc writes the merged form of the rows in src to dst. The block is
// valid until the next call.
type mergeFunc func(dst, src []byte, row int) block

// blockRows returns how many rows are merged at a time: few enough to stay in
// the cache, and a multiple of what the kernel takes at once.
func blockRows(columns int) int { return max(4096/columns, 1) * 4 }

// A merger does the arithmetic, in float32. It is checked by an [auditor].
type merger struct {
	*operands
	from, to               kernel.Format
	right                  []float32 // rank × columns
	left, base, delta, sum []float32
	gain                   []float32
}

func startMerger(ctx context.Context, o *operands, base *tensor.Tensor, dtype tensor.DType) (mergeFunc, error) {
	rows := blockRows(o.columns())
	size := min(int64(rows*o.columns()), base.Elements())
	m := &merger{
		operands: o, from: tensor.Formats[base.DType()], to: tensor.Formats[dtype], right: o.a,
		left: make([]float32, rows*o.rank), base: make([]float32, size), delta: make([]float32, size), sum: make([]float32, size),
	}
	if o.transposed {
		m.right = transpose(o.b, o.out, o.rank)
	}
	if o.magnitude == nil {
		return m.merge, nil
	}
	return m.merge, m.findGains(ctx, base)
}

func (m *merger) merge(dst, src []byte, row int) block {
	sum := m.add(src, row)
	if m.gain != nil {
		m.byFeature(sum, row, func(value *float32, feature int) { *value *= m.gain[feature] })
	}
	kernel.Narrow(dst, sum, m.to)
	return block{row: row, base: m.base[:len(sum)], delta: m.delta[:len(sum)], gain: m.gain, merged: dst}
}

// add returns the rows in src plus their update.
func (m *merger) add(src []byte, row int) []float32 {
	size := len(src) / m.from.Size()
	rows := size / m.columns()
	for i := range rows {
		for k := range m.rank {
			if m.transposed {
				m.left[i*m.rank+k] = float32(m.scale * float64(m.a[k*m.in+row+i]))
			} else {
				m.left[i*m.rank+k] = float32(m.scale * float64(m.b[(row+i)*m.rank+k]))
			}
		}
	}
	base, delta, sum := m.base[:size], m.delta[:size], m.sum[:size]
	kernel.LowRank(delta, m.left[:rows*m.rank], m.right, rows, m.columns(), m.rank)
	kernel.Widen(base, src, m.from)
	kernel.Add(sum, base, delta)
	return sum
}

// byFeature visits each value with the output feature that it belongs to.
func (m *merger) byFeature(values []float32, row int, visit func(value *float32, feature int)) {
	for line := range slices.Chunk(values, m.columns()) {
		for column := range line {
			if m.transposed {
				visit(&line[column], column)
			} else {
				visit(&line[column], row)
			}
		}
		row++
	}
}

// findGains reads the weight a first time, since the norm of a column needs every row.
func (m *merger) findGains(ctx context.Context, base *tensor.Tensor) error {
	squares, columns := make([]float64, m.out), m.columns()
	err := tensor.Stream(tensor.WithoutProgress(ctx), int64(columns), func(first int64, chunks [][]byte) error {
		row := int(first) / columns
		for src := range slices.Chunk(chunks[0], blockRows(columns)*columns*m.from.Size()) {
			m.byFeature(m.add(src, row), row, func(value *float32, feature int) { squares[feature] += float64(*value) * float64(*value) })
			row += blockRows(columns)
		}
		return nil
	}, base)
	if err != nil {
		return err
	}
	m.gain = make([]float32, m.out)
	for feature, square := range squares {
		if square == 0 || !diag.Number(square).Finite() {
			return diag.Errorf("lora-dora-norm", "Check that this is the base that the adapter was trained on.",
				"DoRA divides output feature %d by its norm, which is %v", feature, math.Sqrt(square))
		}
		m.gain[feature] = float32(float64(m.magnitude[feature]) / math.Sqrt(square))
	}
	return nil
}
