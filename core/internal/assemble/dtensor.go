package assemble

import (
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// A local is what one rank holds of a distributed tensor.
type local struct {
	dtype  tensor.DType
	shape  tensor.Shape // of the whole
	pieces []tensor.Piece
	err    error // why the whole cannot be rebuilt
}

var (
	errUnknownForm = diag.Errorf("unsupported-shards", fixInTorch, "the record of how it is sharded is damaged, or in a form that depickle does not know")
	errFlat        = diag.Errorf("flat-parameter", "Load it into the FSDP model and save a FULL_STATE_DICT or a SHARDED_STATE_DICT.",
		"it is a flat parameter of FSDP: one rank's slice of several weights, without their names and shapes")
)

// A rankFile is a rankState in its place among the files that are gathered.
type rankFile struct {
	*rankState
	Name string
	part *Part
}

// A rankState is the file of one rank, with what its distributed tensors say about the run.
type rankState struct {
	name      string
	root      tree.Node
	err       error
	rank      int64
	world     map[int64]bool
	signature uint64 // equal for files that hold the same distributed tensors
	locals    map[*tree.Container]*local
	meshes    map[*tree.Container]*mesh
	work      int // spent on lists that a hostile file could share among many tensors
}

// torchClass returns the last part of the name of a class in torch.distributed, or else "".
func torchClass(n tree.Node) string {
	if class := n.Class(); strings.HasPrefix(class, "torch.distributed.") {
		return class[strings.LastIndexByte(class, '.')+1:]
	}
	return ""
}

// readLocal returns nil for anything but a distributed tensor.
func (r *rankState) readLocal(n tree.Node) *local {
	switch t := n.Tensor(); {
	case n.Kind() == tree.Object && torchClass(n) == "DTensor":
		return r.readDTensor(n)
	case t != nil && torchClass(n) == "ShardedTensor":
		return r.readShardedTensor(n)
	case t != nil && tree.Unwrap(n) != nil && tree.Unwrap(n).State.Get("_is_flat_param").IsSet():
		return &local{dtype: t.DType(), shape: t.Shape(), err: errFlat}
	}
	return nil
}

// learn notes which rank wrote the file, and which others belong to its run.
func (r *rankState) learn(rank int64, world []int64) {
	if r.rank == unknownRank {
		r.rank = rank
	}
	r.work += len(world)
	for _, other := range world {
		if len(r.world) < maxRanks {
			r.world[other] = true
		}
	}
}

func (r *rankState) mesh(n tree.Node) *mesh {
	m, ok := r.meshes[tree.Unwrap(n)]
	if !ok {
		if m = readMesh(n, 0); m != nil {
			r.learn(m.rank, m.world)
		} else {
			r.work += maxRanks
		}
		r.meshes[tree.Unwrap(n)] = m
	}
	return m
}

func (r *rankState) readDTensor(n tree.Node) *local {
	args, spec := tree.Unwrap(n).Args, n.Get("_spec")
	dtype, known := torch.DType(pickle.Arg(args, 1))
	l := &local{dtype: dtype, shape: ints(pickle.Arg(args, 2), maxDimensions)}
	m, held := r.mesh(spec.Get("mesh")), n.Get("_local_tensor").Tensor()
	if !known || l.shape == nil || l.shape.Elements() < 0 || m == nil || held == nil {
		return &local{dtype: tensor.U8, shape: l.shape, err: errUnknownForm}
	}
	placements, err := readPlacements(spec, m.shape, len(l.shape))
	l.err = err
	if err != nil || m.position == nil {
		return l
	}
	offset, size, err := locate(l.shape, placements, m.shape, m.position)
	l.err = err
	if err == nil && !slices.Equal(size, held.Shape()) && size.Elements()+held.Elements() > 0 {
		l.err = diag.Errorf("misplaced-shard", fixInTorch,
			"its shard in %s has the shape %s, but its placements give that rank %s", r.name, held.Shape(), size)
	}
	l.pieces = []tensor.Piece{{Offset: offset, Tensor: held}}
	return l
}

func readPlacements(spec tree.Node, meshShape tensor.Shape, dimensions int) ([]placement, error) {
	recorded := spec.Get("placements")
	if recorded.Len() != len(meshShape) {
		return nil, errUnknownForm
	}
	placements := make([]placement, len(meshShape))
	for axis := range placements {
		n, p := recorded.At(axis), placement{dim: replicated, splitFactor: 1}
		switch class := torchClass(n); {
		case class == "Shard" || class == "_StridedShard":
			dim, ok := n.Get("dim").Int()
			if class != "Shard" {
				p.splitFactor, _ = n.Get("split_factor").Int()
			}
			if !ok || dim < -int64(dimensions) || dim >= int64(dimensions) {
				return nil, errUnknownForm
			}
			p.dim = (int(dim) + dimensions) % dimensions
		case class == "Replicate":
		case strings.HasSuffix(class, "Partial"):
			return nil, diag.Errorf("partial-shards", "Call full_tensor() on it in PyTorch, which reduces it, and save that.",
				"its placement is Partial: each rank holds a term of a sum or mean that was never taken")
		default:
			return nil, diag.Errorf("unsupported-shards", fixInTorch, "its placement %s is not one that depickle can follow", tree.Repr(n, 100))
		}
		placements[axis] = p
	}
	// Versions of torch disagree on what another order means for the full tensor.
	for i := range min(spec.Get("shard_order").Len(), maxDimensions) {
		entry := tree.Unwrap(spec.Get("shard_order").At(i))
		if entry != nil && !slices.IsSorted(ints(pickle.Arg(entry.Args, 1), maxDimensions)) {
			return nil, diag.Errorf("unsupported-shards", fixInTorch, "it has a shard order of its own")
		}
	}
	return placements, nil
}

// readShardedTensor reads the forerunner of DTensor, whose state is (local shards, metadata, process group, ...).
func (r *rankState) readShardedTensor(n tree.Node) *local {
	state := tree.Unwrap(n).State
	l := &local{dtype: n.Tensor().DType(), shape: n.Tensor().Shape()}
	shards, group := state.At(0), state.At(2)
	rank, ok := group.Get("global_rank").Int()
	r.work += shards.Len()
	if !ok || shards.Kind() != tree.List {
		l.err = errUnknownForm
		return l
	}
	var world []int64
	if size, _ := group.Get("global_world_size").Int(); size > int64(len(r.world)) && size <= maxRanks {
		world = countTo(size)
	}
	r.learn(rank, world)
	for _, shard := range shards.Children() {
		held, offset := shard.Get("tensor").Tensor(), ints(shard.Get("metadata", "shard_offsets"), maxDimensions)
		if held == nil || offset == nil {
			l.err = errUnknownForm
			return l
		}
		l.pieces = append(l.pieces, tensor.Piece{Offset: offset, Tensor: held})
	}
	return l
}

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
