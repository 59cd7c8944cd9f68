// Package safetensors reads and lays out safetensors files without holding their data.
package safetensors

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

const (
	maxHeader   = 100_000_000
	metadataKey = "__metadata__"
)

// A File is the content of a safetensors file.
type File struct {
	Tensors  []tensor.Named // in the order of their bytes
	Metadata map[string]string
}

// An entry describes one tensor in the header. Its offsets count from the header's end.
type entry struct {
	name    string
	DType   tensor.DType `json:"dtype"`
	Shape   tensor.Shape `json:"shape"`
	Offsets []int64      `json:"data_offsets"`
}

// Read parses and validates the header. The tensors are read when they are streamed.
// Beside the error for a file that is cut short it returns the content, in which the lost tensors are unreadable.
func Read(file source.File) (*File, error) {
	header, err := readHeader(file)
	if err != nil {
		return nil, err
	}
	if err := tree.CheckJSONSize("its header", header); err != nil {
		return nil, err
	}
	entries, metadata, err := parse(header)
	if err != nil {
		return nil, damaged("its header is not the JSON that the format asks for (%s)", human.Clip(human.Printable(err.Error()), 150))
	}
	size, err := validate(entries)
	if err != nil {
		return nil, err
	}
	start := 8 + int64(len(header))
	stored := file.Size - start
	if stored > size {
		return nil, damaged("%s follow the last tensor", human.Count(stored-size, "stray byte"))
	}
	result := &File{Tensors: make([]tensor.Named, len(entries)), Metadata: metadata}
	for i, e := range entries {
		storage := tensor.FileStorage(file, start+e.Offsets[0], e.Offsets[1]-e.Offsets[0])
		result.Tensors[i] = tensor.Named{Name: e.name, Tensor: tensor.View(e.DType, e.Shape, storage, 0, nil)}
		if e.Offsets[1] > stored && e.Offsets[1] > e.Offsets[0] {
			result.Tensors[i].Tensor, err = tensor.Unreadable(e.DType, e.Shape, pickle.ErrLost), pickle.ErrTruncated
		}
	}
	return result, err
}

func readHeader(file source.File) ([]byte, error) {
	var field [8]byte
	if file.Size < int64(len(field)) {
		return nil, pickle.ErrTruncated
	}
	if err := file.Fill(field[:], 0); err != nil {
		return nil, err
	}
	switch size := binary.LittleEndian.Uint64(field[:]); {
	case size > maxHeader:
		return nil, damaged("its header is longer than the format's limit of %s bytes", human.Int(maxHeader))
	case int64(size) > file.Size-8:
		return nil, pickle.ErrTruncated
	default:
		header := make([]byte, size)
		return header, file.Fill(header, 8)
	}
}

// parse reads the header entry by entry, because a map would hide a repeated name.
func parse(header []byte) (entries []entry, metadata map[string]string, err error) {
	decoder := json.NewDecoder(bytes.NewReader(header))
	if token, err := decoder.Token(); err != nil || token != json.Delim('{') || !utf8.Valid(header) {
		return nil, nil, errors.New("it is no UTF-8 object")
	}
	for decoder.More() {
		key, err := decoder.Token()
		if err != nil {
			return nil, nil, err
		}
		name, _ := key.(string)
		if name == metadataKey && metadata == nil {
			err = decoder.Decode(&metadata)
		} else {
			entries = append(entries, entry{name: name})
			err = decoder.Decode(&entries[len(entries)-1])
		}
		if err == nil && len(entries) > 0 && entries[len(entries)-1].Shape == nil {
			err = errors.New("a tensor has no shape")
		}
		if err != nil {
			return nil, nil, err
		}
	}
	if _, err := decoder.Token(); err != nil {
		return nil, nil, err
	}
	if _, err := decoder.Token(); !errors.Is(err, io.EOF) {
		return nil, nil, errors.New("something follows the object")
	}
	return entries, metadata, nil
}

