package train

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

// ReadCount is Float for a counter: it drops any fraction, and is nil for what cannot be a count.
func ReadCount(ctx context.Context, n tree.Node) (*int64, error) {
	value, err := Float(ctx, n)
	if value == nil || !(*value >= 0 && *value <= LargestCount) {
		return nil, err
	}
	return new(int64(math.Trunc(*value))), nil
}
