package browser

import (
	"io"
	"runtime"
	"slices"
	"sync"
	"syscall/js"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/lists"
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

func inputFile(name string, blob js.Value) source.File {
	return source.File{Name: name, Size: sizeOf(blob), ReaderAt: &blobReader{blob, sizeOf(blob), true, explainRead}}
}

func storedFile(name string, blob js.Value, explain func(error) error) source.File {
	return source.File{Name: name, Size: sizeOf(blob), ReaderAt: &blobReader{blob, sizeOf(blob), false, explain}}
}

// blobOf returns what one of those two reads.
func blobOf(file source.File) js.Value { return file.ReaderAt.(*blobReader).blob }

func explainRead(err error) error {
	// A stream says only "network error", or that it was aborted.
	if threw(err, "NotReadableError", "NotFoundError", "TypeError", "AbortError") {
		return source.ErrChanged
	}
	return diag.Errorf("unreadable", "Check that the file is still there, then open it again.", "the browser could not read the file: %v", err)
}

func (b *blobReader) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset < 0 {
		return 0, io.ErrUnexpectedEOF
	}
	for wanted := int(min(int64(len(p)), max(b.size-offset, 0))); n < wanted; {
		rest, at := p[n:wanted], offset+int64(n)
		k := blocks.find(b, at, len(rest))
		if k == nil {
			err, n = streams.read(b, rest, at), wanted
		} else if err = k.load(); err == nil {
			n += copy(rest, k.data[at-k.start:])
		}
		if err != nil {
			return 0, b.explain(err)
		}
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
	of    *blobReader
	start int64
	data  []byte
	load  func() error // fills data, once
}

// find returns the block in which a read begins. It makes one for a small read that no stream is about to pass, and else returns nil.
func (c *blockCache) find(b *blobReader, offset int64, size int) *block {
	c.mu.Lock()
	defer c.mu.Unlock()
	i := slices.IndexFunc(c.recent, func(k *block) bool { return k.of == b && k.start <= offset && offset < k.start+int64(len(k.data)) })
	if i < 0 {
		next, end := streams.ahead(b, offset)
		if size >= blockSize || offset+int64(size) <= end {
			return nil
		}
		aligned := offset - offset%blockSize
		k := &block{of: b, start: max(aligned, next)} // A block that starts where a stream stands keeps that stream going.
		k.data = make([]byte, min(aligned+blockSize, b.size)-k.start)
		k.load = sync.OnceValue(func() error { return streams.read(b, k.data, k.start) })
		i = min(len(c.recent), maxBlocks-1)
		c.recent = append(c.recent[:i], k)
	}
	found := c.recent[i]
	copy(c.recent[1:], c.recent[:i])
	c.recent[0] = found
	return found
}

func (c *blockCache) reset() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.recent = nil
}

// In Chromium, opening a stream costs as much as reading four megabytes from an open one.
const (
	maxStreams = 12        // Gathering goes round the files of a node's eight ranks, and verifying also reads the output.
	maxOfAFile = 4         // More are left over from earlier reads, and each holds a buffer and what the browser has read ahead.
	maxSkip    = 512 << 10 // less than a chunk of the core's, which may be asked for next
	bufferSize = 2 << 20
)

// streams reads Blobs through BYOB readers, the one way that is fast and leaves
// no garbage. A stream stays open for the read that follows on, so the browser
// reads ahead while Go computes. Where there are none, web/reader.js has a stand-in.
var streams = streamPool{inputs: map[*blobReader]bool{}}

var spareBuffers = make(chan js.Value, maxStreams)

type streamPool struct {
	mu     sync.Mutex
	open   []*stream // the latest last
	inputs map[*blobReader]bool
}

type stream struct {
	of *blobReader
	// Holding the reader matters: Chromium may collect one that has a read pending.
	reader    js.Value
	next, end int64         // next is where the stream will stand after the reads that wait
	turn      chan struct{} // closed when those are done
	err       error

	view       js.Value // what the reader gave last
	used, held int      // bytes of it
}

func (pool *streamPool) read(b *blobReader, p []byte, offset int64) error {
	done := make(chan struct{})
	defer close(done)
	s, skip, turn := pool.claim(b, offset, offset+int64(len(p)), done)
	if turn != nil {
		<-turn
	}
	if s.err == nil {
		s.err = s.fill(p, skip)
	}
	return s.err
}

