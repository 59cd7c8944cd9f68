package tensor

import (
	"cmp"
	"context"
	"fmt"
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

// Concat joins one or more tensors along a dimension. Its check comes with [tensor.Gather].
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
