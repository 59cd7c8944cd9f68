package assemble

import (
	"cmp"
	"encoding/binary"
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
		e, ok := readEntry(strings.Clone(name), description, storage)
		if !ok {
			return nil, errBadMetadata
		}
		e.order, e.keys = order[name], []tree.Node{tree.Of(e.name)}
		if keys := planned.Get(name); keys.Kind() == tree.Tuple && keys.Len() > 0 && keys.Len() <= maxDimensions {
			e.keys = nil
			for _, key := range keys.Children() {
				e.keys = append(e.keys, detached(key))
			}
		}
		entries = append(entries, e)
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return cmp.Compare(a.order, b.order) })
	return entries, nil
}

// detached copies a string, which would otherwise keep the whole pickle in memory.
func detached(key tree.Node) tree.Node {
	if text, ok := shortText(key); ok && key.Kind() == tree.Text {
		return tree.Of(strings.Clone(text))
	}
	return key
}

func readStorage(n tree.Node) (map[chunkKey]stored, error) {
	if n.Kind() != tree.Dict {
		return nil, errBadMetadata
	}
	storage := make(map[chunkKey]stored, n.Len())
	for index, info := range n.Children() {
		key, isKey := payloadOf[chunkKey](index)
		s, isStored := payloadOf[stored](info)
		if !isKey || !isStored {
			return nil, errBadMetadata
		}
		storage[key] = s
	}
	return storage, nil
}

func readEntry(name string, description tree.Node, storage map[chunkKey]stored) (e entry, ok bool) {
	e = entry{name: name, isTensor: torchClass(description) != "BytesStorageMetadata"}
	if !e.isTensor {
		s, ok := storage[chunkKey{name: name}]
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
		return diag.Errorf("duplicate-name", fixDamaged, "the metadata puts two values at %s", human.Clip(keys[len(keys)-1].String(), 200))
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

// maxChunks bounds one metadata file. A tab has less memory to give than a process.
var maxChunks = func() int {
	if runtime.GOARCH == "wasm" {
		return 500_000
	}
	return 1_000_000
}()

func errTooManyChunks() error {
	if runtime.GOARCH == "wasm" {
		return diag.Errorf("past-limit", "Use depickle's command line, which opens twice as many.",
			"it lists more than %s chunks (ranks times tensors), which is more than the page can hold in memory", human.Int(maxChunks))
	}
	return diag.Errorf("past-limit", "Save the weights without the optimizer's state, or gather them in PyTorch with dcp_to_torch_save.",
		"it lists more than %s chunks (ranks times tensors), which is past depickle's limit", human.Int(maxChunks))
}

// records is the dialect of a .metadata file, which pickles three objects for every
// chunk. Each is cut down to a payload as soon as it is built.
type records struct {
	texts  map[string]string
	shapes map[string]*tensor.Shape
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

// readRecords returns the Metadata object, and the globals also beside an error.
func readRecords(file source.File) (tree.Node, []diag.Global, error) {
	var log pickle.Log
	root, _, err := pickle.Read(file, 0, &records{texts: map[string]string{}, shapes: map[string]*tensor.Shape{}}, &log)
	if errors.Is(err, pickle.ErrTooManyRecords) || errors.Is(err, pickle.ErrTooLong) {
		err = errTooManyChunks()
	}
	return root, log.Globals(), err
}

// MostRecords leaves room for the two objects that each tensor has besides.
func (*records) MostRecords() int { return 3*maxChunks + maxChunks/10 }

func (*records) Persistent(tree.Node) (tree.Node, error) { return tree.Node{}, errBadMetadata }

func (*records) Call(string, []tree.Node) tree.Node { return tree.Node{} }

func (r *records) Built(object *tree.Container) (copied int) {
	switch n := tree.Of(object); torchClass(n) {
	case "ChunkStorageMetadata":
		b := extent{r.shape(n.Get("offsets")), r.shape(n.Get("sizes"))}
		if b.offset != nil && b.size != nil {
			object.Payload, object.State = b, tree.Node{}
		}
	case "MetadataIndex":
		if name, ok := r.text(n.Get("fqn")); ok {
			object.Payload, object.State = chunkKey{name, r.shape(n.Get("offset"))}, tree.Node{}
		}
	case "_StorageInfo":
		if s, ok := r.stored(n); ok {
			object.Payload, object.State = s, tree.Node{}
		}
	}
	return 0
}

// payloadOf is false for an object that is something else, or was changed after it was built.
func payloadOf[T any](n tree.Node) (payload T, ok bool) {
	if c := tree.Unwrap(n); c != nil && !c.State.Exists() {
		payload, ok = c.Payload.(T)
	}
	return payload, ok
}

func (r *records) stored(info tree.Node) (stored, bool) {
	file, hasFile := r.text(info.Get("relative_path"))
	start, hasStart := info.Get("offset").Int()
	length, hasLength := info.Get("length").Int()
	s := stored{file: file, start: start, length: length}
	if transform := info.Get("transform_descriptors").At(0); transform.Exists() {
		s.transform = tree.Repr(transform, 60)
	}
	return s, hasFile && hasStart && hasLength
}

// text returns a copy, because the original would keep the whole pickle in memory.
func (r *records) text(n tree.Node) (string, bool) {
	text, ok := shortText(n)
	if !ok {
		return "", false
	}
	if _, known := r.texts[text]; !known {
		r.texts[text] = strings.Clone(text)
	}
	return r.texts[text], true
}

func (r *records) shape(n tree.Node) *tensor.Shape {
	numbers := ints(n, maxDimensions)
	if numbers == nil {
		return nil
	}
	key := make([]byte, 0, 32)
	for _, number := range numbers {
		key = binary.AppendVarint(key, number)
	}
	if r.shapes[string(key)] == nil {
		r.shapes[string(key)] = new(tensor.Shape(numbers))
	}
	return r.shapes[string(key)]
}
