package assemble

import (
	"slices"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// A placement says what one dimension of a mesh does to a tensor.
type placement struct {
	dim int // the dimension of the tensor that it cuts, or replicated
	// splitFactor is the number of parts that later mesh dimensions had cut the
	// tensor into before this one did. It is 1 except in a strided shard.
	splitFactor int64
}

const replicated = -1

// locate returns the block of a tensor that belongs to one position in a mesh.
func locate(shape tensor.Shape, placements []placement, meshShape, position []int64) (offset []int64, size tensor.Shape, err error) {
	offset, size = make([]int64, len(shape)), slices.Clone(shape)
	for dim := range shape {
		order, err := cutOrder(dim, placements, meshShape)
		if err != nil {
			return nil, nil, err
		}
		for _, axis := range order {
			// As in torch.chunk, parts are as large as possible, so the last ones may be short or empty.
			part := (size[dim] + meshShape[axis] - 1) / meshShape[axis]
			start := min(part*position[axis], size[dim])
			offset[dim], size[dim] = offset[dim]+start, min(part, size[dim]-start)
		}
	}
	return offset, size, nil
}

// cutOrder returns the mesh dimensions that cut one dimension of a tensor, in the
// order they did. That is left to right, unless split factors say otherwise, as
// they do when FSDP shards what tensor parallelism has already cut.
func cutOrder(dim int, placements []placement, meshShape []int64) ([]int, error) {
	var order []int
	for axis, p := range slices.Backward(placements) {
		if p.dim != dim {
			continue
		}
		before, parts := 0, int64(1)
		for ; before < len(order) && parts < p.splitFactor; before++ {
			parts *= meshShape[order[before]]
		}
		if parts != p.splitFactor {
			return nil, diag.Errorf("unsupported-shards", fixInTorch,
				"it has a strided shard (split factor %d) that leaves each rank with interleaved slices", p.splitFactor)
		}
		order = slices.Insert(order, before, axis)
	}
	return order, nil
}
