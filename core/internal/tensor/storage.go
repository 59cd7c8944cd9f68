package tensor

import (
	"context"
	"encoding/binary"
	"io"

	"depickle/core/source"
)

// A Storage is a run of bytes that tensors are views of. It is safe for
// concurrent use, and comparable: equal storages are the same bytes.
type Storage interface {
	Size() int64
	// Fill reads exactly len(p) bytes at offset.
	Fill(ctx context.Context, p []byte, offset int64) error
	// Check returns an error if the container shows the bytes to be damaged.
	Check(ctx context.Context) error
	// Checksum returns the CRC-32 that the container records, or 0.
	Checksum() uint32
}

// FileStorage returns the size bytes at offset in a file, which has no checksum.
func FileStorage(file io.ReaderAt, offset, size int64) Storage {
	return &fileStorage{file: file, offset: offset, size: size}
}

type fileStorage struct {
	file         io.ReaderAt
	offset, size int64
}

func (s *fileStorage) Size() int64                 { return s.size }
func (s *fileStorage) Check(context.Context) error { return nil }
func (s *fileStorage) Checksum() uint32            { return 0 }

func (s *fileStorage) Fill(_ context.Context, p []byte, offset int64) error {
	return source.File{ReaderAt: s.file}.Fill(p, s.offset+offset)
}

// Identity returns a comparable value that is equal for tied tensors: those
// that are the same view of the same storage.
func (t *Tensor) Identity() any {
	if t.view == nil || t.Size() == 0 {
		return t
	}
	layout := append(make([]byte, 0, 64), t.dtype...)
	for _, numbers := range [][]int64{{t.view.offset, int64(len(t.shape))}, t.shape, t.view.strides} {
		for _, n := range numbers {
			layout = binary.AppendVarint(append(layout, 0), n)
		}
	}
	return struct {
		storage Storage
		layout  string
	}{t.view.storage, string(layout)}
}

// Checksum returns the CRC-32 of the tensor's bytes if its container records
// it, and otherwise 0. It reads nothing.
func (t *Tensor) Checksum() uint32 {
	if t.view == nil || !t.Fills(t.view.storage) {
		return 0
	}
	return t.view.storage.Checksum()
}

// Fills reports whether the tensor is the whole of this storage, in order.
func (t *Tensor) Fills(storage Storage) bool {
	return t.view != nil && t.view.storage == storage && t.view.contiguous() && t.Size() == storage.Size()
}

// replay is a storage over a tensor that can only be read front to back. Going
// back costs a fresh start. It serves one reader.
type replay struct {
	tensor   *Tensor
	reader   io.ReadCloser
	position int64
}

func (r *replay) Size() int64      { return r.tensor.Size() }
func (r *replay) Checksum() uint32 { return 0 }

// Check reads to the end, which is where the tensor checks its own storages.
func (r *replay) Check(ctx context.Context) error { return r.Fill(ctx, nil, r.Size()) }

func (r *replay) Fill(ctx context.Context, p []byte, offset int64) (err error) {
	if r.reader == nil || offset < r.position {
		_ = r.Close()
		if r.reader, err = r.tensor.Open(ctx); err != nil {
			return err
		}
	}
	if _, err := io.CopyN(io.Discard, r.reader, offset-r.position); err != nil {
		return err
	}
	r.position = offset + int64(len(p))
	_, err = io.ReadFull(r.reader, p)
	return err
}

func (r *replay) Close() error {
	reader := r.reader
	if r.reader, r.position = nil, 0; reader == nil {
		return nil
	}
	return reader.Close()
}
