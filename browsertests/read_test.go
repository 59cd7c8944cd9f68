package browsertests

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"depickle/internal/testing/fixture"
)

// sampleSum repeats the exercise page's "sample" on the disk.
func sampleSum(t *testing.T, path string, from int64) string {
	t.Helper()
	file := fixture.Files(t, path)[0]
	random, sum, offset := rand.New(rand.NewPCG(1, 2)), crc32.NewIEEE(), int64(0)
	for range 300 {
		if random.IntN(4) == 0 {
			offset = random.Int64N(file.Size - from)
		}
		p := make([]byte, random.IntN(1<<random.IntN(22)))
		n, _ := file.ReadAt(p, from+offset)
		_, _ = sum.Write(p[:n])
		offset += int64(n + random.IntN(2)*random.IntN(100_000))
	}
	return fmt.Sprint(sum.Sum32())
}

func TestReadsOfAnySizeAndOrder(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	for _, size := range []int64{1, 65537, oddSize} {
		input := noise(t, 0, size)
		e.give(input)
		e.ask(command{"do": "sample"}, sampleSum(t, input, 0))
	}
}

func TestFileChangedAfterTheDrop(t *testing.T) {
	for name, change := range map[string]func(string) error{
		"rewritten": func(path string) error { return os.Chtimes(path, time.Time{}, time.Now().Add(time.Hour)) },
		"removed":   os.Remove,
	} {
		t.Run(name, func(t *testing.T) {
			e, input := openExercise(t, exerciseSite.serve(t)), noise(t, 0, 1000)
			e.give(input)
			e.ask(command{"do": "read"}, "ok")
			e.must(change(input))
			e.ask(command{"do": "copy"}, "file-changed")
			e.waitStaged(0)
		})
	}
}

// A stream that is open notices no change, so the file gets one more look before the commit.
func TestFileChangedDuringTheJob(t *testing.T) {
	e, input := openExercise(t, exerciseSite.serve(t)), noise(t, 0, 1000)
	e.give(input)
	e.ask(command{"do": "linger"}, "lingering")
	e.must(os.Chtimes(input, time.Time{}, time.Now().Add(time.Hour)))
	e.inWorker("goOn = true")
	e.expect("Replied", "file-changed")
	e.waitStaged(0)
}

// A folder has to give the same names in the page as on the command line.
func TestFoldersAreListedAsOnDisk(t *testing.T) {
	run, single := filepath.Join(t.TempDir(), "run é"), noise(t, 0, 1)
	names := []string{".metadata", ".git/config", "a/.cache/x", "a/b/c.pt", "a.pt", "z.json"}
	for i := range 130 { // Chromium lists 100 entries at a time.
		names = append(names, fmt.Sprint("many/", i))
	}
	for _, name := range names {
		path := filepath.Join(run, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, []byte(name), 0o666)); err != nil {
			t.Fatal(err)
		}
	}
	type file struct {
		Name string
		Size int64
	}
	check := func(e *exercise, paths ...string) {
		e.t.Helper()
		var got, want struct{ Files []file }
		for _, f := range fixture.Files(t, paths...) {
			want.Files = append(want.Files, file{f.Name, f.Size})
		}
		e.must(json.Unmarshal([]byte(e.next("Dropped")), &got))
		if diff := cmp.Diff(want, got); diff != "" {
			e.t.Errorf("(-want +got):\n%s", diff)
		}
	}
	for _, r := range []route{viaOPFS, viaHTTP, viaDisk} {
		t.Run(r.name, func(t *testing.T) {
			e := openExercise(t, r.url(t, exerciseSite))
			e.drop(run, single)
			check(e, run, single)
			e.choose("#folder", run)
			check(e, run)
			for range 2 {
				e.choose("#files", single)
				check(e, single)
			}
			e.drop(t.TempDir())
			e.expect("Dropped", "no-files")
		})
	}
}
