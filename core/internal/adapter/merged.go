package adapter

import (
	"context"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// Merged is a model with its adapter's update added. Each tensor is computed when it is read.
type Merged struct {
	Tensors []tensor.Named
	Config  tree.Node // absent if the base has none
	Updates Updates
}

// Updates say what the merged tensors are made of.
type Updates map[*tensor.Tensor]Update

// An Update is the making of one merged tensor.
type Update struct {
	Before *tensor.Tensor // the base's own
	// The rest is set for a weight that is Start + Scale·B·A, with DoRA's Magnitude if that is not nil.
	Start, A, B, Magnitude *tensor.Tensor
	Scale                  float64
	Transposed             bool // the weight is stored in × out
}

type mergedKey struct{}

// WithoutOutput returns a context in which a merge plans no files, and leaves its model in merged.
// The model travels this way because a merge's result is public, and only running it needs to see inside.
func WithoutOutput(ctx context.Context) (_ context.Context, merged *Merged) {
	merged = &Merged{Updates: Updates{}}
	return context.WithValue(ctx, mergedKey{}, merged), merged
}

// Wanted returns the place for the model in a context of [WithoutOutput], and otherwise nil.
func Wanted(ctx context.Context) *Merged {
	merged, _ := ctx.Value(mergedKey{}).(*Merged)
	return merged
}
