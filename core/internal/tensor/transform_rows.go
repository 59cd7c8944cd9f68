package tensor

import (
	"cmp"
	"context"
	"io"
	"slices"

	"depickle/core/internal/kernel"
)

// Rows keeps rows From up to To of each group of Of rows. With Of 0 the whole tensor is one group.
// Reading the result reads all of the source, and so checks its checksum.
type Rows struct{ From, To, Of int64 }

// Apply implements [Transform].
func (r Rows) Apply(source *Tensor) *Tensor {
	rows, rowSize := measure(source)
	group := cmp.Or(r.Of, rows)
	if rowSize == 0 || r.From < 0 || r.From >= r.To || r.To > group || rows%group != 0 {
		return misfit(source, "cut into rows %d to %d of every %d", r.From, r.To, group)
	}
	shape := slices.Concat(Shape{rows / group * (r.To - r.From)}, source.Shape()[1:])
	return New(source.DType(), shape, func(ctx context.Context) (io.ReadCloser, error) {
		reader, err := source.Open(ctx)
		if err != nil {
			return nil, err
		}
		return &rowReader{
			ReadCloser: reader, ctx: ctx, groups: rows / group,
			before: r.From * rowSize, kept: (r.To - r.From) * rowSize, after: (group - r.To) * rowSize,
		}, nil
	}).madeFrom(source, r.Apply)
}

// measure returns a row size of 0 for a tensor that has no rows to move.
func measure(t *Tensor) (rows, rowSize int64) {
	if t.Err() != nil || len(t.Shape()) == 0 || t.Size() == 0 || t.DType().Bits()%8 != 0 {
		return 0, 0
	}
	return t.Shape()[0], t.Size() / t.Shape()[0]
}

type rowReader struct {
	io.ReadCloser
	ctx                 context.Context
	before, kept, after int64 // bytes of each group
	groups, left        int64 // not yet begun; what is left to give of this one
}

func (r *rowReader) Read(p []byte) (int, error) {
	if r.left == 0 {
		if r.groups == 0 {
			return 0, io.EOF
		}
		if err := r.skip(r.before); err != nil {
			return 0, err
		}
		r.groups, r.left = r.groups-1, r.kept
	}
	n, err := io.ReadFull(r.ReadCloser, p[:min(int64(len(p)), r.left)])
	r.left -= int64(n)
	if err == nil && r.left == 0 {
		err = r.skip(r.after)
	}
	if err != nil {
		return 0, err // Without the last bytes, a caller cannot overlook a bad checksum.
	}
	return n, nil
}

func (r *rowReader) skip(size int64) error {
	discard := kernel.GetBuffer(min(size, kernel.Chunk))
	defer kernel.PutBuffer(discard)
	for ; size > 0; size -= kernel.Chunk {
		if _, err := io.ReadFull(r.ReadCloser, discard[:min(size, kernel.Chunk)]); err != nil {
			return err
		}
		if err := r.ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}
