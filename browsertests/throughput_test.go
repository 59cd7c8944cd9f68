package browsertests

import (
	"testing"
)

// BenchmarkStorage measures reading alone, and a copy that is read back and
// compared, on each route. It reports the memory that the whole browser adds.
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
		{"copy-opfs", viaOPFS, command{"do": "discard"}},
		{"copy-folder", viaOPFS, command{"do": "discard", "toFolder": true}},
		{"copy-indexeddb", viaHTTP, command{"do": "discard"}},
	} {
		b.Run(bench.name, func(b *testing.B) {
			e := openExercise(b, bench.route.url(b, exerciseSite))
			e.Timeout *= 5
			e.give(input)
			if bench.command["toFolder"] == true {
				e.pickFolder()
			}
			browser, _ := sharedBrowser()
			added := browser.WatchMemory()
			b.SetBytes(size)
			for b.Loop() {
				e.ask(bench.command, "ok")
			}
			b.ReportMetric(float64(added()>>20), "MiB-added")
		})
	}
}
