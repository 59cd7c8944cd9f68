package tensor

import (
	"cmp"
	"context"
	"io"
	"slices"
	"sync"

	"depickle/core/internal/kernel"
	"depickle/core/source"
)

// spilled is scratch space that holds a view's slabs, and the band that they pass through.
type spilled struct {
	file source.Scratch
	band []byte
}

func (s *spilled) Close() error {
	kernel.PutBuffer(s.band)
	s.band = nil
	return s.file.Close()
}

// spill reads the storage once, front to back, and stores each slab of it in
// row-major order. The slabs are then gathered, each read ahead into its share of the band.
func (v *view) spill(ctx context.Context) (_ io.ReadCloser, err error) {
	file, err := source.CreateScratch(v.size())
	if err != nil {
		return nil, err
	}
	s := &spilled{file: file, band: kernel.GetBuffer(bandSize)}
	defer func() {
		if err != nil {
			_ = s.Close()
		}
	}()

	order := v.axisOrder()
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(v.strides[b], v.strides[a]) })
	dtype := map[int64]DType{1: U8, 2: U16, 4: U32, 8: U64, 16: C128}[v.width]
	slabs := v.boxes(order, bandSize)
	pieces, share := make([]Piece, len(slabs)), len(s.band)/len(slabs)
	var end int64
	for i, slab := range slabs {
		data, err := v.read(ctx, s.band, slab)
		if err != nil {
			return nil, err
		}
		if _, err := file.WriteAt(data, end); err != nil {
			return nil, err
		}
		stored := &readAhead{from: io.NewSectionReader(file, end, int64(len(data))), room: s.band[i*share:][:share]}
		open := func(context.Context) (io.ReadCloser, error) { return io.NopCloser(stored), nil }
		pieces[i], end = Piece{Offset: slab.start, Tensor: New(dtype, slab.shape, open)}, end+int64(len(data))
	}
	if err := v.storage.Check(ctx); err != nil {
		return nil, err
	}
	if v.checkedLater {
		return closeAlso{openGathered(ctx, dtype, v.shape, pieces), s}, nil
	}
	return closeAlso{openAudited(ctx, dtype, v.shape, pieces, openGathered), s}, nil
}

// readAhead is a bufio.Reader in borrowed memory.
type readAhead struct {
	from          io.Reader
	room, pending []byte
}

func (r *readAhead) Read(p []byte) (int, error) {
	if len(r.pending) == 0 {
		if len(p) >= len(r.room) {
			return r.from.Read(p)
		}
		n, err := r.from.Read(r.room)
		if n == 0 {
			return 0, err
		}
		r.pending = r.room[:n]
	}
	n := copy(p, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}

// A column of a matrix lies spread over its whole storage, so reading n columns one by
// one would read the storage n times. So a narrow view is read together with its
// neighbours, which are then served from memory. [Each] clears that before it starts,
// so verification still reads the source afresh.
type stripeCache struct {
	mu      sync.Mutex
	stripes []*stripe // the latest first
}

const (
	maxStripes = 2 // one for each side of a comparison
	narrowness = 8 // how many such views a row has to have room for
)

// stripeSize bounds a stripe. Tests shrink it.
var stripeSize int64 = 16 << 20

// A stripe is the same run of bytes out of every row of a storage.
type stripe struct {
	*view // its last axis is the run
	data  []byte
}

var neighbours stripeCache

func (n *stripeCache) clear() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.keep(0)
}

func (n *stripeCache) keep(count int) {
	for len(n.stripes) > count {
		kernel.PutBuffer(n.stripes[len(n.stripes)-1].data)
		n.stripes = n.stripes[:len(n.stripes)-1]
	}
}

// rows splits a view into its rows and the bytes that it takes of each.
func (v *view) rows() (shape Shape, strides []int64, run int64) {
	if last := len(v.shape) - 1; v.strides[last] == v.width {
		return v.shape[:last], v.strides[:last], v.shape[last] * v.width
	}
	return v.shape, v.strides, v.width
}

// widened returns the stripe that holds the view and its neighbours, or nil if it is not narrow.
func (v *view) widened() *view {
	shape, strides, run := v.rows()
	pitch := slices.Min(strides)
	length := min(pitch, stripeSize/shape.Elements()) / run * run
	if length < narrowness*run {
		return nil
	}
	// Stripes start at fixed columns, so that the order of the views does not matter.
	start := v.offset - v.offset%pitch%length/run*run
	lastRow := start
	for i, count := range shape {
		lastRow += (count - 1) * strides[i]
	}
	length = min(length, v.storage.Size()-lastRow)
	return &view{
		storage: v.storage, offset: start, width: v.width,
		shape: append(slices.Clone(shape), length/v.width), strides: append(slices.Clone(strides), v.width),
	}
}

func (s *stripe) holds(v *view) bool {
	shape, strides, run := v.rows()
	ownShape, ownStrides, length := s.rows()
	sameRows := s.storage == v.storage && s.width == v.width && slices.Equal(shape, ownShape) && slices.Equal(strides, ownStrides)
	return sameRows && s.offset <= v.offset && v.offset+run <= s.offset+length
}

// read returns the bytes of a view that the stripe wide holds.
func (n *stripeCache) read(ctx context.Context, v, wide *view) ([]byte, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	s, err := n.stripeOf(ctx, v, wide)
	if err != nil {
		return nil, err
	}
	_, _, run := v.rows()
	_, _, length := s.rows()
	data, from := make([]byte, v.size()), v.offset-s.offset
	for to := int64(0); to < int64(len(data)); to, from = to+run, from+length {
		copy(data[to:to+run], s.data[from:])
	}
	return data, nil
}

func (n *stripeCache) stripeOf(ctx context.Context, v, wide *view) (*stripe, error) {
	if i := slices.IndexFunc(n.stripes, func(s *stripe) bool { return s.holds(v) }); i >= 0 {
		n.stripes[0], n.stripes[i] = n.stripes[i], n.stripes[0]
		return n.stripes[0], nil
	}
	n.keep(maxStripes - 1)
	s := &stripe{view: wide, data: kernel.GetBuffer(wide.size())}
	_, err := wide.read(ctx, s.data, box{start: make(Shape, len(wide.shape)), shape: wide.shape})
	if err == nil {
		err = wide.storage.Check(ctx)
	}
	if err != nil {
		kernel.PutBuffer(s.data)
		return nil, err
	}
	n.stripes = slices.Insert(n.stripes, 0, s)
	return s, nil
}
