package training

import (
	"context"
	"math"

	"depickle/core/internal/tree"
)

// Float returns a number that may be stored as a tensor of one element, or nil if
// the node is no such thing. Only a tensor that cannot be read is an error.
func Float(ctx context.Context, n tree.Node) (*float64, error) {
	if value, ok := n.Float(); ok {
		return &value, nil
	}
	t := n.Tensor()
	if t == nil || t.Elements() != 1 {
		return nil, nil
	}
	value, err := t.Item(ctx)
	if err != nil {
		return nil, err
	}
	return &value, nil
}

// largestCount keeps counts exact as floats.
const largestCount = 1 << 53

// Count is Float for a counter: it drops any fraction, and is nil for what cannot be a count.
func Count(ctx context.Context, n tree.Node) (*int64, error) {
	value, err := Float(ctx, n)
	if value == nil || !(*value >= 0 && *value <= largestCount) {
		return nil, err
	}
	return new(int64(math.Trunc(*value))), nil
}

// Positive returns a plain setting such as a batch size, or nil unless it is a whole number above 0.
func Positive(n tree.Node) *int64 {
	if value, ok := n.Float(); ok && value >= 1 && value <= largestCount && value == math.Trunc(value) {
		return new(int64(value))
	}
	return nil
}
