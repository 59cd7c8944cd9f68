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
			browser, _ := sharedBrowser()
			added := browser.WatchMemory()
			for b.Loop() {
				p.give("ready", path)
				p.show("inspect")
				p.waitText(id("tensor-count"), human.Count(count, "tensor"))
			}
			b.ReportMetric(float64(added()>>20), "MiB-added")
		})
	}
}

// BenchmarkStorage measures reading alone, and a copy that is read back and
// compared, on each route. It reports the memory that the whole browser adds,
// the download included.
func BenchmarkStorage(b *testing.B) {
	const size = 1_500_000_000
	input := noise(b, 0, size)
	for _, bench := range []struct {
		name    string
		route   route
		command command
	}{
		{"read", viaOPFS, command{"do": "read"}},
		{"read-4kB-pieces", viaOPFS, command{"do": "read", "chunk": 4000}},
		{"copy-opfs", viaOPFS, command{"do": "copy"}},
		{"copy-folder", viaOPFS, command{"do": "copy", "toFolder": true}},
		{"copy-indexeddb", viaHTTP, command{"do": "copy"}},
	} {
		b.Run(bench.name, func(b *testing.B) {
			e := openExercise(b, bench.route.url(b, exerciseSite))
			e.Timeout *= 5
			e.give(input)
			browser, _ := sharedBrowser()
			added := browser.WatchMemory()
			b.SetBytes(size)
			for b.Loop() {
				e.send(command{"do": "clear"})
				if bench.command["toFolder"] == true {
					e.pickFolder()
				}
				e.ask(bench.command, "ok")
			}
			if bench.command["do"] == "copy" && bench.command["toFolder"] == nil {
				e.must(e.Download(b.TempDir(), 1, func() error { e.send(command{"do": "download"}); return nil }))
			}
			b.ReportMetric(float64(added()>>20), "MiB-added")
		})
	}
}
