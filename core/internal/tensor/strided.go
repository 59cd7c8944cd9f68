package tensor

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"

	"depickle/core/internal/kernel"
)

// bandSize is how much of a tensor is reordered in memory, and windowSize how
// much of a storage is read at once. Tests shrink them to reach every route.
var bandSize, windowSize int64 = kernel.Band, kernel.Chunk

// A box is a block of a view's index space.
type box struct{ start, shape Shape }

// boxes cuts the view into boxes of at most limit bytes. The axes in order run
// from the slowest to the fastest.
func (v *view) boxes(order []int, limit int64) []box {
	boxes := []box{{start: make(Shape, len(v.shape)), shape: v.shape}}
	inner := v.size()
	for _, axis := range order {
		if inner <= limit {
			break
		}
		inner /= v.shape[axis]
		step := max(limit/inner, 1)
		var cut []box
		for _, whole := range boxes {
			for from := int64(0); from < v.shape[axis]; from += step {
				part := box{start: slices.Clone(whole.start), shape: slices.Clone(whole.shape)}
				part.start[axis], part.shape[axis] = from, min(step, v.shape[axis]-from)
				cut = append(cut, part)
			}
		}
		boxes = cut
	}
	return boxes
}

func (v *view) axisOrder() []int {
	order := make([]int, len(v.shape))
	for i := range order {
		order[i] = i
	}
	return order
}

// locate returns the box as a walk through the storage into a compact buffer.
func (v *view) locate(b box) (offset int64, w walk) {
	offset, w = v.offset, walk{width: v.width, checkedLater: v.checkedLater}
	for i, compact := range b.shape.strides() {
		offset += b.start[i] * v.strides[i]
		w.axes = append(w.axes, axis{n: b.shape[i], from: v.strides[i], to: compact * v.width})
	}
	return offset, w
}

// route picks the size of the boxes that the view is read in. A transposed matrix
// needs the whole storage for every box, so when that would make more than two
// passes it is not direct: it goes through scratch space.
func (v *view) route() (boxSize int64, direct bool) {
	_, whole := v.locate(box{start: make(Shape, len(v.shape)), shape: v.shape})
	for _, limit := range []int64{windowSize, bandSize} {
		// The first box stands for all: only the last of a run is smaller.
		first := box{start: make(Shape, len(v.shape)), shape: slices.Clone(v.shape)}
		for axis, stride := range v.shape.strides() {
			first.shape[axis] = min(v.shape[axis], max(limit/(stride*v.width), 1))
		}
		_, w := v.locate(first)
		count := (v.size() + w.size() - 1) / w.size()
		if float64(count)*float64(w.span()) <= 2*float64(max(whole.span(), v.size())) {
			return w.size(), true
		}
	}
	return bandSize, false
}

func (v *view) band() int64 {
	if v.contiguous() {
		return 0
	}
	size, _ := v.route()
	return size
}

func (v *view) openStrided(ctx context.Context) (io.ReadCloser, error) {
	if wide := v.widened(); wide != nil {
		data, err := neighbours.read(ctx, v, wide)
		return io.NopCloser(bytes.NewReader(data)), err
	}
	size, direct := v.route()
	if !direct {
		return v.spill(ctx)
	}
	return &boxReader{ctx: ctx, view: v, boxes: v.boxes(v.axisOrder(), size), band: kernel.GetBuffer(size)}, nil
}

// read copies one box into band, in row-major order.
func (v *view) read(ctx context.Context, band []byte, b box) ([]byte, error) {
	offset, w := v.locate(b)
	window := kernel.GetBuffer(min(w.span(), max(windowSize, v.width)))
	defer kernel.PutBuffer(window)
	return band[:w.size()], w.read(ctx, band, v.storage, offset, window)
}

type boxReader struct {
	ctx     context.Context
	view    *view
	boxes   []box
	band    []byte
	pending []byte
}

func (r *boxReader) Read(p []byte) (int, error) {
	if len(r.pending) == 0 {
		if len(r.boxes) == 0 {
			return 0, io.EOF
		}
		data, err := r.view.read(r.ctx, r.band, r.boxes[0])
		if err == nil && len(r.boxes) == 1 {
			err = r.view.storage.Check(r.ctx)
		}
		if err != nil {
			return 0, err
		}
		r.pending, r.boxes = data, r.boxes[1:]
	}
	n := copy(p, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}

func (r *boxReader) Close() error {
	kernel.PutBuffer(r.band)
	*r = boxReader{}
	return nil
}

// closeAlso is a reader that owns one more thing to close.
type closeAlso struct {
	io.ReadCloser
	other io.Closer
}

func (c closeAlso) Close() error { return errors.Join(c.ReadCloser.Close(), c.other.Close()) }
