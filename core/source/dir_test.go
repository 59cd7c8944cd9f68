package source

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"depickle/internal/diag"
	"depickle/internal/lists"
)

func write(t *testing.T, sink Sink, names ...string) {
	t.Helper()
	for _, name := range names {
		output, err := sink.Create(name, 1)
		if err == nil {
			_, err = output.WriteAt([]byte("x"), 0)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
}

func namesIn(dir string) (names []string) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names
}

func TestOneFolderNeverGetsTwoModels(t *testing.T) {
	const single, index = "model.safetensors", "model.safetensors.index.json"
	for _, order := range [][2]string{{single, index}, {index, single}} {
		dir := t.TempDir()
		first, racing := Dir(dir), Dir(dir)
		write(t, first, order[0])
		write(t, racing, "notes.txt", order[1])
		if err := first.Commit(); err != nil {
			t.Fatal(err)
		}
		_, late := Dir(dir).Create(order[1], 1)
		for _, err := range []error{late, errors.Join(racing.Commit(), racing.Discard())} {
			if diag.CodeOf(err) != "output-exists" || !slices.Equal(namesIn(dir), order[:1]) {
				t.Errorf("%s after %s gives %v and leaves %q", order[1], order[0], err, namesIn(dir))
			}
		}
	}
}

func TestARerunRemovesWhatAKilledRunLeft(t *testing.T) {
	dir := t.TempDir()
	killed, running, rerun := &dirSink{path: dir}, &dirSink{path: dir}, Dir(dir)
	write(t, killed, "a")
	write(t, running, "b")
	mine := filepath.Join(dir, stagingPrefix+"notes")
	err := errors.Join(killed.lock.Close(), killed.outputs[0].close(), os.CopyFS(mine, fstest.MapFS{"todo.txt": {}}))
	if err != nil {
		t.Fatal(err)
	}
	write(t, rerun, "a")
	err = errors.Join(rerun.Commit(), running.Commit())
	if want := []string{filepath.Base(mine), "a", "b"}; err != nil || !slices.Equal(namesIn(dir), want) {
		t.Errorf("got %q, %v; want %q", namesIn(dir), err, want)
	}
}

func TestAFolderThatIsDeletedMeanwhile(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "out")
	sink := Dir(dir)
	write(t, sink, "a")
	if err := os.RemoveAll(dir); err != nil {
		t.Fatal(err)
	}
	_, created := sink.Create("b", 1)
	for _, err := range []error{created, sink.Commit()} {
		if diag.CodeOf(err) != "folder-gone" {
			t.Errorf("got %v", err)
		}
	}
}

func TestEachFailureOfADiskHasItsRemedy(t *testing.T) {
	for cause, want := range map[error]string{
		syscall.EFBIG: "--max-shard-size", syscall.EMFILE: "ulimit -n", syscall.ENOSPC: "Free some space", syscall.EROFS: "can write to",
	} {
		err := (&dirSink{path: "out"}).explain(&fs.PathError{Op: "write", Path: "out/a", Err: cause})
		if !strings.Contains(err.Error(), want) {
			t.Errorf("%v gives %v", cause, err)
		}
	}
}

func TestManyFilesNeedFewDescriptors(t *testing.T) {
	dir := t.TempDir()
	sink := &dirSink{path: dir}
	var handles []*handle
	expectFewOpen := func() {
		t.Helper()
		if open := len(lists.Where(handles, func(h *handle) bool { return h.file != nil })); open == 0 || open > maxIdle {
			t.Errorf("%d of %d files are open", open, len(handles))
		}
	}
	for i := range 3 * maxIdle {
		write(t, sink, strconv.Itoa(i))
		handles = append(handles, &sink.outputs[i].handle)
	}
	expectFewOpen()
	if err := sink.Commit(); err != nil {
		t.Fatal(err)
	}
	files, closer, err := Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer closer.Close()
	for _, file := range slices.Repeat(files, 6) {
		data := make([]byte, 1)
		if err := file.Fill(data, 0); err != nil || string(data) != "x" {
			t.Fatalf("%s holds %q, %v", file.Name, data, err)
		}
	}
	for _, file := range files {
		handles = append(handles, &file.ReaderAt.(*diskFile).handle)
	}
	expectFewOpen()
}
