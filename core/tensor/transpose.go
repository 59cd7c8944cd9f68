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

// columnBands serves a matrix one band of columns at a time. For one or two bands
// it reads the matrix that often. More are first sorted into scratch space.
type columnBands struct {
	matrix            *Tensor
	rows, cols, width int64
	perBand           int64
	band              []byte
	loaded            int64 // the first column in band
	file              scratch.File
}

func holdColumns(ctx context.Context, t *Tensor) (*columnBands, error) {
	c := &columnBands{matrix: t, rows: t.shape[0], cols: t.shape[1], width: t.dtype.Bytes(1), loaded: -1}
	c.perBand = min(max(bandSize/(c.rows*c.width), 1), c.cols)
	c.band = buffer.Get(c.rows * c.perBand * c.width)
	if c.cols > 2*c.perBand {
		if err := c.spill(ctx); err != nil {
			c.release()
			return nil, err
		}
	}
	return c, nil
}

// appendStrip appends what some whole rows hold of the band that starts at column left.
func (c *columnBands) appendStrip(strip, rows []byte, left int64) []byte {
	for row := range slices.Chunk(rows, int(c.cols*c.width)) {
		strip = append(strip, row[left*c.width:min(left+c.perBand, c.cols)*c.width]...)
	}
	return strip
}

func (c *columnBands) spill(ctx context.Context) (err error) {
	if c.file, err = scratch.Create(c.matrix.Size()); err != nil {
		return err
	}
	return Stream(progress.Muted(ctx), c.cols, func(first int64, chunks [][]byte) error {
		for left := int64(0); left < c.cols; left += c.perBand {
			at := left*c.rows + first/c.cols*min(c.perBand, c.cols-left)
			if _, err := c.file.WriteAt(c.appendStrip(c.band[:0], chunks[0], left), at*c.width); err != nil {
				return err
			}
		}
		return nil
	}, c.matrix)
}

// from returns the columns from the given one to the end of its band.
func (c *columnBands) from(ctx context.Context, column int64) (data []byte, stride, count int64, err error) {
	left := column - column%c.perBand
	cols := min(c.perBand, c.cols-left)
	if left != c.loaded {
		if err := c.load(ctx, c.band[:c.rows*cols*c.width], left); err != nil {
			return nil, 0, 0, err
		}
		c.loaded = left
	}
	return c.band[(column-left)*c.width:], cols * c.width, left + cols - column, nil
}

func (c *columnBands) load(ctx context.Context, band []byte, left int64) error {
	switch {
	case c.file != nil:
		_, err := io.ReadFull(io.NewSectionReader(c.file, left*c.rows*c.width, int64(len(band))), band)
		return err
	case c.perBand == c.cols:
		return c.matrix.readInto(ctx, band)
	}
	band = band[:0]
	return Stream(progress.Muted(ctx), c.cols, func(_ int64, chunks [][]byte) error {
		band = c.appendStrip(band, chunks[0], left)
		return nil
	}, c.matrix)
}

func (c *columnBands) release() {
	buffer.Put(c.band)
	if c.file != nil {
		_ = c.file.Close()
	}
}
