package tensor

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/source"
)

// This file has what the readers of all kinds of tensor are made of.

// A scope owns the readers, buffers and scratch space of one reading, and gives them back when it is closed.
type scope struct {
	ctx     context.Context
	closers []io.Closer
	buffers [][]byte
}

func (s *scope) own(c io.Closer) { s.closers = append(s.closers, c) }

func (s *scope) buffer(size int64) []byte {
	s.buffers = append(s.buffers, kernel.GetBuffer(size))
	return s.buffers[len(s.buffers)-1]
}

func (s *scope) scratch(size int64) (source.Scratch, error) {
	file, err := source.CreateScratch(size)
	if err == nil {
		s.own(file)
	}
	return file, err
}

func (s *scope) openAll(tensors []*Tensor) (readers []io.Reader, err error) {
	readers = make([]io.Reader, len(tensors))
	for i := 0; i < len(tensors) && err == nil; i++ {
		readers[i], err = tensors[i].openIn(s)
	}
	return readers, err
}

func (s *scope) Close() (err error) {
	for _, c := range s.closers {
		err = errors.Join(err, c.Close())
	}
	for _, buffer := range s.buffers {
		kernel.PutBuffer(buffer)
	}
	s.closers, s.buffers = nil, nil
	return err
}

// A blockReader turns a function that produces whole blocks into a reader.
// Blocks go straight into the caller's buffer whenever they fit.
type blockReader struct {
	size  int64
	unit  int64 // a block is a multiple of this many bytes, except the last
	most  int64 // and at most this many, unless that is 0
	fill  func(dst []byte, offset int64) error
	spare []byte // for a block that does not fit; it is allocated if need be

	offset  int64
	pending []byte
}

func (r *blockReader) Read(p []byte) (int, error) {
	if len(r.pending) == 0 {
		if r.offset == r.size {
			return 0, io.EOF
		}
		room, block := int64(len(p)), p
		size := min(wholeUnits(room, r.unit), cmp.Or(r.most, r.size), r.size-r.offset)
		if size > room {
			r.spare = slices.Grow(r.spare[:0], int(size))
			block = r.spare
		}
		if err := r.fill(block[:size], r.offset); err != nil {
			return 0, err
		}
		if r.offset += size; size <= room {
			return int(size), nil
		}
		r.pending = block[:size]
	}
	n := copy(p, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}

// replay is a storage over a tensor that can only be read front to back. Going
// back costs a fresh start. It serves one reader.
type replay struct {
	tensor   *Tensor
	reader   io.ReadCloser
	position int64
}

func (s *scope) replay(t *Tensor) *replay {
	r := &replay{tensor: t}
	s.own(r)
	return r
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
	for r.position < offset {
		skipped := kernel.GetBuffer(min(offset-r.position, kernel.Chunk))
		_, err := io.ReadFull(r.reader, skipped)
		r.position += int64(len(skipped))
		kernel.PutBuffer(skipped)
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
	}
	r.position += int64(len(p))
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
