// Package tensor describes tensors without holding them.
//
// A [Tensor] is a dtype, a shape and a way to read its row-major little-endian
// bytes. A view, a transpose, a cast and a gather each return another tensor, and
// nothing is read until one of them goes through [Stream].
package tensor

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Tensor is immutable and can be read any number of times, also concurrently.
type Tensor struct {
	dtype DType
	shape Shape
	open  opener // nil for a view
	view  *view
	band  int64 // the bytes that reading it holds in order to reorder them
	err   error

	proofs    Proofs
	unchecked func() *Tensor   // nil if there is no cheaper reading
	sources   func() []*Tensor // that it is read from, unless it is a view
}

// Named pairs a tensor with its name or path.
type Named struct {
	Name string
	*Tensor
}

// An opener starts a reading, and leaves to the scope whatever has to be given back after it.
type opener func(*scope) (io.Reader, error)

// New returns a tensor whose bytes come from open.
func New(dtype DType, shape Shape, open func(context.Context) (io.ReadCloser, error)) *Tensor {
	return newTensor(dtype, shape, func(s *scope) (io.Reader, error) {
		reader, err := open(s.ctx)
		if err == nil {
			s.own(reader)
		}
		return reader, err
	})
}

func newTensor(dtype DType, shape Shape, open opener) *Tensor {
	t := Unreadable(dtype, shape, nil)
	t.open = open
	return t
}

// FromBytes returns a tensor that is held in memory.
func FromBytes(dtype DType, shape Shape, data []byte) *Tensor {
	return View(dtype, shape, FileStorage(bytes.NewReader(data), 0, int64(len(data))), 0, nil)
}

// Unreadable returns a tensor that can be listed, and gives err when it is read.
func Unreadable(dtype DType, shape Shape, err error) *Tensor {
	if shape.Elements() < 0 {
		return &Tensor{dtype: dtype, shape: Shape{0}, err: diag.Errorf("bad-shape", fixDamaged,
			"its shape %s is impossible", human.Clip(shape.String(), 100))}
	}
	if shape == nil {
		shape = Shape{}
	}
	return &Tensor{dtype: dtype, shape: shape, err: err}
}

const fixDamaged = "The file is damaged or was not written by PyTorch. Get it again from its source."

// DType returns the element type.
func (t *Tensor) DType() DType { return t.dtype }

// Shape returns the dimensions, which the caller must not change.
func (t *Tensor) Shape() Shape { return t.shape }

// Elements returns the number of elements.
func (t *Tensor) Elements() int64 { return t.shape.Elements() }

// Size returns the number of bytes that reading the tensor gives.
func (t *Tensor) Size() int64 { return t.dtype.Bytes(t.Elements()) }

// Err says why the tensor cannot be read, if the headers show that already.
func (t *Tensor) Err() error { return t.err }

// Open starts reading the bytes. Checksums are checked before the last of them
// are returned. Most callers want [Stream], which adds progress and cancellation.
func (t *Tensor) Open(ctx context.Context) (_ io.ReadCloser, err error) {
	reading := &struct {
		io.Reader
		scope
	}{scope: scope{ctx: ctx}}
	if reading.Reader, err = t.openIn(&reading.scope); err != nil {
		_ = reading.Close()
		return nil, err
	}
	return reading, nil
}

func (t *Tensor) openIn(s *scope) (io.Reader, error) {
	switch {
	case t.err != nil:
		return nil, t.err
	case t.Size() == 0:
		return bytes.NewReader(nil), nil
	case t.view != nil:
		return t.view.open(s)
	}
	return t.open(s)
}

// derive returns a tensor that is read by way of t, and so inherits its needs and its fault.
func (t *Tensor) derive(dtype DType, shape Shape, open opener) *Tensor {
	derived := newTensor(dtype, shape, open)
	derived.band, derived.sources = t.band, func() []*Tensor { return []*Tensor{t} }
	if t.err != nil {
		derived.err = t.err
	}
	return derived
}

