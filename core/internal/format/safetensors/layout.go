package safetensors

import (
	"cmp"
	"encoding/binary"
	"maps"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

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
