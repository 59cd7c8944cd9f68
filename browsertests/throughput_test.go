package browsertests

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"depickle/internal/human"
	"depickle/internal/testing/fixture"
)

// BenchmarkOpen times a drop of many tensors until their table shows.
func BenchmarkOpen(b *testing.B) {
	for _, count := range []int{10_000, 100_000} {
		b.Run(strconv.Itoa(count), func(b *testing.B) {
			p, path := openFresh(b), filepath.Join(b.TempDir(), "model.pt")
			p.must(os.WriteFile(path, fixture.ManyTensors(b, count), 0o666))
			added := browserOf(b).WatchMemory()
			for b.Loop() {
				p.give("ready", path)
				p.show("inspect")
				p.waitText(id("tensor-count"), human.Count(count, "tensor"))
			}
			b.ReportMetric(float64(added()>>20), "MiB-added")
		})
	}
}

// BenchmarkStorage measures a scan, which only reads, and a conversion on each route.
// It reports the memory that the whole browser adds, the download included.
func BenchmarkStorage(b *testing.B) {
	const tensors, size = 100, 15_000_000
	input := noisy(b, tensors, size).path
	for _, bench := range []struct {
		name, button, done string
		route              route
	}{
		{"read", "scan", "Reading every tensor", viaOPFS},
		{"copy-opfs", "convert", "Every byte was read back", viaOPFS},
		{"copy-folder", "save-folder", "Every byte was read back", viaOPFS},
		{"copy-indexeddb", "convert", "Every byte was read back", viaHTTP},
	} {
		b.Run(bench.name, func(b *testing.B) {
			p := newTab(b)
			p.Timeout *= 5
			p.visit(bench.route.url(b))
			added := browserOf(b).WatchMemory()
			b.SetBytes(tensors * size)
			for b.Loop() {
				p.must(p.reset())
				p.give("ready", input)
				switch bench.button {
				case "scan":
					p.show("inspect")
				case "save-folder":
					p.answerPicker()
				}
				p.click(id(bench.button))
				p.waitText("main", bench.done)
			}
			p.downloadOutputs()
			b.ReportMetric(float64(added()>>20), "MiB-added")
		})
	}
}
