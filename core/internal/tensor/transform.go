package tensor

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"

	"depickle/internal/diag"
)

// This file rearranges tensors. A derived tensor cannot vouch for itself,
// so each transform comes with a check that shares no code with it.

// A Transform moves a tensor's elements and changes none of them.
type Transform interface {
	// Apply returns the rearranged tensor. It reads nothing.
	Apply(source *Tensor) *Tensor
	// Check reports whether result is, bit for bit, what Apply should make of source.
	Check(ctx context.Context, result, source *Tensor) (bool, error)
}

// Transpose swaps the rows and columns of a matrix.
type Transpose struct{}

// Apply implements [Transform].
func (Transpose) Apply(source *Tensor) *Tensor { return source.Transposed() }

// Check implements [Transform].
func (Transpose) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	return result.IsTransposed(ctx, source)
}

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
	transposed := t.derive(t.dtype, shape, func(s *scope) (io.Reader, error) { return over(s.replay(t)).open(s) })
	if t.Size() > 0 {
		transposed.band += over(nil).band()
	}
	return transposed.madeFrom(t, (*Tensor).Transposed)
}

// A Chain applies its transforms in order. An empty one changes nothing.
type Chain []Transform

// Apply implements [Transform].
func (c Chain) Apply(source *Tensor) *Tensor {
	for _, step := range c {
		source = step.Apply(source)
	}
	return source
}

// Check implements [Transform]. Each step is checked against what the one before it gives.
func (c Chain) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	if len(c) == 0 {
		return result.Equal(ctx, source)
	}
	last := len(c) - 1
	for _, step := range c[:last] {
		next := step.Apply(source)
		if right, err := step.Check(WithoutProgress(ctx), next, source); err != nil || !right {
			return false, err
		}
		source = next
	}
	return c[last].Check(ctx, result, source)
}

// ProofsOf returns what the check of a transform proves.
func ProofsOf(t Transform) (proofs Proofs) {
	switch t := t.(type) {
	case Rows:
		return Sliced
	case Unpair, Pair:
		return Permuted
	case Transpose:
		return Transposed
	case Chain:
		for _, step := range t {
			proofs |= ProofsOf(step)
		}
	}
	return proofs
}

// Concat joins one or more tensors along a dimension. Its check comes with [Gather].
func Concat(dim int, parts ...*Tensor) *Tensor {
	if len(parts) == 1 {
		return parts[0]
	}
	shape := slices.Clone(parts[0].Shape())
	pieces := make([]Piece, len(parts))
	var length int64
	for i, part := range parts {
		if dim >= len(shape) || len(part.Shape()) != len(shape) {
			return misfit(part, "joined along dimension %d", dim)
		}
		pieces[i] = Piece{Offset: make([]int64, len(shape)), Tensor: part}
		pieces[i].Offset[dim] = length
		length += part.Shape()[dim]
	}
	shape[dim] = length
	return Gather(parts[0].DType(), shape, pieces)
}

// misfit returns the unreadable result of a transform that cannot take this tensor.
func misfit(t *Tensor, format string, args ...any) *Tensor {
	problem := diag.Errorf("bad-shape", "Check that this is the model you meant, and its settings.",
		"a %s tensor of shape %s cannot be %s", t.DType(), t.Shape(), fmt.Sprintf(format, args...))
	return Unreadable(t.DType(), t.Shape(), cmp.Or[error](t.Err(), problem))
}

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
	kept := (r.To - r.From) * rowSize // bytes of each group
	return newTensor(source.dtype, shape, func(s *scope) (io.Reader, error) {
		whole, size := s.replay(source), rows/group*kept
		return &blockReader{size: size, unit: 1, fill: func(dst []byte, offset int64) error {
			for len(dst) > 0 {
				n := min(int64(len(dst)), kept-offset%kept)
				if err := whole.Fill(s.ctx, dst[:n], (offset/kept*group+r.From)*rowSize+offset%kept); err != nil {
					return err
				}
				dst, offset = dst[n:], offset+n
			}
			if offset < size {
				return nil
			}
			return whole.Check(s.ctx) // Without the last bytes, a caller cannot overlook a bad checksum.
		}}, nil
	}).madeFrom(source, r.Apply)
}

// measure returns a row size of 0 for a tensor that has no rows to move.
func measure(t *Tensor) (rows, rowSize int64) {
	if t.Err() != nil || len(t.Shape()) == 0 || t.Size() == 0 || t.DType().Bits()%8 != 0 {
		return 0, 0
	}
	return t.Shape()[0], t.Size() / t.Shape()[0]
}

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
	return newTensor(source.dtype, source.shape, func(s *scope) (io.Reader, error) {
		reader, err := source.openIn(s)
		held := s.buffer(group * rowSize)
		return &blockReader{size: source.Size(), unit: rowSize, most: rowSize, fill: func(dst []byte, offset int64) (err error) {
			row := offset / rowSize % group
			if row == 0 {
				_, err = io.ReadFull(reader, held)
			}
			copy(dst, held[from(row)*rowSize:])
			return err
		}}, err
	}).madeFrom(source, func(other *Tensor) *Tensor { return reorder(other, group, from) })
}
