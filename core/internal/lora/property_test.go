package lora_test

import (
	"encoding/binary"
	"encoding/json"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"depickle/core/internal/lora"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// damaged drops, renames and reshapes a few tensors.
func damaged(r *rapid.T) edit {
	steps := []string{"lora_A", "lora_B", "lora_embedding_A", "lora_magnitude_vector", "base_layer", "modules_to_save", "lm_head", "embed_tokens", "default", "weight", "bias", ""}
	return rewrite(".safetensors", func(t *testing.T, data []byte) []byte {
		t.Helper()
		var tensors map[string]struct{ Shape []int64 }
		if err := json.Unmarshal(data[8:8+binary.LittleEndian.Uint64(data)], &tensors); err != nil {
			t.Fatal(err)
		}
		delete(tensors, "__metadata__")
		for range rapid.IntRange(0, 2).Draw(r, "changes") {
			name := rapid.SampledFrom(slices.Sorted(maps.Keys(tensors))).Draw(r, "name")
			tensor, parts := tensors[name], strings.Split(name, ".")
			delete(tensors, name)
			switch rapid.IntRange(0, 2).Draw(r, "change") {
			case 0:
				tensor.Shape = rapid.SliceOfN(rapid.SampledFrom([]int64{0, 1, 2, 8, 24, 27}), 0, 3).Draw(r, "shape")
				tensors[name] = tensor
			case 1:
				parts[len(parts)-1-rapid.IntRange(0, min(2, len(parts)-1)).Draw(r, "step")] = rapid.SampledFrom(steps).Draw(r, "new")
				tensors[strings.Join(parts, ".")] = tensor
			}
		}
		entries, size := object{}, int64(0)
		for _, name := range slices.Sorted(maps.Keys(tensors)) {
			bytes := int64(4)
			for _, n := range tensors[name].Shape {
				bytes *= n
			}
			entries[name] = object{"dtype": "F32", "shape": append([]int64{}, tensors[name].Shape...), "data_offsets": []int64{size, size + bytes}}
			size += bytes
		}
		text := editJSON(t, []byte("{}"), func(header object) { maps.Copy(header, entries) })
		return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, slices.Repeat([]byte{0x3E}, int(size)))
	})
}

func TestOddNamesAndShapesAreRefusedOrVerified(t *testing.T) {
	cases := []string{"tied-both", "grown-tied-saved", "grown-tied-head", "dora-conv1d", "dora-embedding", "lora-bias", "square-linear"}
	fixture.Property(t, 150, func(r *rapid.T) {
		name := "merges/" + rapid.SampledFrom(cases).Draw(r, "case")
		base, adapter := open(t, name+"/base", damaged(r)), open(t, name+"/adapter", damaged(r))
		judge := func(result lora.Result, err error) {
			if result.Plan != nil {
				if _, err := result.Plan.Write(t.Context(), source.Dir(filepath.Join(t.TempDir(), "out"))); err != nil {
					r.Fatalf("a plan failed: %v", err)
				}
			}
			if _, invalid := json.Marshal(result.Report); invalid != nil || err != nil && diag.CodeOf(err) == "" {
				r.Fatalf("the report is no JSON (%v), or the error has no remedy (%v)", invalid, err)
			}
		}
		judge(lora.Check(t.Context(), adapter, base, option.Options{}))
		judge(lora.Extract(t.Context(), adapter, option.Options{Names: "peft"}))
		judge(lora.Load(t.Context(), adapter, open(t, name+"/adapter"), option.Options{}))
		judge(lora.Merge(t.Context(), base, adapter, option.Options{}))
	})
}
