package tensor

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"slices"

	"depickle/core/internal/kernel"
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

// A walk visits a block of elements and says where each comes from and goes to.
type walk struct {
	width int64
	axes  []axis

	checkedLater bool
}

// An axis takes n steps, of from bytes in the source and to bytes in the target.
type axis struct{ n, from, to int64 }

func (w walk) size() int64 {
	size := w.width
	for _, a := range w.axes {
		size *= a.n
	}
	return size
}

// span returns the distance from the first source byte to the last.
func (w walk) span() int64 {
	span := w.width
	for _, a := range w.axes {
		span += (a.n - 1) * a.from
	}
	return span
}

// read carries out the walk from a storage, a window at a time.
func (w walk) read(ctx context.Context, dst []byte, storage Storage, offset int64, window []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	longest := 0
	for i, a := range w.axes {
		if b := w.axes[longest]; (a.n-1)*a.from > (b.n-1)*b.from {
			longest = i
		}
	}
	a, span := w.axes[longest], w.span()
	inner := span - (a.n-1)*a.from
	// Skipping a gap is worth a separate read only when the gap is wide.
	const wideGap = 256 << 10
	sparse := a.n > 1 && a.from-inner > wideGap
	if span <= int64(len(window)) && !sparse {
		if err := storage.Fill(ctx, window[:span], offset); err != nil {
			return err
		}
		return w.copy(dst, window)
	}
	step := int64(1)
	if !sparse {
		step = max((int64(len(window))-inner)/a.from+1, 1)
	}
	if step > 16 {
		step -= step % 16 // Whole tiles suit the transpose kernel.
	}
	part := w
	part.axes = slices.Clone(w.axes)
	for first := int64(0); first < a.n; first += step {
		part.axes[longest].n = min(step, a.n-first)
		if err := part.read(ctx, dst[first*a.to:], storage, offset+first*a.from, window); err != nil {
			return err
		}
	}
	return nil
}

// copy carries out the walk in memory.
func (w walk) copy(dst, src []byte) error {
	last := len(w.axes) - 1
	rows := w.axes[last]
	if rows.from == w.width {
		return each(w.axes[:last], dst, src, func(dst, src []byte) error {
			copy(dst[:rows.n*w.width], src)
			return nil
		})
	}
	if i := slices.IndexFunc(w.axes, func(a axis) bool { return a.from == w.width }); i >= 0 && rows.from >= w.axes[i].n*w.width {
		cols := w.axes[i]
		return each(slices.Delete(slices.Clone(w.axes[:last]), i, i+1), dst, src, func(dst, src []byte) error {
			kernel.Transpose(dst, int(cols.to), src, int(rows.from), int(rows.n), int(cols.n), int(w.width))
			return w.confirm(dst, src, rows, cols)
		})
	}
	return each(w.axes, dst, src, func(dst, src []byte) error {
		copy(dst[:w.width], src)
		return nil
	})
}

// confirm checks the transpose kernel by another route. Verification reads a
// strided source through this same walk, so a wrong kernel would vouch for itself.
func (w walk) confirm(dst, src []byte, rows, cols axis) error {
	if w.checkedLater || kernel.EqualTransposed(dst, int(cols.to), src, int(rows.from), int(rows.n), int(cols.n), int(w.width)) {
		return nil
	}
	return wrongResult("reordering its elements")
}

// wrongResult is the error of a derived tensor that fails its own check.
func wrongResult(doing string) error {
	return diag.Errorf("verification-failed", "This is a fault in depickle or in the hardware. Try again, and report it if it recurs.",
		"%s gave a wrong result", doing)
}

func each(axes []axis, dst, src []byte, visit func(dst, src []byte) error) error {
	if len(axes) == 0 {
		return visit(dst, src)
	}
	for i := range axes[0].n {
		if err := each(axes[1:], dst[i*axes[0].to:], src[i*axes[0].from:], visit); err != nil {
			return err
		}
	}
	return nil
}
