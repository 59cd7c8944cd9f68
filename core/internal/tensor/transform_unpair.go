package tensor

import (
	"context"
	"io"

	"depickle/core/internal/kernel"
)

// Unpair puts the even rows of each group of Rows before its odd ones. For the rows of one attention
// head, that turns rotary pairs of neighbours into pairs that lie half a head apart.
type Unpair struct{ Rows int64 }

// Pair undoes [Unpair].
type Pair struct{ Rows int64 }

// Apply implements [Transform].
func (u Unpair) Apply(source *Tensor) *Tensor {
	return reorder(source, u.Rows, func(row int64) int64 { return 2*row%u.Rows + 2*row/u.Rows })
}

// Apply implements [Transform].
func (p Pair) Apply(source *Tensor) *Tensor {
	return reorder(source, p.Rows, func(row int64) int64 {
		if row%2 == 0 {
			return row / 2
		}
		return (p.Rows + row) / 2
	})
}

// maxGroup bounds the one group that is held in memory. A head of Llama 3.1 405B in float32 has 8 MiB.
const maxGroup = 32 << 20

// reorder fills each row of a group from the row that from names.
func reorder(source *Tensor, group int64, from func(row int64) int64) *Tensor {
	rows, rowSize := measure(source)
	if rowSize == 0 || group <= 0 || group%2 != 0 || rows%group != 0 || group*rowSize > maxGroup {
		return misfit(source, "reordered in heads of %d rows", group)
	}
	return New(source.DType(), source.Shape(), func(ctx context.Context) (io.ReadCloser, error) {
		reader, err := source.Open(ctx)
		if err != nil {
			return nil, err
		}
		return &reorderReader{source: reader, from: from, rows: group, rowSize: rowSize, group: kernel.GetBuffer(group * rowSize)}, nil
	}).madeFrom(source, func(other *Tensor) *Tensor { return reorder(other, group, from) })
}

type reorderReader struct {
	source        io.ReadCloser
	from          func(row int64) int64
	rows, rowSize int64
	group         []byte
	next          int64 // the row of the group that is given next
	pending       []byte
}

func (r *reorderReader) Read(p []byte) (int, error) {
	if len(r.pending) == 0 {
		if r.next == 0 {
			if _, err := io.ReadFull(r.source, r.group); err != nil {
				return 0, err
			}
		}
		r.pending, r.next = r.group[r.from(r.next)*r.rowSize:][:r.rowSize], (r.next+1)%r.rows
	}
	n := copy(p, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}

func (r *reorderReader) Close() error {
	kernel.PutBuffer(r.group)
	r.group, r.pending = nil, nil
	return r.source.Close()
}
