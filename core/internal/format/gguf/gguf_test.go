package gguf

import (
	"bytes"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	parser "github.com/gpustack/gguf-parser-go"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
)

var quantized = slices.Sorted(maps.Keys(methods))

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func readJSON(t *testing.T, name string, into any) {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name)
	check(t, err)
	check(t, json.Unmarshal(data, into))
}

// readTensors returns the bytes of each tensor of a file that llama.cpp's tools wrote.
func readTensors(t *testing.T, name string) map[string][]byte {
	t.Helper()
	data, err := os.ReadFile("testdata/" + name + ".gguf")
	check(t, err)
	listed, err := ReadTensors(bytes.NewReader(data), int64(len(data)))
	check(t, err)
	tensors := map[string][]byte{}
	for _, info := range listed {
		tensors[info.Name] = data[info.Offset:][:info.Size()]
	}
	return tensors
}

func held(dtype tensor.DType, data []byte) *tensor.Tensor {
	return tensor.FromBytes(dtype, tensor.Shape{int64(len(data)) / dtype.Bytes(1)}, data)
}

func floats(values []float32) *tensor.Tensor {
	data := make([]byte, 4*len(values))
	kernel.Narrow(data, values, kernel.F32)
	return held(tensor.F32, data)
}

func normal(n int) []float32 {
	random, values := rand.New(rand.NewPCG(1, 2)), make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	return values
}

func TestAgainstLlamaQuantize(t *testing.T) {
	var theirErrors map[string]map[string]float64
	readJSON(t, "errors.json", &theirErrors)
	for _, kind := range quantized {
		theirBlocks := readTensors(t, kind.String())
		for name, data := range readTensors(t, "weights") {
			source, want := held(tensor.F16, data), theirErrors[kind.String()][name]
			if got := squaredError(kind, theirBlocks[name], data); !(math.Abs(got/want-1) < 1e-4) {
				t.Errorf("%s %s: we decode llama-quantize's blocks with a squared error of %g, and gguf with %g", kind, name, got, want)
			}
			loss, err := kind.Check(t.Context(), kind.Quantize(source), source)
			if ratio := math.Sqrt(loss.Error / want); err != nil || !(ratio <= 1.02) {
				t.Errorf("%s %s: %.3f times llama-quantize's error (%v)", kind, name, ratio, err)
			}
		}
	}
}

// squaredError decodes one batch. It checks nothing, since llama-quantize does not always pick the nearest level.
func squaredError(kind Type, blocks, halves []byte) (sum float64) {
	c, source := newChecker(kind), make([]float32, batch)
	kernel.Widen(source, halves, kernel.F16)
	each := c.block / c.group
	for b := range batch / c.block {
		c.unpack(blocks[b*c.bytes:], c.levels[b*each:][:each], c.encoded[b*c.block:][:c.block])
	}
	kernel.Measure(c.deviations, source, c.encoded, c.levels, c.codes)
	for _, d := range c.deviations {
		sum += float64(d.Error)
	}
	return sum
}

// No finite weights may break the bound, or a sound model would be refused.
func TestAwkwardWeightsStayWithinTheBound(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	kinds := []func() float64{
		random.NormFloat64, random.ExpFloat64,
		func() float64 { return 0 },
		func() float64 { return 1 },
		func() float64 { return float64(random.IntN(3) - 1) },
		func() float64 { return float64(random.IntN(2)*2 - 1) },
		func() float64 { return float64(random.IntN(20) / 19) },
		func() float64 { return 1 + random.NormFloat64()/1e4 },
		func() float64 { return 1 + float64(random.IntN(2))/100 },
		func() float64 { return random.NormFloat64() / random.NormFloat64() },
	}
	var values []float32
	for range 3000 {
		block := math.Pow(10, 5-random.Float64()*float64(5+40*random.IntN(2)))
		mixed, draw := random.IntN(2) == 0, kinds[random.IntN(len(kinds))]
		for range 8 {
			scale := block * float64(random.IntN(2)*2-1)
			if mixed {
				scale, draw = scale*random.Float64(), kinds[random.IntN(len(kinds))]
			}
			for range 32 {
				values = append(values, float32(min(max(draw()*scale, -largestWeight), largestWeight)))
			}
		}
	}
	for _, kind := range quantized {
		if _, err := kind.Check(t.Context(), kind.Quantize(floats(values)), floats(values)); err != nil {
			t.Errorf("%s: %v", kind, err)
		}
	}
}

