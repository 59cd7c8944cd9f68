// Package transform rearranges tensors. A derived tensor cannot vouch for itself,
// so each transform comes with a check that shares no code with it.
package transform

import (
	"context"

	"depickle/core/tensor"
)

// A Transform moves a tensor's elements and changes none of them.
type Transform interface {
	// Apply returns the rearranged tensor. It reads nothing.
	Apply(source *tensor.Tensor) *tensor.Tensor
	// Check reports whether result is, bit for bit, what Apply should make of source.
	Check(ctx context.Context, result, source *tensor.Tensor) (bool, error)
}

// Transpose swaps the rows and columns of a matrix.
type Transpose struct{}

// Apply implements [Transform].
func (Transpose) Apply(source *tensor.Tensor) *tensor.Tensor { return source.Transposed() }

// Check implements [Transform].
func (Transpose) Check(ctx context.Context, result, source *tensor.Tensor) (bool, error) {
	return result.IsTransposed(ctx, source)
}
