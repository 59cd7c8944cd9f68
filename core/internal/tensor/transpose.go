package tensor

import (
	"context"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
)

// Transposed returns the transpose of a matrix.
func (t *Tensor) Transposed() *Tensor {
	if len(t.shape) != 2 || t.dtype.Bits()%8 != 0 {
		return Unreadable(t.dtype, t.shape, diag.Errorf("not-a-matrix", "Check that this is the model you meant.",
			"a %s tensor of shape %s cannot be transposed", t.dtype, t.shape))
	}
	shape := Shape{t.shape[1], t.shape[0]}
	over := func(storage Storage) *view {
		v := newView(storage, t.dtype.Bytes(1), shape, 0, []int64{1, t.shape[1]})
		v.checkedLater = true
		return v
	}
	transposed := t.derive(t.dtype, shape, func(ctx context.Context) (io.ReadCloser, error) {
		rows := &replay{tensor: t}
		reader, err := over(rows).open(ctx)
		if err != nil {
			_ = rows.Close()
			return nil, err
		}
		return closeAlso{reader, rows}, nil
	})
	if t.Size() > 0 {
		transposed.band += over(nil).band()
	}
	return transposed.madeFrom(t, (*Tensor).Transposed)
}

// IsTransposed reports whether t is, bit for bit, the transpose of source. It
// moves no element, and shares neither kernel nor banding with [Tensor.Transposed],
// so it can vouch for what that wrote.
func (t *Tensor) IsTransposed(ctx context.Context, source *Tensor) (bool, error) {
	if len(t.shape) != 2 || t.dtype != source.dtype || t.dtype.Bits()%8 != 0 || !slices.Equal(source.shape, Shape{t.shape[1], t.shape[0]}) {
		return false, nil
	}
	if t.Size() == 0 {
		return true, nil
	}
	columns, err := holdColumns(ctx, source)
	if err != nil {
		return false, err
	}
	defer columns.release()
	rows, width := source.shape[0], t.dtype.Bytes(1)
	equal := true
	err = Stream(ctx, rows, func(first int64, chunks [][]byte) error {
		for chunk, column := chunks[0], first/rows; len(chunk) > 0; {
			band, stride, available, err := columns.from(ctx, column)
			if err != nil {
				return err
			}
			count := min(available, int64(len(chunk))/(rows*width))
			equal = equal && kernel.EqualTransposed(chunk, int(rows*width), band, int(stride), int(rows), int(count), int(width))
			chunk, column = chunk[count*rows*width:], column+count
		}
		return nil
	}, t)
	return equal && err == nil, err
}
