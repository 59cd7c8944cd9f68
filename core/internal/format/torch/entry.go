package torch

import (
	"archive/zip"
	"bufio"
	"cmp"
	"compress/flate"
	"context"
	"errors"
	"hash/crc32"
	"io"
	"runtime"
	"slices"
	"sync"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// An entry is one member of an archive, in a zip or a file by itself, and a storage. torch.load checks
// no CRC; an entry hashes its bytes as they stream past, so that checking rarely costs a read.
type entry struct {
	file         source.File // that holds it
	name         string
	size, stored int64  // before and after compression
	crc          uint32 // 0 if none was recorded
	method       uint16
	encrypted    bool

	atHeader bool  // start is that of its header in a zip, until that is read
	start    int64 // of its bytes in the file

	mu       sync.Mutex
	inflater *inflater
	edges    []int64 // the start and the end of each stretch that is hashed, in order; none touches the next
	sum      uint32  // what those contribute to the CRC-32 of the whole
}

func (e *entry) Size() int64      { return e.size }
func (e *entry) Checksum() uint32 { return e.crc }

func (e *entry) Fill(ctx context.Context, p []byte, offset int64) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.fill(ctx, p, offset)
}

func (e *entry) fill(ctx context.Context, p []byte, offset int64) (err error) {
	if err := e.locate(); err != nil {
		return err
	}
	if e.inflater != nil {
		err = e.inflater.fill(ctx, p, offset)
	} else {
		err = e.file.Fill(p, e.start+offset)
	}
	if err == nil {
		e.hash(p, offset)
	}
	return err
}

// hash takes in those of the bytes that are new. They may come in any order, as when many tensors share one storage.
func (e *entry) hash(p []byte, offset int64) {
	const mostEdges = 8192 // Check reads whatever is passed over, from the start.
	end := offset + int64(len(p))
	first, _ := slices.BinarySearch(e.edges, offset)
	last, _ := slices.BinarySearch(e.edges, end+1)
	if e.crc == 0 || len(p) == 0 || first == last && offset > 0 && len(e.edges) >= mostEdges {
		return
	}
	// What lies before an edge with an even index is new, and where the bytes start or end in that, so does a stretch.
	for i, from := first, offset; i <= last; i++ {
		to := end
		if i < last {
			to = e.edges[i]
		}
		if i%2 == 0 && from < to {
			e.sum ^= shiftCRC(kernel.CRC32(0, p[from-offset:to-offset]), e.size-to)
		}
		from = to
	}
	edges := make([]int64, 0, 2)
	if first%2 == 0 {
		edges = append(edges, offset)
	}
	if last%2 == 0 {
		edges = append(edges, end)
	}
	e.edges = slices.Replace(e.edges, first, last, edges...)
}

// Hashed implements [tensor.Hasher].
func (e *entry) Hashed() tensor.Hashed {
	e.mu.Lock()
	defer e.mu.Unlock()
	return tensor.Hashed{Edges: slices.Clone(e.edges), Sum: e.sum}
}

// SetHashed implements [tensor.Hasher].
func (e *entry) SetHashed(h tensor.Hashed) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.edges, e.sum = slices.Clone(h.Edges), h.Sum
}

// shiftCRC returns what bytes with this CRC-32 contribute to that of a message in which n more follow them:
// their CRC times x^(8n), modulo its polynomial.
func shiftCRC(crc uint32, n int64) uint32 {
	const xToThe8 = 1 << (31 - 8) // The highest bit stands for x^0.
	for power := uint32(xToThe8); n > 0; n, power = n/2, multiplyModCRC(power, power) {
		if n%2 == 1 {
			crc = multiplyModCRC(crc, power)
		}
	}
	return crc
}

func multiplyModCRC(a, b uint32) (product uint32) {
	for ; a != 0; a, b = a<<1, b>>1^crc32.IEEE*(b&1) {
		product ^= b * (a >> 31)
	}
	return product
}

// firstGap returns the first stretch that is still to be hashed, which is empty if there is none.
func (e *entry) firstGap() (start, end int64) {
	edges := e.edges
	if len(edges) > 0 && edges[0] == 0 {
		start, edges = edges[1], edges[2:]
	}
	if len(edges) > 0 {
		return start, edges[0]
	}
	return start, e.size
}

