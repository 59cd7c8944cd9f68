package browser

import (
	"io"
	"slices"
	"sync"
	"syscall/js"

	"depickle/core/source"
	"depickle/internal/diag"
)

// Any read from a Blob takes a millisecond, so small ones go through a cache.
const (
	blockSize = 64 << 10
	maxBlocks = 128
)

// A blobReader reads a browser's File or Blob.
type blobReader struct {
	blob    js.Value
	size    int64
	input   bool // whether the user gave it
	explain func(error) error
}

func (b *blobReader) file(name string) source.File {
	return source.File{Name: name, Size: b.size, ReaderAt: b}
}

func readInput(blob js.Value) *blobReader {
	return &blobReader{blob: blob, size: sizeOf(blob), input: true, explain: explainRead}
}

func readStored(blob js.Value, explain func(error) error) *blobReader {
	return &blobReader{blob: blob, size: sizeOf(blob), explain: explain}
}

func explainRead(err error) error {
	// A stream says only "network error", or that it was aborted.
	if threw(err, "NotReadableError", "NotFoundError", "TypeError", "AbortError") {
		return source.ErrChanged
	}
	return diag.Errorf("unreadable", "Check that the file is still there, then open it again.", "the browser could not read the file: %v", err)
}

func (b *blobReader) ReadAt(p []byte, offset int64) (int, error) {
	if offset < 0 {
		return 0, io.ErrUnexpectedEOF
	}
	n := int(max(0, min(int64(len(p)), b.size-offset)))
	for rest := p[:n]; len(rest) > 0; {
		data, err := blocks.from(b, offset, len(rest) < blockSize && !streams.reaches(b, offset, offset+int64(len(rest))))
		if data == nil && err == nil {
			err, data = streams.read(b, rest, offset), rest
		} else {
			data = data[:copy(rest, data)]
		}
		if err != nil {
			return 0, b.explain(err)
		}
		rest, offset = rest[len(data):], offset+int64(len(data))
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// probe reads a byte, which fails if the file behind the blob has changed or gone.
func probe(blob js.Value) error {
	_, err := call(host, "readBlob", blob.Call("slice", 0, 1))
	return err
}

// blocks serves all files, so that memory does not grow with their number.
var blocks blockCache

type blockCache struct {
	mu     sync.Mutex
	recent []*block // the latest first
}

type block struct {
	of         *blobReader
	start, end int64
	load       func() ([]byte, error)
}

// from returns the cached bytes that begin at offset. If there are none, it
// reads a block when told to fetch, and returns nil otherwise.
func (c *blockCache) from(b *blobReader, offset int64, fetch bool) ([]byte, error) {
	found := c.find(b, offset, fetch)
	if found == nil {
		return nil, nil
	}
	data, err := found.load()
	if err != nil {
		return nil, err
	}
	return data[offset-found.start:], nil
}

func (c *blockCache) find(b *blobReader, offset int64, fetch bool) *block {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.recent, func(k *block) bool { return k.of == b && k.start <= offset && offset < k.end })
	if i < 0 {
		if !fetch {
			return nil
		}
		i = min(len(c.recent), maxBlocks-1)
		c.recent = append(c.recent[:i], newBlock(b, offset))
	}
	found := c.recent[i]
	copy(c.recent[1:], c.recent[:i])
	c.recent[0] = found
	return found
}

func newBlock(b *blobReader, offset int64) *block {
	aligned := offset - offset%blockSize
	// A block that starts where a stream stands keeps that stream going.
	k := &block{of: b, start: max(aligned, streams.position(b, offset)), end: min(aligned+blockSize, b.size)}
	k.load = sync.OnceValues(func() ([]byte, error) {
		data := make([]byte, k.end-k.start)
		return data, streams.read(b, data, k.start)
	})
	return k
}

func (c *blockCache) reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recent = nil
}
