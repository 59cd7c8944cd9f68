package assemble

import (
	"fmt"
	"hash/maphash"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A local is what one rank holds of a distributed tensor.
type local struct {
	dtype  tensor.DType
	shape  tensor.Shape // of the whole
	pieces []tensor.Piece
	err    error // why the whole cannot be rebuilt
}

const (
	maxRanks    = 1 << 16
	maxWork     = 16_000_000
	unknownRank = -1
)

var (
	errUnknownForm = diag.Errorf("unsupported-shards", fixInTorch, "the record of how it is sharded is damaged, or in a form that depickle does not know")
	errTooComplex  = tree.TooLarge("gathering its shards takes more than %s steps or %d levels", human.Int(maxWork), tree.MaxDepth)
	errFlat        = diag.Errorf("flat-parameter", "Load it into the FSDP model and save a FULL_STATE_DICT or a SHARDED_STATE_DICT.",
		"it is a flat parameter of FSDP: one rank's slice of several weights, without their names and shapes")
)

// A rankFile is the file of one rank, with what its distributed tensors say about the run.
type rankFile struct {
	part      *Part
	name      string // the part's or, if each rank has a folder, its path
	rank      int64
	world     map[int64]bool
	signature uint64 // equal for files that hold the same distributed tensors
	locals    map[*tree.Container]*local
	meshes    map[*tree.Container]*mesh
	work      int // spent on lists that a hostile file could share among many tensors
}

// scanRank reads the distributed tensors of a file's tree, if it has any. It comes right after the file is
// opened and empties their objects, whose descriptions are most of what hundreds of ranks would keep in memory.
func (p *Part) scanRank() {
	r := &rankFile{
		part: p, name: p.Name, rank: unknownRank, world: map[int64]bool{},
		locals: map[*tree.Container]*local{}, meshes: map[*tree.Container]*mesh{},
	}
	if err := r.scan(p.Root, 0, 0, map[*tree.Container]bool{}); err != nil {
		p.fail(err)
		p.Root, p.Leaves = tree.Node{}, nil
	} else if r.signature != 0 {
		for object := range r.locals {
			object.Args, object.State = nil, tree.Node{}
		}
		p.rank, p.Leaves, r.meshes = r, nil, nil
	}
}

var seed = maphash.MakeSeed()

// isFlatName knows what FSDP calls its flat parameters in a LOCAL_STATE_DICT.
func isFlatName(key string) bool { return strings.HasSuffix("."+clip(key), "._flat_param") }

// clip keeps the end of a path, which is what tells it from its neighbours.
func clip(path string) string { return path[max(len(path)-400, 0):] }

// scan reads the distributed tensors below n. Place is a hash of the path to n.
func (r *rankFile) scan(n tree.Node, place uint64, depth int, seen map[*tree.Container]bool) error {
	c := tree.Unwrap(n)
	if c == nil || seen[c] {
		return nil
	}
	seen[c] = true
	if depth > tree.MaxDepth || r.work > maxWork {
		return errTooComplex
	}
	if l := r.readLocal(n); l != nil {
		r.locals[c] = l
		r.signature += maphash.String(seed, fmt.Sprint(place, l.shape)) | 1
		return nil
	}
	for key, child := range n.Children() {
		r.work++
		if child.Kind() == tree.Tensor && isFlatName(key.String()) {
			r.signature++
		}
		if tree.Unwrap(child) == nil {
			continue
		}
		if err := r.scan(child, 31*place+maphash.String(seed, clip(key.String())), depth+1, seen); err != nil {
			return err
		}
	}
	return nil
}

// torchClass returns the last part of the name of a class in torch.distributed, or else "".
func torchClass(n tree.Node) string {
	if class := n.Class(); strings.HasPrefix(class, "torch.distributed.") {
		return class[strings.LastIndexByte(class, '.')+1:]
	}
	return ""
}

// readLocal returns nil for anything but a distributed tensor.
func (r *rankFile) readLocal(n tree.Node) (l *local) {
	switch t := n.Tensor(); {
	case n.Kind() == tree.Object && torchClass(n) == "DTensor":
		args := tree.Unwrap(n).Args
		dtype, known := torch.DType(pickle.Arg(args, 1))
		l = &local{dtype: tensor.U8, shape: tree.Dims(pickle.Arg(args, 2)), err: errUnknownForm}
		m, held := r.mesh(n.Get("_spec", "mesh")), n.Get("_local_tensor").Tensor()
		if known && l.shape != nil && l.shape.Elements() >= 0 && m != nil && held != nil {
			l.dtype = dtype
			l.pieces, l.err = r.placeLocal(held, l.shape, n.Get("_spec"), m)
		}
	case t != nil && torchClass(n) == "ShardedTensor":
		l = &local{dtype: t.DType(), shape: t.Shape()}
		l.pieces, l.err = r.readShards(tree.Unwrap(n).State)
	case t != nil && tree.Unwrap(n).State.Get("_is_flat_param").IsSet():
		l = &local{dtype: t.DType(), shape: t.Shape(), err: errFlat}
	}
	return l
}

// learn notes which rank wrote the file, and which others belong to its run.
func (r *rankFile) learn(rank int64, world []int64) {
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

func (r *rankFile) mesh(n tree.Node) *mesh {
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

// placeLocal returns the local tensor of a DTensor in its place, unless the rank is not part of the mesh.
func (r *rankFile) placeLocal(held *tensor.Tensor, shape tensor.Shape, spec tree.Node, m *mesh) ([]tensor.Piece, error) {
	placements, err := readPlacements(spec, m.shape, len(shape))
	if err != nil || m.position == nil {
		return nil, err
	}
	offset, size, err := locate(shape, placements, m.shape, m.position)
	if err == nil && !slices.Equal(size, held.Shape()) && size.Elements()+held.Elements() > 0 {
		err = diag.Errorf("misplaced-shard", fixInTorch,
			"its shard in %s has the shape %s, but its placements give that rank %s", r.name, held.Shape(), size)
	}
	return []tensor.Piece{{Offset: offset, Tensor: held}}, err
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
	for i := range min(spec.Get("shard_order").Len(), tree.MaxDims) {
		entry := tree.Unwrap(spec.Get("shard_order").At(i))
		if entry != nil && !slices.IsSorted(tree.Dims(pickle.Arg(entry.Args, 1))) {
			return nil, diag.Errorf("unsupported-shards", fixInTorch, "it has a shard order of its own")
		}
	}
	return placements, nil
}

// readShards reads the state of a ShardedTensor, the forerunner of DTensor: (local shards, metadata, process group, ...).
func (r *rankFile) readShards(state tree.Node) (pieces []tensor.Piece, err error) {
	shards, group := state.At(0), state.At(2)
	rank, ok := group.Get("global_rank").Int()
	r.work += shards.Len()
	if !ok || shards.Kind() != tree.List {
		return nil, errUnknownForm
	}
	var world []int64
	if size, _ := group.Get("global_world_size").Int(); size > int64(len(r.world)) && size <= maxRanks {
		world = countTo(size)
	}
	r.learn(rank, world)
	for _, shard := range shards.Children() {
		held, offset := shard.Get("tensor").Tensor(), tree.Dims(shard.Get("metadata", "shard_offsets"))
		if held == nil || offset == nil {
			return nil, errUnknownForm
		}
		pieces = append(pieces, tensor.Piece{Offset: offset, Tensor: held})
	}
	return pieces, nil
}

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
	m.world = tree.IntsUpTo(firstSet(n, "_flatten_rank_map", "_flatten_mesh_list"), maxRanks)
	if m.world == nil {
		m.world = countTo(size)
	}
	if position := n.Get("_coordinate_on_dim"); position.IsSet() {
		m.position = tree.Dims(position)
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
		if len(shape) == tree.MaxDims {
			return nil
		}
		if axis.Kind() == tree.Object {
			axis = axis.Get("shape")
		}
		size, ok := axis.Int()
		if sizes := tree.Dims(axis); !ok && sizes != nil {
			size = sizes.Elements()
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

// firstSet returns the first of two attributes that is there and is not None, or else the second.
func firstSet(n tree.Node, name, other string) tree.Node {
	if n.Get(name).IsSet() {
		return n.Get(name)
	}
	return n.Get(other)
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
