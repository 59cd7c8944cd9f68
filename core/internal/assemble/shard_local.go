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
	Name  string
	index int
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
