package assemble

import (
	"slices"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

const (
	maxRanks      = 1 << 16
	maxDimensions = 64
	unknownRank   = -1
)

// A mesh is a DeviceMesh as one rank saved it.
type mesh struct {
	shape    tensor.Shape
	position []int64 // nil when the rank is not part of the mesh
	rank     int64
	world    []int64 // the ranks of the whole run, as far as the mesh tells
}

// readMesh understands each way that torch has pickled a DeviceMesh. It returns nil for any other.
func readMesh(n tree.Node, depth int) *mesh {
	m := &mesh{shape: meshShape(n), rank: unknownRank}
	size := m.shape.Elements()
	if len(m.shape) == 0 || size < 1 || size > maxRanks {
		return nil
	}
	m.world = ints(firstSet(n, "_flatten_rank_map", "_flatten_mesh_list"), maxRanks)
	if m.world == nil {
		m.world = countTo(size)
	}
	if position := n.Get("_coordinate_on_dim"); position.IsSet() {
		m.position = ints(position, maxDimensions)
		index, ok := ravel(m.position, m.shape)
		if !ok {
			return nil
		}
		if int64(len(m.world)) == size {
			m.rank = m.world[index]
		}
	}
	// A slice of a mesh knows only its own part.
	if whole := firstSet(n, "_root_mesh", "_parent_mesh"); whole.IsSet() && depth < 4 {
		if root := readMesh(whole, depth+1); root != nil {
			m.rank, m.world = root.rank, root.world
		}
	}
	if rank, ok := n.Get("_rank").Int(); ok && rank >= 0 {
		m.rank = rank
	}
	return m
}

// meshShape reads the shape of the tensor of ranks that older versions keep, or
// else the layout, in which a flattened dimension is a tuple of sizes.
func meshShape(n tree.Node) (shape tensor.Shape) {
	if ranks := firstSet(n, "mesh", "_mesh").Tensor(); ranks != nil {
		return ranks.Shape()
	}
	axes := firstSet(n.Get("_layout"), "axes", "shape")
	if size, ok := axes.Int(); ok {
		return tensor.Shape{size}
	}
	for _, axis := range axes.Children() {
		if len(shape) == maxDimensions {
			return nil
		}
		if axis.Kind() == tree.Object {
			axis = axis.Get("shape")
		}
		size, ok := axis.Int()
		if sizes := ints(axis, maxDimensions); !ok && sizes != nil {
			size = tensor.Shape(sizes).Elements()
		}
		shape = append(shape, size)
	}
	return shape
}

// ravel returns the row-major index of a position, if it lies within the shape.
func ravel(position []int64, shape tensor.Shape) (index int64, ok bool) {
	if len(position) != len(shape) {
		return 0, false
	}
	for i, at := range position {
		if at < 0 || at >= shape[i] {
			return 0, false
		}
		index = index*shape[i] + at
	}
	return index, true
}

func countTo(n int64) []int64 {
	numbers := make([]int64, n)
	for i := range numbers {
		numbers[i] = int64(i)
	}
	return numbers
}

// firstSet returns the first of several attributes that is there and is not None.
func firstSet(n tree.Node, names ...string) tree.Node {
	if i := slices.IndexFunc(names, func(name string) bool { return n.Get(name).IsSet() }); i >= 0 {
		return n.Get(names[i])
	}
	return tree.Node{}
}

// ints returns a sequence of at most so many ints, or nil.
func ints(n tree.Node, most int) []int64 {
	if n.Kind() == tree.Object || n.Len() > most {
		return nil
	}
	values, _ := tree.Ints(n)
	return values
}
