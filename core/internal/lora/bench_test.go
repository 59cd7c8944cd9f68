package lora_test

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/core/source"
	"depickle/internal/option"
)

// manyModules returns an adapter of 8,000 modules of rank 1, with the given keys in both patterns.
// Check passes only if a key matches each module, or the default rank is 1.
func manyModules(b *testing.B, defaultRank, keys int, key func(i int) string) *checkpoint.Checkpoint {
	b.Helper()
	tensors, patterns, size := object{}, object{}, 0
	for i := range 8000 {
		for _, factor := range []string{"A", "B"} {
			name := "base_model.model." + expert(i) + ".lora_" + factor + ".weight"
			tensors[name], size = object{"dtype": "F32", "shape": []int{1, 1}, "data_offsets": []int{size, size + 4}}, size+4
		}
	}
	for i := range keys {
		patterns[key(i)] = 1
	}
	text, _ := json.Marshal(tensors)
	config, _ := json.Marshal(object{"r": defaultRank, "lora_alpha": 2, "rank_pattern": patterns, "alpha_pattern": patterns})
	weights := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text, slices.Repeat([]byte{0x3F}, size))
	files := []source.File{source.Bytes("adapter_model.safetensors", weights), source.Bytes("adapter_config.json", config)}
	c, err := checkpoint.Open(b.Context(), files)
	if err != nil {
		b.Fatal(err)
	}
	return c
}

func expert(i int) string { return fmt.Sprintf("model.layers.%d.mlp.experts.%d.up_proj", i/100, i%100) }

func BenchmarkPatterns(b *testing.B) {
	for name, c := range map[string]*checkpoint.Checkpoint{
		"key per module":    manyModules(b, 2, 8000, expert),
		"costly to compile": manyModules(b, 1, 30_000, func(i int) string { return fmt.Sprint("(.?){1000}x", i) }),
		"costly to match":   manyModules(b, 1, 20, func(i int) string { return fmt.Sprint("(.?){1000}x", i, "+") }),
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				if result, err := lora.Check(b.Context(), c, nil, option.Options{}); err != nil || !result.Report.OK {
					b.Fatal(err, result.Findings)
				}
			}
		})
	}
}
