package tensor

// The checks of this file go the other way from the transforms, and share no code with them:
// they take each row or column of the source, work out where it belongs, and look for it there.

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/source"
)

// Check implements [Transform].
func (r Rows) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	return findRows(ctx, result, source, 1, func(row int64) int64 {
		group := cmp.Or(r.Of, source.Shape()[0])
		if within := row % group; r.From <= within && within < r.To {
			return row/group*(r.To-r.From) + within - r.From
		}
		return dropped
	})
}

// Check implements [Transform].
func (u Unpair) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	return findRows(ctx, result, source, u.Rows, func(row int64) int64 {
		within := row % u.Rows
		return row - within + within/2 + within%2*u.Rows/2
	})
}

// Check implements [Transform].
func (p Pair) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	return findRows(ctx, result, source, p.Rows, func(row int64) int64 {
		within, half := row%p.Rows, p.Rows/2
		return row - within + within%half*2 + within/half
	})
}

const dropped = -1

var errMisplaced = errors.New("a row is not where it belongs")

// findRows reports whether the result has each row of the source at its place, and no others.
// Places may be out of order only within a group of rows.
func findRows(ctx context.Context, result, source *Tensor, group int64, place func(row int64) int64) (bool, error) {
	if !haveLikeRows(result, source) || group <= 0 || result.Shape()[0]%group != 0 {
		return false, nil
	}
	s := &scope{ctx: ctx}
	defer s.Close()
	reader, err := result.openIn(s)
	if err != nil {
		return false, err
	}
	columns := source.Shape()[1:].Elements()
	rowSize := source.DType().Bytes(columns)
	// Many groups are read at once, since a read costs a millisecond in a browser.
	held := min(max(kernel.Chunk/(group*rowSize), 1)*group, result.Shape()[0])
	window := s.buffer(held * rowSize)

	var start, end, found int64 // the window holds the result's rows from start up to end
	err = Stream(WithoutProgress(ctx), columns, func(first int64, chunks [][]byte) error {
		for i := range int64(len(chunks[0])) / rowSize {
			at := place(first/columns + i)
			if at == dropped {
				continue
			}
			if found == end {
				start, end = end, min(end+held, result.Shape()[0])
				if _, err := io.ReadFull(reader, window[:(end-start)*rowSize]); err != nil {
					return err
				}
				AddProgress(ctx, (end-start)*rowSize)
			}
			if at < start || at >= end || !kernel.Equal(window[(at-start)*rowSize:][:rowSize], chunks[0][i*rowSize:][:rowSize]) {
				return errMisplaced
			}
			found++
		}
		return nil
	}, source)
	if errors.Is(err, errMisplaced) {
		return false, nil
	}
	return err == nil && found == result.Shape()[0], err
}

func haveLikeRows(a, b *Tensor) bool {
	for _, t := range []*Tensor{a, b} {
		if len(t.Shape()) == 0 || t.Size() == 0 || t.DType().Bits()%8 != 0 {
			return false
		}
	}
	return a.DType() == b.DType() && slices.Equal(a.Shape()[1:], b.Shape()[1:])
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
	s := &scope{ctx: ctx}
	defer s.Close()
	columns, err := holdColumns(s, source)
	if err != nil {
		return false, err
	}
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

// columnBands serves a matrix one band of columns at a time. For one or two bands
// it reads the matrix that often. More are first sorted into scratch space.
type columnBands struct {
	ctx               context.Context
	matrix            *Tensor
	rows, cols, width int64
	perBand           int64
	band              []byte
	loaded            int64 // the first column in band
	file              source.Scratch
}

func holdColumns(s *scope, t *Tensor) (*columnBands, error) {
	c := &columnBands{ctx: WithoutProgress(s.ctx), matrix: t, rows: t.shape[0], cols: t.shape[1], width: t.dtype.Bytes(1), loaded: -1}
	c.perBand = min(max(bandSize/(c.rows*c.width), 1), c.cols)
	c.band = s.buffer(c.rows * c.perBand * c.width)
	if c.cols > 2*c.perBand {
		return c, c.spill(s)
	}
	return c, nil
}

// strip returns what a row holds of the band that starts at column left.
func (c *columnBands) strip(row []byte, left int64) []byte {
	return row[left*c.width : min(left+c.perBand, c.cols)*c.width]
}

func (c *columnBands) eachRow(visit func(row []byte) error) error {
	return Stream(c.ctx, c.cols, func(_ int64, chunks [][]byte) error {
		for row := range slices.Chunk(chunks[0], int(c.cols*c.width)) {
			if err := visit(row); err != nil {
				return err
			}
		}
		return nil
	}, c.matrix)
}

// spill stores the bands one after the other. Each collects its strips in a share of c.band, so writes are large.
func (c *columnBands) spill(s *scope) (err error) {
	if c.file, err = s.scratch(c.matrix.Size()); err != nil {
		return err
	}
	shares := make([][]byte, (c.cols+c.perBand-1)/c.perBand)
	size, stored, rows := len(c.band)/len(shares), int64(0), int64(0)
	for i := range shares {
		shares[i] = c.band[i*size : i*size : (i+1)*size]
	}
	batch := max(int64(size)/(c.perBand*c.width), 1) // rows
	return c.eachRow(func(row []byte) error {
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
func (c *columnBands) from(column int64) (data []byte, stride, count int64, err error) {
	left := column - column%c.perBand
	cols := min(c.perBand, c.cols-left)
	if left != c.loaded {
		if err := c.load(c.band[:c.rows*cols*c.width], left); err != nil {
			return nil, 0, 0, err
		}
		c.loaded = left
	}
	return c.band[(column-left)*c.width:], cols * c.width, left + cols - column, nil
}

func (c *columnBands) load(band []byte, left int64) error {
	switch {
	case c.file != nil:
		_, err := io.ReadFull(io.NewSectionReader(c.file, left*c.rows*c.width, int64(len(band))), band)
		return err
	case c.perBand == c.cols:
		return c.matrix.ReadInto(c.ctx, band)
	}
	band = band[:0]
	return c.eachRow(func(row []byte) error {
		band = append(band, c.strip(row, left)...)
		return nil
	})
}
