package tensor

import (
	"context"
	"io"
	"math"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// A view picks a tensor's elements out of a storage. Its shape and strides are
// the simplest that describe the same walk, and strides and offset count bytes.
type view struct {
	storage Storage
	offset  int64
	width   int64 // of one element
	shape   Shape
	strides []int64

	unchecked    bool // the storage's checksum is left to another reading
	checkedLater bool // made by Transposed, whose result IsTransposed checks
}

// View returns the tensor whose element (i, j, ...) is element
// offset + i*strides[0] + j*strides[1] + ... of the storage. Nil strides mean
// row-major order. A view that leaves its storage is unreadable.
func View(dtype DType, shape Shape, storage Storage, offset int64, strides []int64) *Tensor {
	t := Unreadable(dtype, shape, nil)
	if t.err != nil || t.Elements() == 0 {
		return t
	}
	if bits := dtype.Bits(); bits%8 != 0 && strides == nil && offset == 0 && t.Elements()*bits%8 == 0 {
		return View(U8, Shape{t.Size()}, storage, 0, nil).Reinterpret(dtype, shape)
	}
	if strides == nil {
		strides = shape.strides()
	}
	switch end, ok := reach(shape, offset, strides); {
	case !ok || dtype.Bits()%8 != 0 || dtype.Bits() == 0:
		t.err = diag.Errorf("bad-layout", fixDamaged, "its offset or strides are impossible")
	case dtype.Bytes(end) > storage.Size():
		t.err = diag.Errorf("short-storage", fixDamaged, "its storage is too short: the tensor needs %s bytes and there are %s",
			human.Int(dtype.Bytes(end)), human.Int(storage.Size()))
	default:
		t.view = newView(storage, dtype.Bytes(1), shape, offset, strides)
		t.band = t.view.band()
	}
	return t
}

// reach returns how many elements a storage needs to have for this layout.
func reach(shape Shape, offset int64, strides []int64) (end int64, ok bool) {
	if len(strides) != len(shape) || offset < 0 || offset >= maxElements {
		return 0, false
	}
	end = offset + 1
	for i, n := range shape {
		if n == 1 {
			continue
		}
		if strides[i] < 0 || strides[i] > (maxElements-end)/(n-1) {
			return 0, false
		}
		end += (n - 1) * strides[i]
	}
	return end, true
}

func newView(storage Storage, width int64, shape Shape, offset int64, strides []int64) *view {
	v := &view{storage: storage, offset: offset * width, width: width}
	for i, n := range shape {
		switch stride, last := strides[i]*width, len(v.shape)-1; {
		case n == 1:
		case last >= 0 && v.strides[last] == n*stride:
			v.shape[last], v.strides[last] = v.shape[last]*n, stride
		default:
			v.shape, v.strides = append(v.shape, n), append(v.strides, stride)
		}
	}
	return v
}

func (v *view) size() int64 { return v.shape.Elements() * v.width }

func (v *view) contiguous() bool {
	return len(v.shape) == 0 || len(v.shape) == 1 && v.strides[0] == v.width
}

func (v *view) open(ctx context.Context) (io.ReadCloser, error) {
	if !v.contiguous() {
		return v.openStrided(ctx)
	}
	size := v.size()
	return &blockReader{dtype: U8, total: size, unit: 1, most: math.MaxInt64, fill: func(dst []byte, first int64) error {
		if err := v.storage.Fill(ctx, dst, v.offset+first); err != nil || v.unchecked || first+int64(len(dst)) < size {
			return err
		}
		return v.storage.Check(ctx)
	}}, nil
}
