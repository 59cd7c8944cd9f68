package tensor

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A view picks a tensor's elements out of a storage. Its axes are the
// fewest that describe the same walk, and they and its offset count bytes.
type view struct {
	storage Storage
	offset  int64
	width   int64 // of one element
	axes    []axis

	unchecked    bool // the storage's checksum is left to another reading
	checkedLater bool // made by Transposed, whose result IsTransposed checks
}

// An axis takes n steps of from bytes in the storage.
type axis struct {
	n, from int64
	start   int64 // its first step, in a box that is cut from a view
	to      int64 // the bytes of a step in the target, while the view is being read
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
		switch from, last := strides[i]*width, len(v.axes)-1; {
		case n == 1:
		case last >= 0 && v.axes[last].from == n*from:
			v.axes[last] = axis{n: v.axes[last].n * n, from: from}
		default:
			v.axes = append(v.axes, axis{n: n, from: from})
		}
	}
	return v
}

func (v *view) size() int64 {
	size := v.width
	for _, a := range v.axes {
		size *= a.n
	}
	return size
}

// span returns the distance from its first byte in the storage to its last.
func (v *view) span() int64 {
	span := v.width
	for _, a := range v.axes {
		span += (a.n - 1) * a.from
	}
	return span
}

func (v *view) contiguous() bool {
	return len(v.axes) == 0 || len(v.axes) == 1 && v.axes[0].from == v.width
}

func (v *view) clone() *view {
	other := *v
	other.axes = slices.Clone(v.axes)
	return &other
}

// narrow returns the box that takes at most n steps along an axis, from the first on.
func (v *view) narrow(i int, first, n int64) *view {
	box := v.clone()
	a := &box.axes[i]
	box.offset, a.start, a.n = v.offset+first*a.from, a.start+first, min(n, a.n-first)
	return box
}

// bandSize is how much of a tensor is reordered in memory, and windowSize how
// much of a storage is read at once. Tests shrink them to reach every route.
var bandSize, windowSize int64 = kernel.Band, kernel.Chunk

// boxes cuts the view into boxes of at most limit bytes, in row-major order or in that of the storage.
func (v *view) boxes(limit int64, asStored bool) []*view {
	order := make([]int, len(v.axes)) // from the slowest axis to the fastest
	for i := range order {
		order[i] = i
	}
	if asStored {
		slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(v.axes[b].from, v.axes[a].from) })
	}
	boxes, inner := []*view{v}, v.size()
	for _, i := range order {
		if inner <= limit {
			break
		}
		inner /= v.axes[i].n
		step := max(limit/inner, 1)
		var cut []*view
		for _, box := range boxes {
			for first := int64(0); first < v.axes[i].n; first += step {
				cut = append(cut, box.narrow(i, first, step))
			}
		}
		boxes = cut
	}
	return boxes
}

