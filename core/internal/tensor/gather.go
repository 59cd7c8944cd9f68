package tensor

import (
	"context"
	"errors"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
)

// A Piece is a block of a larger tensor, with the index of its first element.
type Piece struct {
	Offset []int64
	Tensor *Tensor
}

// Gather returns the tensor that the pieces make up. It checks that they fit and add up.
// Each piece is read once, front to back. Every reading is confirmed by other code
// than gathers, and fails where pieces overlap or leave a gap.
func Gather(dtype DType, shape Shape, pieces []Piece) *Tensor {
	whole := New(dtype, shape, func(ctx context.Context) (io.ReadCloser, error) {
		return openAudited(ctx, dtype, shape, pieces, openGathered), nil
	})
	if whole.err == nil {
		whole.err = checkPieces(whole, pieces)
	}
	for _, piece := range pieces {
		whole.band = max(whole.band, piece.Tensor.band)
	}
	whole.sources = func() (all []*Tensor) {
		for _, piece := range pieces {
			all = append(all, piece.Tensor)
		}
		return all
	}
	whole.proofs, whole.unchecked = Joined, func() *Tensor {
		return whole.derive(dtype, shape, func(ctx context.Context) (io.ReadCloser, error) {
			unchecked := slices.Clone(pieces)
			for i, piece := range pieces {
				unchecked[i].Tensor = piece.Tensor.Unchecked()
			}
			return openGathered(ctx, dtype, shape, unchecked), nil
		})
	}
	return whole
}

// GatherFlat is [Gather] for pieces of the flattened tensor. They are listed anew for each reading, and take no memory in between.
func GatherFlat(dtype DType, shape Shape, pieces func() []Piece) *Tensor {
	flat := func() *Tensor { return Gather(dtype, Shape{shape.Elements()}, pieces()) }
	whole := New(dtype, shape, func(ctx context.Context) (io.ReadCloser, error) { return flat().Open(ctx) })
	whole.sources = func() []*Tensor { return []*Tensor{flat()} }
	whole.proofs, whole.unchecked = Joined, func() *Tensor { return flat().Unchecked().Reinterpret(dtype, shape) }
	return whole
}

func openGathered(ctx context.Context, dtype DType, shape Shape, pieces []Piece) *blockReader {
	g := &gatherer{ctx: ctx, strides: shape.strides(), width: dtype.Bytes(1)}
	for _, piece := range pieces {
		if piece.Tensor.Size() > 0 {
			g.cursors = append(g.cursors, newCursor(piece, shape))
		}
	}
	return &blockReader{dtype: dtype, total: shape.Elements(), unit: 1, most: chunkElements(1, dtype), fill: g.fill, close: g.close}
}

func checkPieces(whole *Tensor, pieces []Piece) error {
	misfit := diag.Errorf("bad-pieces", "Give all the files of one save, and no others.",
		"its pieces do not make up a %s tensor of shape %s", whole.dtype, whole.shape)
	left := whole.Elements()
	for _, piece := range pieces {
		t := piece.Tensor
		if t.err != nil {
			return t.err
		}
		if t.Elements() == 0 {
			continue
		}
		if left -= t.Elements(); left < 0 || t.dtype != whole.dtype || len(t.shape) != len(whole.shape) || len(piece.Offset) != len(whole.shape) {
			return misfit
		}
		for i, n := range t.shape {
			if piece.Offset[i] < 0 || piece.Offset[i] > whole.shape[i]-n {
				return misfit
			}
		}
	}
	if left != 0 || whole.dtype.Bits()%8 != 0 {
		return misfit
	}
	return nil
}

// A cursor follows one piece through the whole tensor. A stretch of the whole
// always meets a piece in a stretch of that piece.
type cursor struct {
	Piece
	strides []int64
	run     int64 // how many of its elements stay neighbours in the whole
	done    int64
	reader  io.ReadCloser
}

func newCursor(piece Piece, whole Shape) *cursor {
	c := &cursor{Piece: piece, strides: piece.Tensor.shape.strides(), run: 1}
	for i, n := range slices.Backward(piece.Tensor.shape) {
		if c.run *= n; n != whole[i] {
			break
		}
	}
	return c
}

type gatherer struct {
	ctx     context.Context
	strides []int64
	width   int64
	cursors []*cursor
}

// before returns how many of the piece's elements come before an element of the whole.
func (g *gatherer) before(c *cursor, index int64) (count int64) {
	for i, stride := range g.strides {
		n, within := c.Tensor.shape[i], index/stride-c.Offset[i]
		if within < 0 || within >= n {
			return count + min(max(within, 0), n)*c.strides[i]
		}
		count, index = count+within*c.strides[i], index%stride
	}
	return count + index // The index is left over only for the end of a scalar.
}

// place returns where one of the piece's elements lies in the whole.
func (g *gatherer) place(c *cursor, element int64) (index int64) {
	for i, stride := range c.strides {
		index, element = index+(c.Offset[i]+element/stride)*g.strides[i], element%stride
	}
	return index
}

func (g *gatherer) fill(dst []byte, first int64) error {
	for _, c := range g.cursors {
		end := g.before(c, first+int64(len(dst))/g.width)
		if end == c.done {
			continue
		}
		if err := g.advance(c, end, dst, first); err != nil {
			return err
		}
	}
	return nil
}

// advance reads the piece up to its element end, and puts what it read into dst.
func (g *gatherer) advance(c *cursor, end int64, dst []byte, first int64) error {
	size := (end - c.done) * g.width
	if c.done/c.run == (end-1)/c.run {
		return g.read(c, dst[(g.place(c, c.done)-first)*g.width:][:size])
	}
	staged, element := kernel.GetBuffer(size), c.done
	defer kernel.PutBuffer(staged)
	if err := g.read(c, staged); err != nil {
		return err
	}
	for data := staged; element < end; {
		count := min(c.run-element%c.run, end-element)
		n := copy(dst[(g.place(c, element)-first)*g.width:], data[:count*g.width])
		data, element = data[n:], element+count
	}
	return nil
}

func (g *gatherer) read(c *cursor, p []byte) (err error) {
	if c.reader == nil {
		if c.reader, err = c.Tensor.Open(g.ctx); err != nil {
			return err
		}
	}
	if _, err := io.ReadFull(c.reader, p); err != nil {
		return err
	}
	if c.done += int64(len(p)) / g.width; c.done < c.Tensor.Elements() {
		return nil
	}
	finished := c.reader
	c.reader = nil
	return finished.Close()
}

func (g *gatherer) close() (err error) {
	for _, c := range g.cursors {
		if c.reader != nil {
			err = errors.Join(err, c.reader.Close())
		}
	}
	return err
}
