package browsertests

import (
	"archive/zip"
	"bytes"
	"compress/flate"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

// These write models of sizes and layouts that no fixture has.

const oddSize = 19<<20 + 12344 // more than two parts of a spool, and a multiple of no buffer

// A forged model is a file, and the bytes of its tensors.
type forged struct {
	path    string
	tensors map[string][]byte
}

// isIn checks that the safetensors files of a folder hold just the model's tensors.
func (m forged) isIn(tb testing.TB, dir string) {
	tb.Helper()
	got, _ := fixture.Safetensors(tb, filepath.Join(dir, "*.safetensors"))
	if !maps.EqualFunc(got, m.tensors, func(a fixture.Stored, b []byte) bool { return bytes.Equal(a.Data, b) }) {
		tb.Errorf("the %d tensors in %s are not the %d of %s", len(got), dir, len(m.tensors), m.path)
	}
}

// noise returns random bytes that are no NaN or Inf as float32.
func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	for i := 3; i < size; i += 4 {
		data[i] &^= 0x40
	}
	return data
}

// noisy writes a safetensors file with so many tensors of random bytes.
func noisy(tb testing.TB, tensors, size int) forged {
	tb.Helper()
	m, data := forged{filepath.Join(tb.TempDir(), "noise.safetensors"), map[string][]byte{}}, noise(tensors*size)
	var entries []string
	for i := range tensors {
		name := fmt.Sprint("t", tensors-i) // The output has another order.
		entries, m.tensors[name] = append(entries, bytesEntry(name, int64(i*size), int64(size))), data[i*size:][:size]
	}
	writeHollow(tb, m.path, entries, int64(len(data)))
	writeAtEnd(tb, m.path, data)
	return m
}

func bytesEntry(name string, offset, size int64) string {
	return fmt.Sprintf(`%q:{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, name, size, offset, offset+size)
}

// writeAtEnd replaces the last bytes of a file.
func writeAtEnd(tb testing.TB, path string, data []byte) {
	tb.Helper()
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err == nil {
		defer file.Close()
		_, err = file.Seek(-int64(len(data)), io.SeekEnd)
	}
	if err == nil {
		_, err = file.Write(data)
	}
	if err != nil {
		tb.Fatal(err)
	}
}

// scattered writes a torch zip whose tensors are views of up to 1<<bits elements, all over one storage. They are read and
// written in any size and order. If the zip is deflated, going back so often has the storage copied to scratch space.
func scattered(tb testing.TB, method uint16, bits int) forged {
	tb.Helper()
	const elements = oddSize / 4
	m, storage := forged{filepath.Join(tb.TempDir(), "scattered.pt"), map[string][]byte{}}, noise(oddSize)
	random, first, opcodes := rand.New(rand.NewPCG(1, 2)), 0, ""
	for _, i := range random.Perm(150) {
		name, count := fmt.Sprint("t", i), 1+random.IntN(1<<random.IntN(bits+1))
		if random.IntN(4) == 0 || first+count > elements {
			first = random.IntN(elements - count)
		}
		opcodes, m.tensors[name] = opcodes+fixture.Text(name)+fixture.View("0", elements, first, count), storage[4*first:][:4*count]
		first += count + random.IntN(2)*random.IntN(25_000)
	}
	var file bytes.Buffer
	archive := zip.NewWriter(&file)
	archive.RegisterCompressor(zip.Deflate, func(w io.Writer) (io.WriteCloser, error) { return flate.NewWriter(w, flate.NoCompression) })
	add := func(name string, data []byte) error {
		entry, err := archive.CreateHeader(&zip.FileHeader{Name: "archive/" + name, Method: method})
		if err == nil {
			_, err = entry.Write(data)
		}
		return err
	}
	err := errors.Join(add("data.pkl", []byte("\x80\x02}("+opcodes+"u.")), add("data/0", storage), archive.Close())
	if err = errors.Join(err, os.WriteFile(m.path, file.Bytes(), 0o666)); err != nil {
		tb.Fatal(err)
	}
	return m
}

// zeros writes a safetensors file of float32 vectors, whose data is a hole on disk.
func zeros(tb testing.TB, tensors, elements int) (path string) {
	tb.Helper()
	entries := make([]string, tensors)
	for i := range entries {
		entries[i] = fmt.Sprintf(`"layers.%d.weight":{"dtype":"F32","shape":[%d],"data_offsets":[%d,%d]}`, i, elements, 4*i*elements, 4*(i+1)*elements)
	}
	path = filepath.Join(tb.TempDir(), "zeros.safetensors")
	writeHollow(tb, path, entries, int64(4*tensors*elements))
	return path
}

// writeHollow writes the entries of a safetensors header, and a hole of this size after them.
func writeHollow(tb testing.TB, path string, entries []string, size int64) {
	tb.Helper()
	header := "{" + strings.Join(entries, ",") + "}"
	err := os.WriteFile(path, append(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header...), 0o666)
	if err == nil {
		err = os.Truncate(path, int64(8+len(header))+size)
	}
	if err != nil {
		tb.Fatal(err)
	}
}