// claim reserves a range in a stream. The caller waits for turn, and closes done.
func (pool *streamPool) claim(b *blobReader, start, end int64, done chan struct{}) (s *stream, skip int, turn chan struct{}) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if b.input {
		pool.inputs[b] = true
	}
	switch i := pool.nearestTo(b, start); {
	case i >= 0 && end <= pool.open[i].end:
		s = pool.remove(i)
	case i < 0 && end-start <= blockSize: // A lone block is not worth reading ahead for.
		s = newStream(b, start, end)
	default:
		s = newStream(b, start, b.size)
	}
	if own := lists.Where(pool.open, func(s *stream) bool { return s.of == b }); len(own) == maxOfAFile {
		pool.remove(slices.Index(pool.open, own[0])).cancel()
	} else if len(pool.open) == maxStreams {
		pool.remove(0).cancel()
	}
	pool.open = append(pool.open, s)
	skip, turn = int(start-s.next), s.turn
	s.next, s.turn = end, done
	return s, skip, turn
}

func (pool *streamPool) remove(i int) *stream {
	s := pool.open[i]
	pool.open = slices.Delete(pool.open, i, i+1)
	return s
}

// nearestTo finds the stream that stands closest before offset, or returns -1.
func (pool *streamPool) nearestTo(b *blobReader, offset int64) int {
	nearest, position := -1, offset-maxSkip
	for i, s := range pool.open {
		if s.of == b && position <= s.next && s.next <= offset {
			nearest, position = i, s.next
		}
	}
	return nearest
}

// ahead returns what the stream that stands closest before offset has yet to read, or an empty range at 0.
func (pool *streamPool) ahead(b *blobReader, offset int64) (start, end int64) {
	pool.mu.Lock()
	defer pool.mu.Unlock()
	if i := pool.nearestTo(b, offset); i >= 0 {
		return pool.open[i].next, pool.open[i].end
	}
	return 0, 0
}

// forgetReads drops all that reading holds on to, and returns the user's files
// that were read since the last call.
func forgetReads() (inputs map[*blobReader]bool) {
	blocks.reset()
	streams.mu.Lock()
	defer streams.mu.Unlock()
	for _, s := range streams.open {
		s.cancel()
	}
	inputs, streams.inputs, streams.open = streams.inputs, map[*blobReader]bool{}, nil
	return inputs
}

func newStream(b *blobReader, start, end int64) *stream {
	reader := host.Call("openReader", b.blob.Call("slice", start, end))
	return &stream{of: b, reader: reader, next: start, end: end}
}

// fill passes over skip bytes and reads p.
func (s *stream) fill(p []byte, skip int) error {
	for len(p) > 0 {
		if s.used == s.held {
			if err := s.receive(min(skip+len(p), bufferSize)); err != nil {
				return err
			}
		}
		skipped := min(skip, s.held-s.used)
		n := js.CopyBytesToGo(p, s.view.Call("subarray", s.used+skipped))
		p, skip, s.used = p[n:], skip-skipped, s.used+skipped+n
	}
	return nil
}

// receive waits for some bytes, and takes all that have arrived, so that small reads seldom wait.
func (s *stream) receive(least int) error {
	var buffer js.Value
	if s.held > 0 {
		buffer = s.view.Get("buffer")
	} else {
		select {
		case buffer = <-spareBuffers:
		default:
			buffer = global.Get("ArrayBuffer").New(bufferSize)
		}
	}
	s.used, s.held = 0, 0 // Reading takes the buffer away, and gives back another.
	result, err := call(s.reader, "read", uint8Array.New(buffer), object{"min": least})
	if err != nil {
		return err
	}
	if s.view = result.Get("value"); s.view.IsUndefined() || s.view.Length() == 0 {
		return &exception{"NotReadableError", "the file ended early"}
	}
	s.held = s.view.Length()
	collectAfter(s.held)
	return nil
}

var uncollected int

// collectAfter runs the collector once for each gibibyte that is read. A read leaves
// little in Go's heap, but until that is collected it pins JavaScript's objects too.
func collectAfter(read int) {
	if uncollected += read; uncollected >= 1<<30 {
		uncollected = 0
		runtime.GC()
	}
}

func (s *stream) cancel() {
	go func() {
		<-s.turn
		if s.held > 0 {
			select {
			case spareBuffers <- s.view.Get("buffer"):
			default:
			}
		}
		_, _ = call(s.reader, "cancel") // It fails if the stream has.
	}()
}
