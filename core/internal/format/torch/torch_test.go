package torch_test

import (
	"archive/zip"
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"

	"depickle/core/internal/format/torch"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func read(ctx context.Context, file source.File, head []byte) ([]tree.Leaf, error) {
	var content torch.File
	var err error
	if torch.IsZip(head) {
		content, err = torch.ReadZip(ctx, file)
	} else {
		content, err = torch.ReadLegacy(file)
	}
	if err != nil {
		return nil, err
	}
	return tree.Leaves(content.Root)
}

// hashAll reads every small tensor, and returns the first error.
func hashAll(ctx context.Context, data []byte) error {
	leaves, err := read(ctx, source.Bytes("model.pt", data), data)
	for _, leaf := range leaves[:min(len(leaves), 100)] {
		if leaf.Size() < 1<<20 && err == nil {
			_, err = leaf.SHA256(ctx)
		}
	}
	return err
}

func TestEveryCutIsCalledTruncated(t *testing.T) {
	for _, name := range []string{"formats/views/model.pt", "formats/views-legacy/model.pt"} {
		data := fixture.Read(t, fixture.Path(t, name))
		for size := 4; size < len(data); size += 7 {
			if err := hashAll(t.Context(), data[:size]); diag.CodeOf(err) != "truncated" {
				t.Fatalf("%s cut to %d bytes: %v", name, size, err)
			}
		}
	}
}

func TestDamageOutsideAViewIsSeen(t *testing.T) {
	storage := []byte("usedunusedbytes!")
	data := fixture.TorchZip(t, fixture.Vector("0", 1), map[string][]byte{"0": storage})
	data[bytes.Index(data, storage)+10] ^= 1
	if err := hashAll(t.Context(), data); diag.CodeOf(err) != "bad-checksum" {
		t.Errorf("got %v", err)
	}
}

// sharedModules gives a thousand modules the same ten thousand parameters.
func sharedModules() string {
	var parameters strings.Builder
	for i := range 10_000 {
		parameters.WriteString(fixture.Text(strconv.Itoa(i)) + "N")
	}
	return "}q\x00(" + fixture.Text("_modules") + "}" + fixture.Text("_parameters") + "}(" + parameters.String() + "uu" +
		strings.Repeat("cm\nM\n)Rh\x00b", 1000)
}

// overlapping returns an archive whose directory gives three entries the size of the whole file.
func overlapping(t *testing.T) []byte {
	t.Helper()
	const sizeField = 20
	data := fixture.TorchZip(t, "N", map[string][]byte{"0": nil, "1": nil})
	for _, record := range bytes.SplitAfter(data, []byte("PK\x01\x02"))[1:] {
		binary.LittleEndian.PutUint32(record[sizeField-4:], uint32(len(data)))
	}
	return data
}

func TestABadChecksumHidesNoCall(t *testing.T) {
	data := fixture.TorchZip(t, "cos\nsystem\n"+fixture.Text("before")+"\x85R", nil)
	read, err := torch.ReadZip(t.Context(), source.Bytes("model.pt", bytes.Replace(data, []byte("before"), []byte("after!"), 1)))
	if diag.CodeOf(err) != "bad-checksum" || len(read.Globals) != 1 || read.Globals[0].Uses[0].Args != "'after!'" {
		t.Errorf("got %+v, %v", read.Globals, err)
	}
}

func TestAnEndlessDirectoryIsNotReadToItsEnd(t *testing.T) {
	// One record with the longest name, repeated, spares the archive any entries.
	archive := fixture.Zip(t, map[string][]byte{strings.Repeat("x", 1<<16-1): nil})
	start, end := bytes.LastIndex(archive, []byte("PK\x01\x02")), bytes.LastIndex(archive, []byte("PK\x05\x06"))
	const records = 1100
	directory, last := bytes.Repeat(archive[start:end], records), archive[end:]
	binary.LittleEndian.PutUint16(last[8:], records)
	binary.LittleEndian.PutUint16(last[10:], records)
	binary.LittleEndian.PutUint32(last[12:], uint32(len(directory)))
	err := hashAll(t.Context(), slices.Concat(archive[:start], directory, last))
	if diag.CodeOf(err) != "past-limit" || !strings.Contains(err.Error(), "directory") {
		t.Errorf("got %v", err)
	}
}

func TestAHugeNumPyScalarKeepsEveryBit(t *testing.T) {
	const seed = "cnumpy.core.multiarray\nscalar\ncnumpy\ndtype\nU\x02u8\x85RC\x08\xfe\xff\xff\xff\xff\xff\xff\xff\x86R"
	content, err := torch.ReadZip(t.Context(), source.Bytes("rng.pt", fixture.TorchZip(t, seed, nil)))
	if got := content.Root.String(); got != "18446744073709551614" || err != nil {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestRefusals(t *testing.T) {
	vector, storages := fixture.Vector("0", 1), map[string][]byte{"0": make([]byte, 4)}
	for want, data := range map[string][]byte{
		"data/0 is missing":                       fixture.TorchZip(t, vector, nil),
		"changes a tensor":                        fixture.TorchZip(t, vector+"K\x00K\x05s", storages),
		"twice":                                   fixture.Zip(t, map[string][]byte{"a/data.pkl": []byte("N."), "a/DATA.pkl": []byte("N.")}),
		"several checkpoints":                     fixture.Zip(t, map[string][]byte{"a/b/data.pkl": []byte("N."), "a/DATA.PKL": []byte("N.")}),
		"copies the same objects":                 fixture.TorchZip(t, sharedModules(), nil),
		"made from its storage by vendor.rebuild": fixture.TorchZip(t, strings.Replace(vector, "torch._utils\n_rebuild_tensor_v2", "vendor\nrebuild", 1), storages),
		"overlap":                                 overlapping(t),
		"Keras":                                   fixture.Zip(t, map[string][]byte{"config.json": nil, "model.weights.h5": nil}),
		"unpack":                                  fixture.Zip(t, map[string][]byte{"model.pt": nil}),
	} {
		if err := hashAll(t.Context(), data); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

type countingFile struct {
	io.ReaderAt
	bytes atomic.Int64
}

func (f *countingFile) ReadAt(p []byte, offset int64) (int, error) {
	f.bytes.Add(int64(len(p)))
	return f.ReaderAt.ReadAt(p, offset)
}

func TestReadsStayLinear(t *testing.T) {
	for _, name := range []string{"edges/deflated-views", "formats/views"} {
		c := fixture.Load(t, name)
		data := fixture.Read(t, c.Paths()[0])
		counter := &countingFile{ReaderAt: bytes.NewReader(data)}
		leaves, err := read(t.Context(), source.File{Size: int64(len(data)), ReaderAt: counter}, data)
		if err != nil || len(leaves) != len(c.Tensors) {
			t.Fatalf("%s: %d tensors, %v", name, len(leaves), err)
		}
		for _, leaf := range leaves {
			if hash, err := leaf.SHA256(t.Context()); hash != c.Tensors[leaf.Name].SHA256 {
				t.Errorf("%s: %s has the wrong bytes (%v)", name, leaf.Name, err)
			}
		}
		if passes := counter.bytes.Load() / int64(len(data)); passes > 8 {
			t.Errorf("%s was read %d times over", name, passes)
		}
	}
}

func TestOpeningReadsNoTensorData(t *testing.T) {
	data := fixture.TorchZip(t, fixture.Vector("0", 1), map[string][]byte{"0": make([]byte, 8<<20)})
	counter := &countingFile{ReaderAt: bytes.NewReader(data)}
	if _, err := torch.ReadZip(t.Context(), source.File{Size: int64(len(data)), ReaderAt: counter}); err != nil || counter.bytes.Load() > 16<<10 {
		t.Errorf("read %d bytes: %v", counter.bytes.Load(), err)
	}
}

// seeds returns small files of both containers.
func seeds(f *testing.F) (files [][]byte) {
	f.Helper()
	for _, pattern := range []string{"formats/*", "edges/*", "refuse/*", "trainers/*"} {
		paths, _ := filepath.Glob(fixture.Path(f, pattern+"/*.pt"))
		for _, path := range paths {
			if data := fixture.Read(f, path); len(data) < 6<<10 {
				files = append(files, data)
			}
		}
	}
	return files
}

func requireExplained(t *testing.T, err error) {
	t.Helper()
	if err != nil && (diag.CodeOf(err) == "" || strings.Contains(err.Error(), "runtime error")) {
		t.Fatalf("unexplained error: %v", err)
	}
}

func FuzzContainer(f *testing.F) {
	for _, data := range seeds(f) {
		f.Add(data)
		f.Add(data[:len(data)*2/3])
	}
	f.Add(fixture.Read(f, fixture.Path(f, "salvage/exported/model.pt2")))
	f.Fuzz(func(t *testing.T, data []byte) { requireExplained(t, hashAll(t.Context(), data)) })
}

// FuzzTensors changes the pickle inside a sound zip, where the checksum would stop FuzzContainer.
func FuzzTensors(f *testing.F) {
	for _, data := range seeds(f) {
		archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
		if err != nil {
			continue
		}
		if entry, err := archive.Open("model/data.pkl"); err == nil {
			opcodes, _ := io.ReadAll(entry)
			f.Add(string(opcodes))
		}
	}
	storages := map[string][]byte{"0": make([]byte, 256), "1": make([]byte, 160), "2": make([]byte, 7)}
	f.Fuzz(func(t *testing.T, opcodes string) {
		requireExplained(t, hashAll(t.Context(), fixture.TorchZip(t, opcodes, storages)))
	})
}
