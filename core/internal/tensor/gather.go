package tensor

import (
	"context"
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
	whole := newTensor(dtype, shape, func(s *scope) (io.Reader, error) { return openAudited(s, dtype, shape, pieces, openGathered), nil })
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
		return whole.derive(dtype, shape, func(s *scope) (io.Reader, error) {
			unchecked := slices.Clone(pieces)
			for i, piece := range pieces {
				unchecked[i].Tensor = piece.Tensor.Unchecked()
			}
			return openGathered(s, dtype, shape, unchecked), nil
		})
	}
	return whole
}

// GatherFlat is [Gather] for pieces of the flattened tensor. They are listed anew for each reading, and take no memory in between.
func GatherFlat(dtype DType, shape Shape, pieces func() []Piece) *Tensor {
	flat := func() *Tensor { return Gather(dtype, Shape{shape.Elements()}, pieces()) }
	whole := newTensor(dtype, shape, func(s *scope) (io.Reader, error) { return flat().openIn(s) })
	whole.sources = func() []*Tensor { return []*Tensor{flat()} }
	whole.proofs, whole.unchecked = Joined, func() *Tensor { return flat().Unchecked().Reinterpret(dtype, shape) }
	return whole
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

func openGathered(s *scope, dtype DType, shape Shape, pieces []Piece) *blockReader {
	width, strides := dtype.Bytes(1), shape.strides()
	var cursors []*cursor
	for _, piece := range pieces {
		if piece.Tensor.Size() == 0 {
			continue
		}
		c := &cursor{Piece: piece, source: s.replay(piece.Tensor), width: width, strides: piece.Tensor.shape.strides(), wholeStrides: strides, run: 1}
		for i, n := range slices.Backward(piece.Tensor.shape) {
			if c.run *= n; n != shape[i] {
				break
			}
		}
		cursors = append(cursors, c)
	}
	return &blockReader{size: width * shape.Elements(), unit: width, most: kernel.Chunk, fill: func(dst []byte, offset int64) error {
		first, end := offset/width, (offset+int64(len(dst)))/width
		for _, c := range cursors {
			if err := c.advance(s.ctx, c.before(end), dst, first); err != nil {
				return err
			}
		}
		return nil
	}}
}

// A cursor follows one piece through the whole tensor. A stretch of the whole
// always meets a piece in a stretch of that piece.
type cursor struct {
	Piece
	source                *replay
	width                 int64
	strides, wholeStrides []int64
	run                   int64 // how many of its elements stay neighbours in the whole
	done                  int64
}

// before returns how many of the piece's elements come before an element of the whole.
func (c *cursor) before(index int64) (count int64) {
	for i, stride := range c.wholeStrides {
		n, within := c.Tensor.shape[i], index/stride-c.Offset[i]
		if within < 0 || within >= n {
			return count + min(max(within, 0), n)*c.strides[i]
		}
		count, index = count+within*c.strides[i], index%stride
	}
	return count + index // The index is left over only for the end of a scalar.
}

// place returns where one of the piece's elements lies in the whole.
func (c *cursor) place(element int64) (index int64) {
	for i, stride := range c.strides {
		index, element = index+(c.Offset[i]+element/stride)*c.wholeStrides[i], element%stride
	}
	return index
}

// advance reads the piece up to its element end, and puts what it read into dst, which starts at the whole's element first.
func (c *cursor) advance(ctx context.Context, end int64, dst []byte, first int64) error {
	size := (end - c.done) * c.width
	switch {
	case size == 0:
		return nil
	case c.done/c.run == (end-1)/c.run:
		return c.read(ctx, dst[(c.place(c.done)-first)*c.width:][:size])
	}
	staged, element := kernel.GetBuffer(size), c.done
	defer kernel.PutBuffer(staged)
	if err := c.read(ctx, staged); err != nil {
		return err
	}
	for data := staged; element < end; {
		count := min(c.run-element%c.run, end-element)
		n := copy(dst[(c.place(element)-first)*c.width:], data[:count*c.width])
		data, element = data[n:], element+count
	}
	return nil
}

// read closes the piece at its end, so that few of many are open at once.
func (c *cursor) read(ctx context.Context, p []byte) error {
	if err := c.source.Fill(ctx, p, c.done*c.width); err != nil {
		return err
	}
	if c.done += int64(len(p)) / c.width; c.done < c.Tensor.Elements() {
		return nil
	}
	return c.source.Close()
}
