package assemble

import (
	"encoding/binary"
	"errors"
	"runtime"
	"strings"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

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
