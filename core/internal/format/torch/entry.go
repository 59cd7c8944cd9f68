package torch

import (
	"archive/zip"
	"context"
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
	hashed   int64
	crc      uint32
}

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

func (s *entryStorage) hash(p []byte, offset int64) {
	if end := offset + int64(len(p)); s.entry.crc != 0 && offset <= s.hashed && s.hashed < end {
		s.crc, s.hashed = kernel.CRC32(s.crc, p[s.hashed-offset:]), end
	}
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
	chunk := kernel.GetBuffer(min(s.Size()-s.hashed, kernel.Chunk))
	defer kernel.PutBuffer(chunk)
	for s.hashed < s.Size() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := s.fill(ctx, chunk[:min(s.Size()-s.hashed, kernel.Chunk)], s.hashed); err != nil {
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
