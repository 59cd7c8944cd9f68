package tensor

import (
	"context"
	"io"

	"depickle/core/internal/kernel"
)

// Unpair puts the even rows of each group of Rows before its odd ones. For the rows of one attention
// head, that turns rotary pairs of neighbours into pairs that lie half a head apart.
type Unpair struct{ Rows int64 }

// maxGroup bounds the one group that is held in memory. A head of Llama 3.1 405B in float32 has 8 MiB.
const maxGroup = 32 << 20

// Apply implements [Transform].
func (u Unpair) Apply(source *Tensor) *Tensor {
	rows, rowSize := measure(source)
	if rowSize == 0 || u.Rows <= 0 || u.Rows%2 != 0 || rows%u.Rows != 0 || u.Rows*rowSize > maxGroup {
		return misfit(source, "reordered in heads of %d rows", u.Rows)
	}
	return New(source.DType(), source.Shape(), func(ctx context.Context) (io.ReadCloser, error) {
		reader, err := source.Open(ctx)
		if err != nil {
			return nil, err
		}
		return &unpairReader{source: reader, rowSize: rowSize, group: kernel.GetBuffer(u.Rows * rowSize)}, nil
	}).madeFrom(source, u.Apply)
}

type unpairReader struct {
	source  io.ReadCloser
	rowSize int64
	group   []byte
	next    int64 // where in the group the next row starts; 0 before a new group
	pending []byte
}

func (r *unpairReader) Read(p []byte) (int, error) {
	if len(r.pending) == 0 {
		if r.next == 0 {
			if _, err := io.ReadFull(r.source, r.group); err != nil {
				return 0, err
			}
		}
		r.pending = r.group[r.next:][:r.rowSize]
		r.next += 2 * r.rowSize
		switch end := int64(len(r.group)); {
		case r.next == end: // past the even rows
			r.next = r.rowSize
		case r.next > end:
			r.next = 0
		}
	}
	n := copy(p, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}

func (r *unpairReader) Close() error {
	kernel.PutBuffer(r.group)
	r.group, r.pending = nil, nil
	return r.source.Close()
}
