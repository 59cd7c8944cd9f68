package tensor

import (
	"context"
	"io"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/buffer"
	"depickle/core/internal/kernel"
	"depickle/internal/progress"
	"depickle/internal/scratch"
)

// Transposed returns the transpose of a matrix.
func (t *Tensor) Transposed() *Tensor {
	if len(t.shape) != 2 || t.dtype.Bits()%8 != 0 {
		return Unreadable(t.dtype, t.shape, finding.Problemf("not-a-matrix", "Check that this is the model you meant.",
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
	return transposed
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
	columns, err := holdColumns(progress.Muted(ctx), source)
	if err != nil {
		return false, err
	}
	defer columns.release()
	rows, width := source.shape[0], t.dtype.Bytes(1)
	equal := true
	err = Stream(ctx, rows, func(first int64, chunks [][]byte) error {
		for chunk, column := chunks[0], first/rows; len(chunk) > 0; {
			band, stride, available, err := columns.from(column)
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

// columnBands holds a matrix so that any band of its columns is one read away.
type columnBands struct {
	rows, cols, width int64
	perBand           int64
	band              []byte
	loaded            int64        // the band in memory
	file              scratch.File // nil when one band is the whole matrix
}

func holdColumns(ctx context.Context, t *Tensor) (*columnBands, error) {
	c := &columnBands{rows: t.shape[0], cols: t.shape[1], width: t.dtype.Bytes(1)}
	c.perBand = min(max(bandSize/(c.rows*c.width), 1), c.cols)
	c.band = buffer.Get(c.rows * c.perBand * c.width)
	if err := c.load(ctx, t); err != nil {
		c.release()
		return nil, err
	}
	return c, nil
}

func (c *columnBands) load(ctx context.Context, t *Tensor) (err error) {
	if c.perBand == c.cols {
		return t.readInto(ctx, c.band)
	}
	if c.file, err = scratch.Create(t.Size()); err != nil {
		return err
	}
	c.loaded = -1
	return Stream(ctx, c.cols, func(first int64, chunks [][]byte) error {
		for left := int64(0); left < c.cols; left += c.perBand {
			size, strip := min(c.perBand, c.cols-left)*c.width, c.band[:0]
			for row := range slices.Chunk(chunks[0], int(c.cols*c.width)) {
				strip = append(strip, row[left*c.width:][:size]...)
			}
			if _, err := c.file.WriteAt(strip, left*c.rows*c.width+first/c.cols*size); err != nil {
				return err
			}
		}
		return nil
	}, t)
}

// from returns the columns from the given one to the end of its band.
func (c *columnBands) from(column int64) (data []byte, stride, count int64, err error) {
	index := column / c.perBand
	left := index * c.perBand
	cols := min(c.perBand, c.cols-left)
	if index != c.loaded {
		if _, err := io.ReadFull(io.NewSectionReader(c.file, left*c.rows*c.width, c.rows*cols*c.width), c.band[:c.rows*cols*c.width]); err != nil {
			return nil, 0, 0, err
		}
		c.loaded = index
	}
	return c.band[(column-left)*c.width:], cols * c.width, left + cols - column, nil
}

func (c *columnBands) release() {
	buffer.Put(c.band)
	if c.file != nil {
		_ = c.file.Close()
	}
}