// validate holds the format's rules, for reading and writing alike. It sorts the
// entries by offset and returns the size of their data.
func validate(entries []entry) (size int64, err error) {
	names := make(map[string]bool, len(entries))
	for _, e := range entries {
		name, elements := human.Clip(e.name, 200), e.Shape.Elements()
		switch {
		case e.name == metadataKey || !utf8.ValidString(e.name):
			return 0, diag.Errorf("bad-name", "Rename it in PyTorch, or select another part of the file.", "safetensors cannot hold a tensor named %q", name)
		case len(e.Shape) > tree.MaxDims:
			return 0, tree.TooLarge("%s has more than %d dimensions", name, tree.MaxDims)
		case names[e.name]:
			return 0, diag.Errorf("duplicate-name", "Rename one of them, or select a part of the file that holds only one.", "two tensors are both named %s", name)
		case !slices.Contains(dtypeOrder, e.DType):
			return 0, diag.Errorf("unsupported-dtype", "Cast it in PyTorch and save again, or select another part of the file.",
				"%s has the dtype %s, which safetensors cannot hold", name, cmp.Or(e.DType.Torch(), human.Clip(string(e.DType), 30)))
		case len(e.Offsets) != 2 || e.Offsets[0] < 0 || e.Offsets[1] < 0 || elements < 0 || elements*e.DType.Bits()%8 != 0 ||
			e.Offsets[1]-e.Offsets[0] != e.DType.Bytes(elements):
			return 0, damaged("the offsets of %s do not fit its shape", name)
		}
		names[e.name] = true
	}
	slices.SortStableFunc(entries, func(a, b entry) int { return slices.Compare(a.Offsets, b.Offsets) })
	for _, e := range entries {
		if e.Offsets[0] != size {
			return 0, damaged("there is a hole or an overlap before %s", human.Clip(e.name, 200))
		}
		size = e.Offsets[1]
	}
	return size, nil
}

func damaged(format string, args ...any) error {
	return diag.Errorf("damaged-safetensors", "Get the file again from its source.", "this safetensors file is damaged: "+format, args...)
}

// dtypeOrder is the order of the reference writer. Wide types come first, which aligns every tensor.
var dtypeOrder = []tensor.DType{
	tensor.U64, tensor.I64, tensor.F64, tensor.C64, tensor.F32, tensor.U32, tensor.I32,
	tensor.BF16, tensor.F16, tensor.U16, tensor.I16,
	tensor.F8E5M2FNUZ, tensor.F8E4M3FNUZ, tensor.F8E8M0, tensor.F8E4M3, tensor.F8E5M2,
	tensor.I8, tensor.U8, tensor.F6E3M2, tensor.F6E2M3, tensor.F4, tensor.Bool,
}

// A Layout says where everything goes in a file, before anything is written.
type Layout struct {
	Header  []byte           // the start of the file, its length field included
	Offsets map[string]int64 // of each tensor, from the start of the file
	Size    int64
}

// Layout arranges the file byte for byte as the safetensors library's save_file does.
func (f *File) Layout() (*Layout, error) {
	tensors := slices.Clone(f.Tensors)
	slices.SortFunc(tensors, func(a, b tensor.Named) int {
		if a.DType() == b.DType() {
			return strings.Compare(a.Name, b.Name)
		}
		return cmp.Compare(slices.Index(dtypeOrder, a.DType()), slices.Index(dtypeOrder, b.DType()))
	})
	entries := make([]entry, len(tensors))
	var end int64
	for i, t := range tensors {
		entries[i] = entry{name: t.Name, DType: t.DType(), Shape: t.Shape(), Offsets: []int64{end, end + t.Size()}}
		end += t.Size()
	}
	if _, err := validate(entries); err != nil {
		return nil, err
	}
	header := encode(entries, f.Metadata)
	if len(header)-8 > maxHeader {
		return nil, diag.Errorf("past-limit", "Set a shard size, so that several files share the names.",
			"the header would be longer than safetensors' limit of %s bytes", human.Int(maxHeader))
	}
	layout := &Layout{Header: header, Offsets: make(map[string]int64, len(entries)), Size: int64(len(header)) + end}
	for _, e := range entries {
		layout.Offsets[e.name] = int64(len(header)) + e.Offsets[0]
	}
	return layout, nil
}

func encode(entries []entry, metadata map[string]string) []byte {
	const usualEntry = 100
	out := append(make([]byte, 8, 16+usualEntry*len(entries)), '{')
	key := func(name string) {
		if out[len(out)-1] != '{' {
			out = append(out, ',')
		}
		out = append(tree.AppendJSONString(out, name), ':')
	}
	if metadata != nil {
		key(metadataKey)
		out = append(out, '{')
		for _, name := range slices.Sorted(maps.Keys(metadata)) {
			key(name)
			out = tree.AppendJSONString(out, metadata[name])
		}
		out = append(out, '}')
	}
	for _, e := range entries {
		key(e.name)
		out = append(append(out, `{"dtype":"`...), e.DType...)
		out = appendList(append(out, `","shape":`...), e.Shape)
		out = append(appendList(append(out, `,"data_offsets":`...), e.Offsets), '}')
	}
	out = append(out, '}')
	for len(out)%8 != 0 {
		out = append(out, ' ')
	}
	binary.LittleEndian.PutUint64(out, uint64(len(out)-8))
	return out
}

func appendList(out []byte, numbers []int64) []byte {
	out = append(out, '[')
	for i, number := range numbers {
		if i > 0 {
			out = append(out, ',')
		}
		out = strconv.AppendInt(out, number, 10)
	}
	return append(out, ']')
}
