package torch

import (
	"archive/zip"
	"cmp"
	"context"
	"hash/crc32"
	"slices"
	"sort"
	"sync"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/kernel"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// An entry is one member of an archive: in a zip, or a file by itself.
type entry struct {
	file         source.File // that holds it
	name         string
	size, stored int64  // before and after compression
	crc          uint32 // 0 if none was recorded
	method       uint16
	encrypted    bool

	start  int64                 // of its bytes in the file, unless locate is set
	locate func() (int64, error) // costs a read
}

// An entryStorage reads an entry. torch.load checks no CRC; this one
// hashes the bytes as they stream past, so that checking rarely costs a read.
type entryStorage struct {
	entry *entry

	mu       sync.Mutex
	located  bool
	start    int64
	inflater *inflater
	hashed   []stretch // in order, and none touches the next
	crc      uint32    // what those contribute to the CRC-32 of the whole
}

type stretch struct{ start, end int64 }

func (s *entryStorage) Size() int64      { return s.entry.size }
func (s *entryStorage) Checksum() uint32 { return s.entry.crc }

func (s *entryStorage) Fill(ctx context.Context, p []byte, offset int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fill(ctx, p, offset)
}

func (s *entryStorage) fill(ctx context.Context, p []byte, offset int64) (err error) {
	if !s.located {
		if err := s.locate(); err != nil {
			return err
		}
	}
	if s.inflater != nil {
		err = s.inflater.fill(ctx, p, offset)
	} else {
		err = s.entry.file.Fill(p, s.start+offset)
	}
	if err == nil {
		s.hash(p, offset)
	}
	return err
}

// hash takes in those of the bytes that are new. They may come in any order, as when many tensors share one storage.
func (s *entryStorage) hash(p []byte, offset int64) {
	const mostStretches = 4096 // Check reads whatever is passed over.
	end := offset + int64(len(p))
	first := sort.Search(len(s.hashed), func(i int) bool { return s.hashed[i].end >= offset })
	last := sort.Search(len(s.hashed), func(i int) bool { return s.hashed[i].start > end })
	if s.entry.crc == 0 || len(p) == 0 || first == last && len(s.hashed) == mostStretches {
		return
	}
	joined, from := stretch{offset, end}, offset
	takeUpTo := func(to int64) {
		if from < to {
			s.crc ^= shiftCRC(kernel.CRC32(0, p[from-offset:to-offset]), s.Size()-to)
		}
	}
	for _, known := range s.hashed[first:last] {
		takeUpTo(known.start)
		joined, from = stretch{min(joined.start, known.start), max(joined.end, known.end)}, known.end
	}
	takeUpTo(end)
	s.hashed = slices.Replace(s.hashed, first, last, joined)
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
func (s *entryStorage) firstGap() stretch {
	gap := stretch{0, s.Size()}
	for _, known := range s.hashed {
		if known.start > 0 {
			return stretch{gap.start, known.start}
		}
		gap.start = known.end
	}
	return gap
}

func (s *entryStorage) locate() (err error) {
	start := s.entry.start
	if s.entry.locate != nil {
		start, err = s.entry.locate()
	}
	if diag.CodeOf(err) != "" {
		return err
	}
	if err != nil {
		return s.damaged("the header of %s is unreadable")
	}
	if start+s.entry.stored > s.entry.file.Size {
		return pickle.ErrTruncated
	}
	s.start, s.located = start, true
	if s.entry.method == zip.Deflate {
		s.inflater = &inflater{storage: s}
	}
	return nil
}

// Check hashes what no view has read yet. A CRC of 0 means that none was recorded.
func (s *entryStorage) Check(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entry.crc == 0 {
		return nil
	}
	for gap := s.firstGap(); gap.start < gap.end; gap = s.firstGap() {
		chunk := kernel.GetBuffer(min(gap.end-gap.start, kernel.Chunk))
		err := cmp.Or(ctx.Err(), s.fill(ctx, chunk, gap.start))
		kernel.PutBuffer(chunk)
		if err != nil {
			return err
		}
	}
	if s.crc != s.entry.crc {
		return s.damaged("the CRC-32 checksum of %s does not match its bytes")
	}
	return nil
}

func (s *entryStorage) damaged(format string) error {
	return diag.Errorf("bad-checksum", "The file changed after it was saved. "+fixDamaged,
		"the data is damaged: "+format, human.Clip(s.entry.name, 200))
}
