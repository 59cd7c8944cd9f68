package tensor

import (
	"context"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/source"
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

// columnBands serves a matrix one band of columns at a time. For one or two bands
// it reads the matrix that often. More are first sorted into scratch space.
type columnBands struct {
	matrix            *Tensor
	rows, cols, width int64
	perBand           int64
	band              []byte
	loaded            int64 // the first column in band
	file              source.Scratch
}

func holdColumns(ctx context.Context, t *Tensor) (*columnBands, error) {
	c := &columnBands{matrix: t, rows: t.shape[0], cols: t.shape[1], width: t.dtype.Bytes(1), loaded: -1}
	c.perBand = min(max(bandSize/(c.rows*c.width), 1), c.cols)
	c.band = kernel.GetBuffer(c.rows * c.perBand * c.width)
	if c.cols > 2*c.perBand {
		if err := c.spill(ctx); err != nil {
			c.release()
			return nil, err
		}
	}
	return c, nil
}

// strip returns what a row holds of the band that starts at column left.
func (c *columnBands) strip(row []byte, left int64) []byte {
	return row[left*c.width : min(left+c.perBand, c.cols)*c.width]
}

func (c *columnBands) eachRow(ctx context.Context, visit func(row []byte) error) error {
	return Stream(WithoutProgress(ctx), c.cols, func(_ int64, chunks [][]byte) error {
		for row := range slices.Chunk(chunks[0], int(c.cols*c.width)) {
			if err := visit(row); err != nil {
				return err
			}
		}
		return nil
	}, c.matrix)
}

// spill stores the bands one after the other. Each collects its strips in a share of c.band, so writes are large.
func (c *columnBands) spill(ctx context.Context) (err error) {
	if c.file, err = source.CreateScratch(c.matrix.Size()); err != nil {
		return err
	}
	shares := make([][]byte, (c.cols+c.perBand-1)/c.perBand)
	size, stored, rows := len(c.band)/len(shares), int64(0), int64(0)
	for i := range shares {
		shares[i] = c.band[i*size : i*size : (i+1)*size]
	}
	batch := max(int64(size)/(c.perBand*c.width), 1) // rows
	return c.eachRow(ctx, func(row []byte) error {
		for i := range shares {
			shares[i] = append(shares[i], c.strip(row, int64(i)*c.perBand)...)
		}
		if rows++; rows < c.rows && rows < stored+batch {
			return nil
		}
		for i, share := range shares {
			left := int64(i) * c.perBand
			if _, err := c.file.WriteAt(share, (left*c.rows+stored*min(c.perBand, c.cols-left))*c.width); err != nil {
				return err
			}
			shares[i] = share[:0]
		}
		stored = rows
		return nil
	})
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
	return c.eachRow(ctx, func(row []byte) error {
		band = append(band, c.strip(row, left)...)
		return nil
	})
}

func (c *columnBands) release() {
	kernel.PutBuffer(c.band)
	if c.file != nil {
		_ = c.file.Close()
	}
}