func (e *entry) locate() error {
	if e.atHeader {
		header, err := readUpTo(e.file, max(e.start, 0), localHeaderSize)
		if err != nil {
			return err
		}
		if e.start < 0 || len(header) < localHeaderSize || string(header[:4]) != localSignature {
			return e.damaged("the header of %s is unreadable")
		}
		e.start, e.atHeader = e.start+localHeaderSize+int64(le.Uint16(header[26:]))+int64(le.Uint16(header[28:])), false
	}
	if e.start+e.stored > e.file.Size {
		return pickle.ErrTruncated
	}
	if e.method == zip.Deflate && e.inflater == nil {
		e.inflater = &inflater{storage: e}
	}
	return nil
}

// Check hashes what no view has read yet. A CRC of 0 means that none was recorded.
func (e *entry) Check(ctx context.Context) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.crc == 0 {
		return nil
	}
	for start, end := e.firstGap(); start < end; start, end = e.firstGap() {
		chunk := kernel.GetBuffer(min(end-start, kernel.Chunk))
		err := cmp.Or(ctx.Err(), e.fill(ctx, chunk, start))
		kernel.PutBuffer(chunk)
		if err != nil {
			return err
		}
	}
	if e.sum != e.crc {
		return e.damaged("the CRC-32 checksum of %s does not match its bytes")
	}
	return nil
}

func (e *entry) damaged(format string) error {
	return diag.Errorf("bad-checksum", "The file changed after it was saved. "+fixDamaged,
		"the data is damaged: "+format, human.Clip(e.name, 200))
}

// maxPasses bounds the work spent on bytes that are only skipped.
const maxPasses = 4

// An inflater gives random access to a deflated entry in linear time. Going back
// restarts the stream; an entry that wastes too much that way is inflated into scratch space.
type inflater struct {
	storage  *entry
	stream   io.Reader
	position int64
	inflated int64 // all the bytes produced so far
	served   int64 // and those that were asked for
	copied   io.ReaderAt
}

func (z *inflater) fill(ctx context.Context, p []byte, offset int64) error {
	if z.copied == nil && (z.stream == nil || offset < z.position) {
		if err := z.restart(ctx); err != nil {
			return err
		}
	}
	if z.copied != nil {
		return source.File{ReaderAt: z.copied}.Fill(p, offset)
	}
	if err := z.advance(ctx, offset, io.Discard); err != nil {
		return err
	}
	z.served += int64(len(p))
	return z.read(p)
}

func (z *inflater) restart(ctx context.Context) error {
	s := z.storage
	size := s.stored
	compressed := bufio.NewReaderSize(io.NewSectionReader(s.file, s.start, size), int(min(size, 256<<10)))
	z.stream, z.position = flate.NewReader(compressed), 0
	if z.inflated-z.served <= maxPasses*max(s.Size(), 64<<10) {
		return nil
	}
	file, err := source.CreateScratch(s.Size())
	if err != nil {
		return err
	}
	if err := z.advance(ctx, s.Size(), io.NewOffsetWriter(file, 0)); err != nil {
		return errors.Join(err, file.Close())
	}
	z.copied = file
	runtime.AddCleanup(z, func(file source.Scratch) { _ = file.Close() }, file)
	return nil
}

// advance inflates up to an offset, and writes what it passes.
func (z *inflater) advance(ctx context.Context, offset int64, passed io.Writer) error {
	chunk := kernel.GetBuffer(min(offset-z.position, kernel.Chunk))
	defer kernel.PutBuffer(chunk)
	for z.position < offset {
		p := chunk[:min(offset-z.position, kernel.Chunk)]
		if err := cmp.Or(ctx.Err(), z.read(p)); err != nil {
			return err
		}
		if _, err := passed.Write(p); err != nil {
			return err
		}
	}
	return nil
}

func (z *inflater) read(p []byte) error {
	if _, err := io.ReadFull(z.stream, p); err != nil {
		z.stream = nil
		if diag.CodeOf(err) != "" {
			return err
		}
		return z.storage.damaged("%s cannot be decompressed")
	}
	z.storage.hash(p, z.position)
	z.inflated += int64(len(p))
	if z.position += int64(len(p)); z.position == z.storage.Size() {
		z.stream = nil // An archive may have 100,000 entries, and a stream is 40 kB.
	}
	return nil
}
