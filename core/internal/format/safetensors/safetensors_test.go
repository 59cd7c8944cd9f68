package safetensors_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func encode(file *safetensors.File) ([]byte, error) {
	layout, err := file.Layout()
	if err != nil {
		return nil, err
	}
	out := make([]byte, layout.Size)
	copy(out, layout.Header)
	for _, t := range file.Tensors {
		data, err := t.Head(context.Background(), t.Size())
		if err != nil {
			return nil, err
		}
		copy(out[layout.Offsets[t.Name]:], data)
	}
	return out, nil
}

func TestLayoutMatchesTheLibraryByteForByte(t *testing.T) {
	want := fixture.Read(t, fixture.Path(t, "edges/statistics/reference.safetensors"))
	file, err := safetensors.Read(source.Bytes("reference", want))
	if err != nil {
		t.Fatal(err)
	}
	for i := range len(file.Tensors) / 2 { // The order must come from the rule, not from the input.
		file.Tensors[i], file.Tensors[2*i+1] = file.Tensors[2*i+1], file.Tensors[i]
	}
	if got, err := encode(file); err != nil || !bytes.Equal(got, want) {
		t.Errorf("%v\n got %q\nwant %q", err, got[:min(len(got), 300)], want[:300])
	}
}

func TestRoundTrip(t *testing.T) {
	dtypes := []tensor.DType{tensor.Bool, tensor.U8, tensor.F4, tensor.F6E2M3, tensor.F8E4M3, tensor.BF16, tensor.F32, tensor.I64, tensor.C64}
	contents := func(t *rapid.T, file *safetensors.File) map[string]any {
		all := map[string]any{}
		for _, named := range file.Tensors {
			data, err := named.Head(context.Background(), named.Size())
			if err != nil {
				t.Fatal(err)
			}
			all[named.Name] = []any{named.DType(), named.Shape(), data}
		}
		return all
	}
	fixture.Property(t, 200, func(t *rapid.T) {
		file := &safetensors.File{Metadata: rapid.MapOf(rapid.String(), rapid.String()).Draw(t, "metadata")}
		for _, name := range rapid.SliceOfNDistinct(rapid.String(), 0, 6, rapid.ID).Draw(t, "names") {
			dtype := rapid.SampledFrom(dtypes).Draw(t, "dtype")
			shape := tensor.Shape(rapid.SliceOfN(rapid.Int64Range(0, 3), 0, 3).Draw(t, "shape"))
			if dtype.Bits() < 8 {
				shape = append(shape, 4)
			}
			size := int(dtype.Bytes(shape.Elements()))
			data := rapid.SliceOfN(rapid.Byte(), size, size).Draw(t, "data")
			file.Tensors = append(file.Tensors, tensor.Named{Name: name, Tensor: tensor.FromBytes(dtype, shape, data)})
		}
		data, err := encode(file)
		if err != nil {
			t.Fatal(err)
		}
		again, err := safetensors.Read(source.Bytes("file", data))
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(contents(t, file), contents(t, again)) + cmp.Diff(file.Metadata, again.Metadata); diff != "" {
			t.Fatal(diff)
		}
	})
}

func withHeader(header string, dataBytes int) []byte {
	return append(append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), make([]byte, dataBytes)...)
}

func entry(name, offsets string) string {
	return `"` + name + `":{"dtype":"U8","shape":[2],"data_offsets":[` + offsets + `]}`
}

var faults = []struct {
	want string
	data []byte
}{
	{"hole", withHeader("{"+entry("a", "1,3")+"}", 3)},
	{"overlap", withHeader("{"+entry("a", "0,2")+","+entry("b", "1,3")+"}", 3)},
	{"1 stray byte", withHeader("{"+entry("a", "0,2")+"}", 3)},
	{"truncated", withHeader("{"+entry("a", "0,2")+"}", 1)},
	{"both named a", withHeader("{"+entry("a", "0,2")+","+entry("a", "2,4")+"}", 4)},
	{"do not fit", withHeader("{"+entry("a", "0,3")+"}", 3)},
	{"not the JSON", withHeader("{"+entry("__metadata__", "0,2")+"}", 2)},
	{"not the JSON", withHeader("{}{}", 0)},
	{"no shape", withHeader(`{"a":{"dtype":"U8","data_offsets":[0,1]}}`, 1)},
	{"dtype Q4", withHeader(`{"a":{"dtype":"Q4","shape":[],"data_offsets":[0,1]}}`, 1)},
	{"do not fit", withHeader(`{"a":{"dtype":"F64","shape":[4611686018427387904,4],"data_offsets":[0,0]}}`, 0)},
	{"100,000,000", binary.LittleEndian.AppendUint64(nil, 100_000_001)},
}

func TestFaults(t *testing.T) {
	for _, fault := range faults {
		if _, err := safetensors.Read(source.Bytes("file", fault.data)); err == nil || !strings.Contains(err.Error(), fault.want) {
			t.Errorf("%q gives %v, want an error with %q", fault.data, err, fault.want)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add(`{"__metadata__":{"format":"pt"},`+entry("a", "0,2")+`,"b":{"dtype":"F4","shape":[2,2],"data_offsets":[2,4]}}`, uint8(4))
	for _, fault := range faults {
		f.Add(strings.TrimRight(string(fault.data[8:]), "\x00"), uint8(3))
	}
	f.Fuzz(func(t *testing.T, header string, dataBytes uint8) {
		file, err := safetensors.Read(source.Bytes("file", withHeader(header, int(dataBytes))))
		if err != nil {
			if diag.CodeOf(err) == "" {
				t.Fatalf("unexplained error: %v", err)
			}
			return
		}
		data, err := encode(file)
		if err != nil {
			t.Fatalf("what was read cannot be written: %v", err)
		}
		if again, err := safetensors.Read(source.Bytes("file", data)); err != nil || len(again.Tensors) != len(file.Tensors) {
			t.Fatalf("what was written cannot be read: %v", err)
		}
	})
}
