package core_test

import (
	"strconv"
	"testing"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

// BenchmarkInspect shows that time and memory grow with the number of tensors, and no faster.
func BenchmarkInspect(b *testing.B) {
	for _, count := range []int{10_000, 100_000} {
		files := []source.File{source.Bytes("model.pt", fixture.ManyTensors(b, count))}
		b.Run(strconv.Itoa(count), func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				c, err := checkpoint.Open(b.Context(), files)
				if err != nil {
					b.Fatal(err)
				}
				if r := core.Inspect(b.Context(), c, core.InspectOptions{}); len(r.Tensors) != count {
					b.Fatal(len(r.Tensors), r.Error)
				}
			}
		})
	}
}