// Reinterpret returns t's bytes under another dtype and shape of the same size.
func (t *Tensor) Reinterpret(dtype DType, shape Shape) *Tensor {
	other := t.derive(dtype, shape, t.openIn).madeFrom(t, func(t *Tensor) *Tensor { return t.Reinterpret(dtype, shape) })
	if other.err == nil && other.Size() != t.Size() {
		other.err = diag.Errorf("bad-shape", fixDamaged, "%s %s cannot be read as %s %s", t.dtype, t.shape, dtype, shape)
	}
	return other
}

// Proofs is a set of the ways of deriving a tensor that have a check of their own.
type Proofs uint

// The ways, in the order in which a report lists them.
const (
	Joined Proofs = 1 << iota
	Sliced
	Permuted
	Transposed
	Rounded
)

// wrongResult is the error of a derived tensor that fails its own check.
func wrongResult(doing string) error {
	return diag.Errorf("verification-failed", "This is a fault in depickle or in the hardware. Try again, and report it if it recurs.",
		"%s gave a wrong result", doing)
}

// Proofs returns the checks that every reading of the tensor runs.
func (t *Tensor) Proofs() Proofs { return t.proofs }

// Unchecked returns a tensor of the same bytes that is cheaper to read: it confirms no join and no rounding, and
// reads no more of a storage than it needs. It is for a sample, or for a writer that then compares its output with t.
func (t *Tensor) Unchecked() *Tensor {
	switch {
	case t.err != nil:
	case t.unchecked != nil:
		return t.unchecked()
	case t.view != nil && t.view.contiguous() && t.Size() < t.view.storage.Size():
		part, v := *t, *t.view
		v.unchecked, part.view = true, &v
		return &part
	}
	return t
}

// madeFrom notes that t is what derive makes of source, and returns t.
func (t *Tensor) madeFrom(source *Tensor, derive func(*Tensor) *Tensor) *Tensor {
	t.proofs |= source.proofs
	t.unchecked = func() *Tensor { return derive(source.Unchecked()) }
	return t
}

// Span returns count elements from the first on, as a vector. Only a tensor that
// lies in its storage in row-major order can be cut so; any other's span is unreadable.
func (t *Tensor) Span(first, count int64) *Tensor {
	shape := Shape{count}
	switch {
	case t.err != nil:
		return Unreadable(t.dtype, shape, t.err)
	case count == 0:
		return Zeros(t.dtype, shape)
	case t.view == nil || !t.view.contiguous() || first < 0 || count > t.Elements()-first:
		return Unreadable(t.dtype, shape, diag.Errorf("bad-layout", fixDamaged, "a piece of it is not stored in one stretch"))
	}
	return View(t.dtype, shape, t.view.storage, t.view.offset/t.view.width+first, nil)
}

// Select returns t[i]. One that is computed, as by a merge, is read from its start up to there.
func (t *Tensor) Select(i int64) *Tensor {
	shape := t.shape[1:]
	if stored := t.Span(i*shape.Elements(), shape.Elements()); stored.err == nil {
		return stored.Reinterpret(t.dtype, shape)
	}
	return newTensor(t.dtype, shape, func(s *scope) (io.Reader, error) {
		whole, size := s.replay(t), t.Size()/t.shape[0]
		return &blockReader{size: size, unit: 1, fill: func(dst []byte, offset int64) error { return whole.Fill(s.ctx, dst, i*size+offset) }}, nil
	})
}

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
	for _, numbers := range [][]int64{{t.view.offset, int64(len(t.shape))}, t.shape} {
		for _, n := range numbers {
			layout = binary.AppendVarint(append(layout, 0), n)
		}
	}
	for _, a := range t.view.axes {
		layout = binary.AppendVarint(layout, a.from)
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

// Originals returns for each tensor the index of the first that it is tied to, which may be its own.
func Originals(tensors []Named) []int {
	originals := make([]int, len(tensors))
	// Most tensors have a storage to themselves, and that is cheaper to look up than an identity.
	owners := make(map[Storage]int, len(tensors))
	sharers := map[any]int{}
	for i, t := range tensors {
		originals[i] = i
		if t.view != nil {
			owner, isShared := owners[t.view.storage]
			if !isShared {
				owners[t.view.storage] = i
				continue
			}
			sharers[tensors[owner].Identity()] = owner
		}
		identity := t.Identity()
		if first, isTied := sharers[identity]; isTied {
			originals[i] = first
		} else {
			sharers[identity] = i
		}
	}
	return originals
}
