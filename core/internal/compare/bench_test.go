package compare_test

import (
	"encoding/binary"
	"strconv"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/compare"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// BenchmarkManyChanged measures what a comparison costs for each tensor, whatever its size.
func BenchmarkManyChanged(b *testing.B) {
	const count = 100_000
	var sides [2]*checkpoint.Checkpoint
	for side := range sides {
		var opcodes strings.Builder
		storages := map[string][]byte{}
		for i := range count {
			key := strconv.Itoa(i)
			opcodes.WriteString(fixture.Text("layers."+strconv.Itoa(i%100)+".experts."+key) + fixture.Vector(key, 1))
			storages[key] = binary.LittleEndian.AppendUint32(nil, uint32(0x3F80_0000+i+side))
		}
		var err error
		if sides[side], err = checkpoint.Open(b.Context(), []source.File{source.Bytes("model.pt", fixture.TorchZip(b, "}("+opcodes.String()+"u", storages))}); err != nil {
			b.Fatal(err)
		}
	}
	b.ReportAllocs()
	for b.Loop() {
		r, _, err := compare.Run(b.Context(), sides[0], sides[1], option.Options{}, nil)
		if err != nil || r.Groups[0].Differ != count {
			b.Fatal(err)
		}
	}
}
