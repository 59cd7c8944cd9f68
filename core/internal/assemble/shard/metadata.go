package shard

import (
	"cmp"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
	"depickle/internal/human"
)

const maxName = 4096

var errBadMetadata = finding.Problemf("bad-metadata", fixDamaged, "the metadata is damaged, or in a form that depickle does not know")

// An entry is one value of the flattened state dict.
type entry struct {
	name     string
	keys     []tree.Node // the way to it in the state dict as it was before flattening
	order    int
	isTensor bool
	dtype    tensor.DType
	shape    tensor.Shape
	chunks   []chunk // one, for a value that is no tensor
	fault    error   // why the tensor cannot be rebuilt
}

// A chunk is a block of a tensor and where it is stored.
type chunk struct {
	offset []int64
	size   tensor.Shape
	stored
}

type stored struct {
	file          string
	start, length int64
	transform     string
}

type chunkKey struct{ name, offset string }

func keyOf(name string, offset []int64) chunkKey {
	return chunkKey{name, tensor.Shape(offset).String()}
}

// shortText returns a string that is cheap to hash, however often a file repeats it.
func shortText(n tree.Node) (string, bool) {
	text, ok := n.Text()
	return text, ok && len(text) <= maxName
}

// readMetadata lists the entries of a Metadata object, in the order of the state dict that was saved.
func readMetadata(root tree.Node) (entries []entry, err error) {
	described, planned := root.Get("state_dict_metadata"), root.Get("planner_data")
	storage, err := readStorage(root.Get("storage_data"))
	if err != nil || described.Kind() != tree.Dict {
		return nil, errBadMetadata
	}
	order := map[string]int{}
	for key := range planned.Children() {
		if name, ok := shortText(key); ok {
			order[name] = len(order)
		}
	}
	chunksLeft := 2*len(storage) + described.Len()
	for key, description := range described.Children() {
		name, ok := shortText(key)
		chunksLeft -= description.Get("chunks").Len()
		if !ok || chunksLeft < 0 {
			return nil, errBadMetadata
		}
		e, ok := readEntry(name, description, storage)
		if !ok {
			return nil, errBadMetadata
		}
		e.order, e.keys = order[name], []tree.Node{key}
		if keys := planned.Get(name); keys.Kind() == tree.Tuple && keys.Len() > 0 && keys.Len() <= maxDimensions {
			e.keys = nil
			for _, key := range keys.Children() {
				e.keys = append(e.keys, key)
			}
		}
		entries = append(entries, e)
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(a.order, b.order) })
	return entries, nil
}

func readStorage(n tree.Node) (map[chunkKey]stored, error) {
	if n.Kind() != tree.Dict {
		return nil, errBadMetadata
	}
	storage := make(map[chunkKey]stored, n.Len())
	for index, info := range n.Children() {
		name, hasName := shortText(index.Get("fqn"))
		file, hasFile := shortText(info.Get("relative_path"))
		start, hasStart := info.Get("offset").Int()
		length, hasLength := info.Get("length").Int()
		if !hasName || !hasFile || !hasStart || !hasLength {
			return nil, errBadMetadata
		}
		s := stored{file: file, start: start, length: length}
		if transform := info.Get("transform_descriptors").At(0); transform.Exists() {
			s.transform = tree.Repr(transform, 60)
		}
		storage[keyOf(name, ints(index.Get("offset"), maxDimensions))] = s
	}
	return storage, nil
}

func readEntry(name string, description tree.Node, storage map[chunkKey]stored) (e entry, ok bool) {
	e = entry{name: name, isTensor: torchClass(description) != "BytesStorageMetadata"}
	if !e.isTensor {
		s, ok := storage[keyOf(name, nil)]
		e.chunks = []chunk{{stored: s}}
		return e, ok
	}
	properties := tree.Unwrap(description.Get("properties"))
	e.shape = ints(description.Get("size"), maxDimensions)
	if properties == nil || e.shape == nil {
		return e, false
	}
	dtype := cmp.Or(properties.State.At(0), properties.State.Get("dtype"))
	if e.dtype, ok = torch.DType(dtype); !ok || e.dtype.Bits()%8 != 0 {
		e.dtype, e.fault = tensor.U8, finding.Problemf("unknown-dtype", fixInTorch, "shards of the dtype %s cannot be gathered", tree.Repr(dtype, 60))
	}
	for _, n := range description.Get("chunks").Children() {
		c := chunk{offset: ints(n.Get("offsets"), maxDimensions), size: ints(n.Get("sizes"), maxDimensions)}
		if c.offset == nil || c.size == nil {
			return e, false
		}
		if c.size.Elements() == 0 {
			continue
		}
		if c.stored, ok = storage[keyOf(name, c.offset)]; !ok {
			e.fault = finding.Problemf("missing-shard", fixDamaged, "the metadata does not say which file holds its shard at %s", tensor.Shape(c.offset))
			continue
		}
		e.chunks = append(e.chunks, c)
	}
	if isFlatName(name) {
		e.fault = errFlat
	}
	return e, true
}

// A nest rebuilds the dicts and lists that saving flattened.
type nest struct {
	keys  []tree.Node
	below map[tree.Node]*nest
	value tree.Node
}

func newNest() *nest { return &nest{below: map[tree.Node]*nest{}} }

func (n *nest) put(keys []tree.Node, value tree.Node) error {
	for _, key := range keys {
		if _, ok := shortText(key); !ok && key.Kind() != tree.Int || n.value.Exists() {
			return errBadMetadata
		}
		if n.below[key] == nil {
			n.keys, n.below[key] = append(n.keys, key), newNest()
		}
		n = n.below[key]
	}
	if n.value.Exists() || len(n.keys) > 0 {
		return finding.Problemf("duplicate-name", fixDamaged, "the metadata puts two values at %s", human.Clip(keys[len(keys)-1].String(), 200))
	}
	n.value = value
	return nil
}

func (n *nest) node() tree.Node {
	if n.value.Exists() {
		return n.value
	}
	var elements []tree.Node
	for n.below[tree.Of(len(elements))] != nil {
		elements = append(elements, tree.Node{})
	}
	if len(elements) == len(n.keys) && len(elements) > 0 {
		for i := range elements {
			elements[i] = n.below[tree.Of(i)].node()
		}
		return tree.Sequence(tree.List, elements...)
	}
	dict := tree.NewDict()
	for _, key := range n.keys {
		dict.Put(key, n.below[key].node())
	}
	return tree.Of(dict)
}