func TestCheckFindsDamage(t *testing.T) {
	source := floats(normal(256))
	for _, kind := range quantized {
		stored, err := kind.Quantize(source).Head(t.Context(), 1000)
		check(t, err)
		for i := range stored {
			damaged := slices.Clone(stored)
			damaged[i] ^= 0x81
			_, err := kind.Check(t.Context(), held(tensor.U8, damaged), source)
			if _, found := errors.AsType[*BlockError](err); !found {
				t.Errorf("%s: damage to byte %d gives %v", kind, i, err)
			}
		}
		// With a step of zero every code is the nearest, so only the bound can object.
		if _, err := kind.Check(t.Context(), held(tensor.U8, make([]byte, len(stored))), source); err == nil {
			t.Errorf("%s: zeros pass", kind)
		}
	}
}

func TestWeightsThatCannotBeStored(t *testing.T) {
	for value, want := range map[float64]string{math.Inf(-1): "NaN or Inf", math.NaN(): "NaN or Inf", -7e4: "beyond"} {
		values := normal(512)
		values[300] = float32(value)
		if _, err := Q4K.Quantize(floats(values)).SHA256(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%g gives %v", value, err)
		}
	}
}

func TestTypesAreLlamaQuantizes(t *testing.T) {
	var models []struct {
		Row    int64
		Traits Traits
		Names  string
		Types  map[string]string
	}
	readJSON(t, "types.json", &models)
	for _, m := range models {
		got := map[string]string{}
		for _, mix := range Mixes[3:] {
			var types []string
			for name := range strings.FieldsSeq(m.Names) {
				types = append(types, mix.TypeOf(name+".weight", []int64{2, m.Row}, m.Traits).String())
			}
			got[mix.Name] = strings.Join(types, " ")
		}
		if diff := cmp.Diff(m.Types, got); diff != "" {
			t.Errorf("rows of %d, %+v (-llama-quantize +ours):\n%s", m.Row, m.Traits, diff)
		}
	}
}

func TestHeaderReadsBack(t *testing.T) {
	header := &Header{
		Metadata: []KeyValue{
			{"general.architecture", "llama"}, {"count", uint32(7)}, {"share", float32(0.5)}, {"yes", true},
			{"words", []string{"a", "", "東"}}, {"kinds", []int32{-1, 2}}, {"scores", []float32{}},
		},
		Tensors: []TensorInfo{{Name: "a", Shape: tensor.Shape{3}, Type: F16}, {Name: "b", Shape: tensor.Shape{2, 3, 256}, Type: Q6K}},
	}
	data, size := header.Encode()
	encoded := len(data)
	data = append(data, make([]byte, int(size)-encoded)...)
	read, err := ReadTensors(bytes.NewReader(data), size)
	if diff := cmp.Diff(header.Tensors, read); err != nil || diff != "" {
		t.Errorf("%v (-written +read):\n%s", err, diff)
	}
	for cut := range encoded - alignment {
		if _, err := ReadTensors(bytes.NewReader(data), int64(cut)); err == nil {
			t.Errorf("the first %d bytes parse", cut)
		}
	}

	path := t.TempDir() + "/model.gguf"
	check(t, os.WriteFile(path, data, 0o600))
	theirs, err := parser.ParseGGUFFile(path)
	check(t, err)
	b := theirs.TensorInfos[1]
	words, _ := theirs.Header.MetadataKV.Get("words")
	got := []any{b.Dimensions, b.Type, theirs.TensorDataStartOffset + int64(b.Offset), int64(b.Bytes()), words.ValueArray().ValuesString()}
	want := []any{[]uint64{256, 3, 2}, parser.GGMLTypeQ6_K, header.Tensors[1].Offset, header.Tensors[1].Size(), []string{"a", "", "東"}}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("(-ours +gguf-parser-go):\n%s", diff)
	}
}

func BenchmarkQuantizeAndCheck(b *testing.B) {
	source := floats(normal(1 << 20))
	for _, kind := range quantized {
		b.Run(kind.String(), func(b *testing.B) {
			for b.Loop() {
				_, err := kind.Check(b.Context(), kind.Quantize(source), source)
				check(b, err)
			}
			b.ReportMetric(float64(b.Elapsed())/float64(b.N<<20), "ns/weight")
		})
	}
}