// route picks the size of the boxes that the view is read in. A transposed matrix
// needs the whole storage for every box, so when that would make more than two
// passes it is not direct: it goes through scratch space.
func (v *view) route() (boxSize int64, direct bool) {
	for _, limit := range []int64{windowSize, bandSize} {
		first, inner := v.clone(), v.size() // The first box stands for all: only the last of a run is smaller.
		for i, a := range v.axes {
			inner /= a.n
			first.axes[i].n = min(a.n, max(limit/inner, 1))
		}
		count := (v.size() + first.size() - 1) / first.size()
		if float64(count)*float64(first.span()) <= 2*float64(max(v.span(), v.size())) {
			return first.size(), true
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

func (v *view) open(s *scope) (io.Reader, error) {
	if size := v.size(); v.contiguous() {
		return &blockReader{size: size, unit: 1, fill: func(dst []byte, offset int64) error {
			if err := v.storage.Fill(s.ctx, dst, v.offset+offset); err != nil || v.unchecked || offset+int64(len(dst)) < size {
				return err
			}
			return v.storage.Check(s.ctx)
		}}, nil
	}
	if wide := v.widened(); wide != nil {
		data, err := neighbours.read(s.ctx, v, wide)
		return bytes.NewReader(data), err
	}
	size, direct := v.route()
	if !direct {
		return v.spill(s)
	}
	return &boxReader{ctx: s.ctx, boxes: v.boxes(size, false), band: s.buffer(size)}, nil
}

type boxReader struct {
	ctx           context.Context
	boxes         []*view
	band, pending []byte
}

func (r *boxReader) Read(p []byte) (int, error) {
	if len(r.pending) == 0 {
		if len(r.boxes) == 0 {
			return 0, io.EOF
		}
		data, err := r.boxes[0].read(r.ctx, r.band)
		if err == nil && len(r.boxes) == 1 {
			err = r.boxes[0].storage.Check(r.ctx)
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

// spill reads the storage once, front to back, and stores each slab of it in
// row-major order. The slabs are then gathered, each read ahead into its share of the band.
func (v *view) spill(s *scope) (io.Reader, error) {
	file, err := s.scratch(v.size())
	if err != nil {
		return nil, err
	}
	dtype := map[int64]DType{1: U8, 2: U16, 4: U32, 8: U64, 16: C128}[v.width]
	slabs, band := v.boxes(bandSize, true), s.buffer(bandSize)
	pieces, share := make([]Piece, len(slabs)), len(band)/len(slabs)
	var end int64
	for i, slab := range slabs {
		data, err := slab.read(s.ctx, band)
		if err != nil {
			return nil, err
		}
		if _, err := file.WriteAt(data, end); err != nil {
			return nil, err
		}
		stored := io.NewSectionReader(file, end, slab.size())
		ahead := &blockReader{size: slab.size(), unit: int64(max(share, 1)), spare: band[i*share:][:share:share], fill: func(dst []byte, _ int64) error {
			_, err := io.ReadFull(stored, dst)
			return err
		}}
		start, shape := slab.place()
		pieces[i], end = Piece{start, newTensor(dtype, shape, func(*scope) (io.Reader, error) { return ahead, nil })}, end+slab.size()
	}
	if err := v.storage.Check(s.ctx); err != nil {
		return nil, err
	}
	_, shape := v.place()
	if v.checkedLater {
		return openGathered(s, dtype, shape, pieces), nil
	}
	return openAudited(s, dtype, shape, pieces, openGathered), nil
}

// place returns where a box lies in the view that it was cut from.
func (v *view) place() (start []int64, shape Shape) {
	for _, a := range v.axes {
		start, shape = append(start, a.start), append(shape, a.n)
	}
	return start, shape
}

// read copies the view into band, in row-major order.
func (v *view) read(ctx context.Context, band []byte) ([]byte, error) {
	box, size := v.clone(), v.width
	for i, a := range slices.Backward(v.axes) {
		box.axes[i].to, size = size, size*a.n
	}
	window := kernel.GetBuffer(min(v.span(), max(windowSize, v.width)))
	defer kernel.PutBuffer(window)
	return band[:size], box.readThrough(ctx, band, window)
}

// readThrough cuts the view until the stretch of the storage that each part needs fits the window.
func (v *view) readThrough(ctx context.Context, dst, window []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	longest := 0
	for i, a := range v.axes {
		if b := v.axes[longest]; (a.n-1)*a.from > (b.n-1)*b.from {
			longest = i
		}
	}
	a, span := v.axes[longest], v.span()
	inner := span - (a.n-1)*a.from
	// Skipping a gap is worth a separate read only when the gap is wide.
	const wideGap = 256 << 10
	sparse := a.n > 1 && a.from-inner > wideGap
	if span <= int64(len(window)) && !sparse {
		if err := v.storage.Fill(ctx, window[:span], v.offset); err != nil {
			return err
		}
		return v.copy(dst, window)
	}
	step := int64(1)
	if !sparse {
		step = max((int64(len(window))-inner)/a.from+1, 1)
	}
	if step > 16 {
		step -= step % 16 // Whole tiles suit the transpose kernel.
	}
	part := v.clone()
	for first := int64(0); first < a.n; first += step {
		part.offset, part.axes[longest].n = v.offset+first*a.from, min(step, a.n-first)
		if err := part.readThrough(ctx, dst[first*a.to:], window); err != nil {
			return err
		}
	}
	return nil
}

// copy picks the view's elements out of src, which starts at its offset.
func (v *view) copy(dst, src []byte) error {
	outer, rows, width := v.axes[:len(v.axes)-1], v.axes[len(v.axes)-1], v.width
	if i := slices.IndexFunc(outer, func(a axis) bool { return a.from == width }); i >= 0 && rows.from >= outer[i].n*width && rows.from != width {
		cols := outer[i]
		return each(slices.Delete(slices.Clone(outer), i, i+1), dst, src, func(dst, src []byte) error {
			kernel.Transpose(dst, int(cols.to), src, int(rows.from), int(rows.n), int(cols.n), int(width))
			// Verification reads a strided source by this same route, so a wrong kernel would vouch for itself.
			if !v.checkedLater && !kernel.EqualTransposed(dst, int(cols.to), src, int(rows.from), int(rows.n), int(cols.n), int(width)) {
				return wrongResult("reordering its elements")
			}
			return nil
		})
	}
	runs, run := v.runs()
	return each(runs, dst, src, func(dst, src []byte) error {
		copy(dst[:run], src)
		return nil
	})
}

// runs splits a view into the axes that lead to each run of neighbouring elements, and the bytes of one.
func (v *view) runs() (axes []axis, run int64) {
	if last := len(v.axes) - 1; v.axes[last].from == v.width {
		return v.axes[:last], v.axes[last].n * v.width
	}
	return v.axes, v.width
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
