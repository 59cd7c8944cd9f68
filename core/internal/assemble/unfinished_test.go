package assemble

import (
	"bytes"
	"testing"

	"depickle/core/internal/format/safetensors"
	"depickle/core/internal/tensor"
	"depickle/core/source"
)

// written is a tensor of which so many elements, from the start, are not zero.
type written struct {
	name     string
	shape    tensor.Shape
	elements int
}

func safetensorsOf(t *testing.T, tensors ...written) source.File {
	t.Helper()
	var file safetensors.File
	for _, w := range tensors {
		file.Tensors = append(file.Tensors, tensor.Named{Name: w.name, Tensor: tensor.Zeros(tensor.F32, w.shape)})
	}
	layout, err := file.Layout()
	if err != nil {
		t.Fatal(err)
	}
	data := make([]byte, layout.Size)
	copy(data, layout.Header)
	for _, w := range tensors {
		copy(data[layout.Offsets[w.name]:], bytes.Repeat([]byte{0, 0, 0x80, 0x3F}, w.elements))
	}
	return source.Bytes("model.safetensors", data)
}

func TestZerosAtTheEndOfAFile(t *testing.T) {
	matrix, vector := tensor.Shape{100, 64}, tensor.Shape{64}
	whole := written{"a.weight", matrix, 6400}
	for about, test := range map[string]struct {
		tensors []written
		stopped bool
	}{
		"in the last tensor":              {[]written{whole, {"b.weight", matrix, 3000}}, true},
		"in a vector":                     {[]written{{"a.weight", vector, 40}, {"b.weight", matrix, 0}}, true},
		"between two tensors":             {[]written{whole, {"b.weight", matrix, 0}, {"c.weight", matrix, 0}}, true},
		"in an adapter":                   {[]written{{"q.lora_A.weight", matrix, 1000}, {"q.lora_B.weight", matrix, 0}}, true},
		"between two rows":                {[]written{{"a.weight", matrix, 50 * 64}, {"b.weight", matrix, 0}}, true},
		"in the last norm":                {[]written{{"a.norm.weight", vector, 64}, {"b.norm.weight", vector, 8}}, true},
		"norms that start at zero":        {[]written{{"a.norm.weight", vector, 0}, whole, {"b.norm.weight", vector, 0}}, false},
		"in an adapter's last matrix":     {[]written{{"q.lora_A.weight", matrix, 6400}, {"q.lora_B.weight", matrix, 50 * 64}}, true},
		"before an adapter's last module": {[]written{whole, {"q.lora_A.weight", matrix, 0}, {"q.lora_B.weight", matrix, 0}}, true},
		"zero biases":                     {[]written{whole, {"b.bias", vector, 0}, {"c.bias", vector, 0}}, false},
		"an untrained adapter":            {[]written{whole, {"q.lora_B.weight", matrix, 0}, {"v.lora_B.weight", matrix, 0}}, false},
		"a head that starts at zero":      {[]written{whole, {"head.weight", matrix, 0}}, false},
		"a padded vocabulary":             {[]written{whole, {"wte.weight", matrix, 90 * 64}}, false},
		"a bias that is padded":           {[]written{whole, {"lm_head.bias", vector, 40}}, false},
		"a file of nothing but zeros":     {[]written{{"a.weight", matrix, 0}, {"b.weight", matrix, 0}}, false},
	} {
		p := openFile(t.Context(), safetensorsOf(t, test.tensors...))
		if p.Err != nil || len(p.Faults) > 0 != test.stopped {
			t.Errorf("%s: got %v, %v", about, p.Faults, p.Err)
		}
	}
}
