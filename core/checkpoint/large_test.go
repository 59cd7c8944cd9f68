package checkpoint_test

import (
	"bytes"
	"runtime"
	"runtime/debug"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func expectEveryRanksRows(tb testing.TB, files []source.File, ranks, tensors int) {
	tb.Helper()
	c, err := checkpoint.Open(tb.Context(), files)
	if err != nil || c.Err() != nil || len(c.Tensors()) != tensors {
		tb.Fatal(err, c.Err(), len(c.Tensors()))
	}
	var want []byte
	for rank := range ranks {
		want = append(want, fixture.RowsOf(rank)...)
	}
	last := c.Tensors()[tensors-1]
	if got, err := last.Head(tb.Context(), last.Size()); err != nil || !bytes.Equal(got, want) {
		tb.Errorf("%s is not the ranks' rows in order: %v", last.Name, err)
	}
}

// That many chunks are more objects than any other pickle may hold.
func TestMetadataOfALargeRun(t *testing.T) {
	expectEveryRanksRows(t, fixture.Distributed(t, 256, 500), 256, 500)
}

func TestMoreRanksThanFilesStayOpen(t *testing.T) {
	expectEveryRanksRows(t, fixture.Files(t, fixture.Save(t, fixture.Ranks(t, 100, 3)...)), 100, 3)
}

func TestTooManyChunksAreNamed(t *testing.T) {
	metadata := "\x80\x02ctorch.distributed.checkpoint.metadata\nMetadata\n)\x81" + strings.Repeat("Nb", 3_200_000) + "."
	_, err := weightsOf(t, text("run/.metadata", metadata))
	requireError(t, err, "more than 1,000,000 chunks")
}

// repeated returns a file that lists one value 5.9 million times, by way of the memo or of the stack.
func repeated(tb testing.TB, value, again string) []source.File {
	tb.Helper()
	opcodes := "](" + value + "q\x00" + strings.Repeat(again, 5_900_000) + "e"
	return []source.File{source.Bytes("model.pt", fixture.TorchZip(tb, opcodes, map[string][]byte{"0": make([]byte, 4)}))}
}

func expectPastLimit(tb testing.TB, files []source.File) {
	tb.Helper()
	if c, err := checkpoint.Open(tb.Context(), files); err != nil || diag.CodeOf(c.Err()) != "past-limit" {
		tb.Fatal(err, c.Err())
	}
}

func TestATensorThatIsListedMillionsOfTimesIsRefusedEarly(t *testing.T) {
	one := fixture.Vector("0", 1)
	for _, value := range []string{one, one + "\x85", "]" + one + "a"} {
		files := repeated(t, value, "h\x00")
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		expectPastLimit(t, files)
		runtime.ReadMemStats(&after)
		if allocated := after.TotalAlloc - before.TotalAlloc; allocated > 64<<20 {
			t.Errorf("refusing it allocated %d MiB", allocated>>20)
		}
	}
}

// BenchmarkLarge also reports the heap's size at its largest, so run one at a time.
func BenchmarkLarge(b *testing.B) {
	defer debug.SetGCPercent(debug.SetGCPercent(50)) // as the command line has it
	for _, run := range []struct {
		name           string
		write          func(testing.TB, int, int) []source.File
		ranks, tensors int
	}{{"distributed", fixture.Distributed, 256, 873}, {"million", fixture.Distributed, 1000, 1000}, {"ranks", fixture.Ranks, 256, 290}} {
		b.Run(run.name, func(b *testing.B) {
			measure(b, run.write(b, run.ranks, run.tensors), func(files []source.File) { expectEveryRanksRows(b, files, run.ranks, run.tensors) })
		})
	}
	for name, again := range map[string]string{"repeated": "h\x00", "duplicated": "2"} {
		b.Run(name, func(b *testing.B) {
			measure(b, repeated(b, fixture.Vector("0", 1), again), func(files []source.File) { expectPastLimit(b, files) })
		})
	}
}

// measure opens the inputs from disk.
func measure(b *testing.B, inputs []source.File, open func([]source.File)) {
	b.Helper()
	files := fixture.Files(b, fixture.Save(b, inputs...))
	for b.Loop() {
		open(files)
	}
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	b.ReportMetric(float64(memory.HeapSys>>20), "peak-MiB")
}
