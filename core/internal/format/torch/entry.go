package torch

import (
	"archive/zip"
	"context"
	"sync"

	"depickle/core/finding"
	"depickle/core/internal/compute/buffer"
	"depickle/core/internal/compute/kernel"
	"depickle/core/internal/format/pickle"
	"depickle/internal/human"
)

// An entryStorage is one entry of the zip. torch.load checks no CRC; this one
// hashes the bytes as they stream past, so that checking rarely costs a read.
type entryStorage struct {
	archive *archive
	entry   *zip.File

	mu       sync.Mutex
	start    int64 // of the data in the file; 0 until it is looked up, which costs a read
	inflater *inflater
	hashed   int64
	crc      uint32
}

func (s *entryStorage) Size() int64      { return int64(s.entry.UncompressedSize64) }
func (s *entryStorage) Checksum() uint32 { return s.entry.CRC32 }

func (s *entryStorage) Fill(ctx context.Context, p []byte, offset int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.fill(ctx, p, offset)
}

func (s *entryStorage) fill(ctx context.Context, p []byte, offset int64) (err error) {
	if s.start == 0 {
		if err := s.locate(); err != nil {
			return err
		}
	}
	if s.inflater != nil {
		err = s.inflater.fill(ctx, p, offset)
	} else {
		err = s.archive.file.Fill(p, s.start+offset)
	}
	if err == nil {
		s.hash(p, offset)
	}
	return err
}

func (s *entryStorage) hash(p []byte, offset int64) {
	if end := offset + int64(len(p)); s.entry.CRC32 != 0 && offset <= s.hashed && s.hashed < end {
		s.crc, s.hashed = kernel.CRC32(s.crc, p[s.hashed-offset:]), end
	}
}

func (s *entryStorage) locate() error {
	start, err := s.entry.DataOffset()
	if finding.CodeOf(err) != "" {
		return err
	}
	if err != nil {
		return s.damaged("the header of %s is unreadable")
	}
	if start+int64(s.entry.CompressedSize64) > s.archive.file.Size {
		return pickle.ErrTruncated
	}
	if s.start = start; s.entry.Method == zip.Deflate {
		s.inflater = &inflater{storage: s}
	}
	return nil
}

// Check hashes what no view has read yet. A CRC of 0 means that none was recorded.
func (s *entryStorage) Check(ctx context.Context) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.entry.CRC32 == 0 {
		return nil
	}
	chunk := buffer.Get(min(s.Size()-s.hashed, buffer.Chunk))
	defer buffer.Put(chunk)
	for s.hashed < s.Size() {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := s.fill(ctx, chunk[:min(s.Size()-s.hashed, buffer.Chunk)], s.hashed); err != nil {
			return err
		}
	}
	if s.crc != s.entry.CRC32 {
		return s.damaged("the CRC-32 checksum of %s does not match its bytes")
	}
	return nil
}

func (s *entryStorage) damaged(format string) error {
	return finding.Problemf("bad-checksum", "The file changed after it was saved. "+fixDamaged,
		"the data is damaged: "+format, human.Clip(s.entry.Name, 200))
}
