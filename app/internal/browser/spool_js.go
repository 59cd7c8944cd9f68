package browser

import (
	"io"
	"sync"
	"syscall/js"

	"depickle/core/source"
)

const partSize = 8 << 20

// A spool stands in for a file system. Writes are appended to parts in the order
// they come, and a file is a Blob made of slices of those parts. A part that went
// through IndexedDB lies on disk; without a database it stays in memory.
type spool struct {
	name     string
	database js.Value

	mu      sync.Mutex
	parts   []source.File
	pending js.Value // the bytes of the next part
	filled  int64
	err     error
}

func openSpool(area string) (_ place, err error) {
	s := &spool{name: area, pending: uint8Array.New(partSize)}
	if bestStore() == IndexedDB {
		if s.database, err = openDatabase(area); err != nil {
			return nil, explainStore(err)
		}
	}
	return s, nil
}

func (s *spool) create(name string, _ int64) (placedFile, error) {
	return &spooledFile{spool: s, name: name}, nil
}

func (s *spool) release() { _, _ = try(s.database, "close") }

func (s *spool) remove() error { return removeArea(s.name) }

// flush stores the pending part. A failure lasts, since the part held bytes of any file.
func (s *spool) flush() error {
	if s.err != nil || s.filled == 0 {
		return s.err
	}
	part, err := s.store(s.pending.Call("subarray", 0, s.filled))
	if err == nil && sizeOf(part) != s.filled {
		err = io.ErrShortWrite
	}
	if s.err = explainStore(err); s.err == nil {
		s.parts, s.filled = append(s.parts, storedFile("", part, explainStore)), 0
	}
	return s.err
}

func (s *spool) store(bytes js.Value) (js.Value, error) {
	if !s.database.Truthy() {
		return newBlob(bytes), nil
	}
	return call(host, "storeBlob", s.database, len(s.parts), bytes)
}

type spooledFile struct {
	*spool
	name    string
	extents extents
	joined  js.Value
}

func (f *spooledFile) WriteAt(p []byte, offset int64) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for rest := p; len(rest) > 0 && f.err == nil; {
		n := int64(js.CopyBytesToJS(f.pending.Call("subarray", f.filled), rest))
		f.extents = f.extents.put(extent{offset: offset, size: n, part: len(f.parts), at: f.filled})
		rest, offset, f.filled = rest[n:], offset+n, f.filled+n
		if f.filled == partSize {
			_ = f.flush()
		}
	}
	if f.err != nil {
		return 0, f.err
	}
	return len(p), nil
}

// ReadAt is for scratch space, which is read between writes.
func (f *spooledFile) ReadAt(p []byte, offset int64) (n int, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	end := offset + int64(len(p))
	first, last := f.extents.within(offset, end)
	for _, e := range f.extents[first:max(first, last)] {
		if e = e.clip(offset, end); e.offset != offset+int64(n) {
			break
		}
		if into := p[n:][:e.size]; e.part == len(f.parts) {
			js.CopyBytesToGo(into, f.pending.Call("subarray", e.at))
		} else if _, err := f.parts[e.part].ReadAt(into, e.at); err != nil {
			return n, err
		}
		n += int(e.size)
	}
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

// Finish reads through the very Blob that will be downloaded. Bytes that were
// never written make it short.
func (f *spooledFile) Finish() (source.File, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := f.flush(); err != nil {
		return source.File{}, err
	}
	slices := make([]any, len(f.extents))
	for i, e := range f.extents {
		slices[i] = blobOf(f.parts[e.part]).Call("slice", e.at, e.at+e.size)
	}
	f.joined = newBlob(slices...)
	return storedFile(f.name, f.joined, explainStore), nil
}

func (f *spooledFile) blob() (js.Value, error) {
	if f.joined.IsUndefined() {
		return f.joined, io.ErrShortWrite
	}
	return f.joined, nil
}
