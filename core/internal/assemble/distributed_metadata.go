package assemble

import (
	"cmp"
	"errors"
	"runtime"
	"slices"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/format/torch"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

const maxName = 4096

var errBadMetadata = diag.Errorf("bad-metadata", fixDamaged, "the metadata is damaged, or in a form that depickle does not know")

// An entry is one value of the flattened state dict.
type entry struct {
	name     string
	keys     []tree.Node // the way to it in the state dict as it was before flattening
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

// chunkLimit bounds one metadata file. A tab has less memory to give than a process.
func chunkLimit() (most int, beyond, fix string) {
	if runtime.GOARCH == "wasm" {
		return 500_000, "more than the page can hold in memory", "Use depickle's command line, which opens twice as many."
	}
	return 1_000_000, "past depickle's limit", "Save the weights without the optimizer's state, or gather them in PyTorch with dcp_to_torch_save."
}

// readMetadata lists the entries of a pickled Metadata object, in the order of the state dict that was saved.
func readMetadata(file source.File, log *pickle.Log) (entries []entry, err error) {
	r := &records{texts: map[string]string{}, shapes: map[string]*tensor.Shape{}, keysLeft: 2 * file.Size}
	root, _, err := pickle.Read(file, 0, r, log)
	described, planned, places := root.Get("state_dict_metadata"), root.Get("planner_data"), root.Get("storage_data")
	switch most, beyond, fix := chunkLimit(); {
	case errors.Is(err, pickle.ErrTooManyRecords), errors.Is(err, pickle.ErrTooLong):
		return nil, diag.Errorf("past-limit", fix, "it lists more than %s chunks (ranks times tensors), which is %s", human.Int(most), beyond)
	case err != nil, described.Kind() != tree.Dict, places.Kind() != tree.Dict:
		return nil, cmp.Or(err, errBadMetadata)
	}
	storage := make(map[chunkKey]stored, places.Len())
	for index, info := range places.Children() {
		key, isKey := payloadOf[chunkKey](index)
		s, isStored := payloadOf[stored](info)
		if !isKey || !isStored {
			return nil, errBadMetadata
		}
		storage[key] = s
	}
	chunksLeft := 2*len(storage) + described.Len()
	for key, description := range described.Children() {
		name, ok := r.text(key)
		if chunksLeft -= description.Get("chunks").Len(); !ok || chunksLeft < 0 {
			return nil, errBadMetadata
		}
		e, ok := readEntry(name, description, storage)
		if e.keys = r.keys(name, planned.Get(name)); !ok || e.keys == nil {
			return nil, errBadMetadata
		}
		entries = append(entries, e)
	}
	order := map[string]int{}
	for key := range planned.Children() {
		if name, ok := r.text(key); ok {
			order[name] = len(order)
		}
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(order[a.name], order[b.name]) })
	return entries, nil
}

// keys returns the way to an entry, as the planner has it or else by its name. Unless all are texts and ints, it returns nil.
func (r *records) keys(name string, planned tree.Node) (keys []tree.Node) {
	if planned.Kind() != tree.Tuple || planned.Len() == 0 || planned.Len() > tree.MaxDims {
		return []tree.Node{tree.Of(name)}
	}
	for _, key := range planned.Children() {
		text, isShort := r.text(key)
		if r.keysLeft -= int64(len(text)) + 1; r.keysLeft < 0 || !isShort && key.Kind() != tree.Int {
			return nil
		}
		if key.Kind() == tree.Text {
			key = tree.Of(text)
		}
		keys = append(keys, key)
	}
	return keys
}

func readEntry(name string, description tree.Node, storage map[chunkKey]stored) (e entry, ok bool) {
	e = entry{name: name, isTensor: torchClass(description) != "BytesStorageMetadata"}
	if !e.isTensor {
		s, ok := storage[chunkKey{name: name}]
		e.chunks = []chunk{{stored: s}}
		return e, ok
	}
	properties := tree.Unwrap(description.Get("properties"))
	e.shape = tree.Dims(description.Get("size"))
	if properties == nil || e.shape == nil {
		return e, false
	}
	dtype := cmp.Or(properties.State.At(0), properties.State.Get("dtype"))
	if e.dtype, ok = torch.DType(dtype); !ok || e.dtype.Bits()%8 != 0 {
		e.dtype, e.fault = tensor.U8, diag.Errorf("unknown-dtype", fixInTorch, "shards of the dtype %s cannot be gathered", tree.Repr(dtype, 60))
	}
	e.chunks = make([]chunk, 0, description.Get("chunks").Len())
	for _, n := range description.Get("chunks").Children() {
		b, isExtent := payloadOf[extent](n)
		if !isExtent {
			return e, false
		}
		c := chunk{offset: *b.offset, size: *b.size}
		if c.size.Elements() == 0 {
			continue
		}
		if c.stored, ok = storage[chunkKey{name, b.offset}]; !ok {
			e.fault = diag.Errorf("missing-shard", fixDamaged, "the metadata does not say which file holds its shard at %s", tensor.Shape(c.offset))
			continue
		}
		e.chunks = append(e.chunks, c)
	}
	if isFlatName(name) {
		e.fault = errFlat
	}
	return e, true
}

// records is the dialect of a .metadata file, which pickles three objects for every
// chunk. Each is cut down to a payload as soon as it is built.
type records struct {
	texts  map[string]string
	shapes map[string]*tensor.Shape
	// keysLeft bounds the bytes of all entries' keys. Each entry's name spells its keys, but a hostile file could share a long list.
	keysLeft int64
}

// The payloads. Equal shapes are one pointer.
type (
	extent   struct{ offset, size *tensor.Shape }
	chunkKey struct {
		name   string
		offset *tensor.Shape // nil for a value that is no tensor
	}
	stored struct {
		file          string
		start, length int64
		transform     string
	}
)

// MostRecords leaves room for the two objects that each tensor has besides.
func (*records) MostRecords() int {
	chunks, _, _ := chunkLimit()
	return 3*chunks + chunks/10
}

func (*records) Persistent(tree.Node) (tree.Node, error) { return tree.Node{}, errBadMetadata }

func (*records) Call(string, []tree.Node) tree.Node { return tree.Node{} }

func (r *records) Built(object *tree.Container) (copied int) {
	if payload, ok := r.payload(tree.Of(object)); ok {
		object.Payload, object.State = payload, tree.Node{}
	}
	return 0
}

func (r *records) payload(n tree.Node) (any, bool) {
	switch torchClass(n) {
	case "ChunkStorageMetadata":
		e := extent{r.shape(n.Get("offsets")), r.shape(n.Get("sizes"))}
		return e, e.offset != nil && e.size != nil
	case "MetadataIndex":
		name, ok := r.text(n.Get("fqn"))
		return chunkKey{name, r.shape(n.Get("offset"))}, ok
	case "_StorageInfo":
		file, hasFile := r.text(n.Get("relative_path"))
		start, hasStart := n.Get("offset").Int()
		length, hasLength := n.Get("length").Int()
		transform := tree.Repr(n.Get("transform_descriptors").At(0), 60)
		return stored{file, start, length, transform}, hasFile && hasStart && hasLength
	}
	return nil, false
}

// payloadOf is false for an object that is something else, or was changed after it was built.
func payloadOf[T any](n tree.Node) (payload T, ok bool) {
	if c := tree.Unwrap(n); c != nil && !c.State.Exists() {
		payload, ok = c.Payload.(T)
	}
	return payload, ok
}

// text returns a string that is cheap to hash, however often a file repeats it.
// It is a copy, because the original would keep the whole pickle in memory.
func (r *records) text(n tree.Node) (string, bool) {
	text, ok := n.Text()
	if !ok || len(text) > maxName {
		return "", false
	}
	if _, known := r.texts[text]; !known {
		r.texts[text] = strings.Clone(text)
	}
	return r.texts[text], true
}

func (r *records) shape(n tree.Node) *tensor.Shape {
	shape := tree.Dims(n)
	if shape == nil {
		return nil
	}
	key := appendKey(make([]byte, 0, 32), shape)
	if r.shapes[string(key)] == nil {
		r.shapes[string(key)] = new(shape)
	}
	return r.shapes[string(key)]
}
