// Package tensor describes tensors without holding them.
//
// A [Tensor] is a dtype, a shape and a way to read its row-major little-endian
// bytes. A view, a transpose, a cast and a gather each return another tensor, and
// nothing is read until one of them goes through [Stream].
package tensor

import (
	"bytes"
	"context"
	"io"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Tensor is immutable and can be read any number of times, also concurrently.
type Tensor struct {
	dtype DType
	shape Shape
	open  func(context.Context) (io.ReadCloser, error) // nil for a view
	view  *view
	band  int64 // the bytes that reading it holds in order to reorder them
	err   error

	proofs    Proofs
	unchecked func() *Tensor // nil if there is no cheaper reading
}

// Named pairs a tensor with its name or path.
type Named struct {
	Name string
	*Tensor
}

// New returns a tensor whose bytes come from open.
func New(dtype DType, shape Shape, open func(context.Context) (io.ReadCloser, error)) *Tensor {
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
func (t *Tensor) Open(ctx context.Context) (io.ReadCloser, error) {
	switch {
	case t.err != nil:
		return nil, t.err
	case t.Size() == 0:
		return io.NopCloser(bytes.NewReader(nil)), nil
	case t.view != nil:
		return t.view.open(ctx)
	}
	return t.open(ctx)
}

// derive returns a tensor that is read by way of t, and so inherits its needs and its fault.
func (t *Tensor) derive(dtype DType, shape Shape, open func(context.Context) (io.ReadCloser, error)) *Tensor {
	derived := New(dtype, shape, open)
	derived.band = t.band
	if t.err != nil {
		derived.err = t.err
	}
	return derived
}

// Reinterpret returns t's bytes under another dtype and shape of the same size.
func (t *Tensor) Reinterpret(dtype DType, shape Shape) *Tensor {
	other := t.derive(dtype, shape, t.Open).madeFrom(t, func(t *Tensor) *Tensor { return t.Reinterpret(dtype, shape) })
	if other.err == nil && other.Size() != t.Size() {
		other.err = diag.Errorf("bad-shape", fixDamaged, "%s %s cannot be read as %s %s", t.dtype, t.shape, dtype, shape)
	}
	return other
}
