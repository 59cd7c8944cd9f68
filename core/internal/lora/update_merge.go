package lora

import (
	"context"
	"math"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

var formats = map[tensor.DType]kernel.Format{tensor.F32: kernel.F32, tensor.F16: kernel.F16, tensor.BF16: kernel.BF16}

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
		operands: o, from: formats[base.DType()], to: formats[dtype], right: o.a,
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
