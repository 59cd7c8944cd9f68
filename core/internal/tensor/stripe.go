package tensor

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"depickle/core/internal/kernel"
)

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

// widened returns the stripe that holds the view and its neighbours, or nil if it is not narrow.
func (v *view) widened() *view {
	rows, run := v.runs()
	pitch := slices.MinFunc(rows, func(a, b axis) int { return cmp.Compare(a.from, b.from) }).from
	length := min(pitch, stripeSize/(v.size()/run)) / run * run
	if length < narrowness*run {
		return nil
	}
	// Stripes start at fixed columns, so that the order of the views does not matter.
	start := v.offset - v.offset%pitch%length/run*run
	lastRow := start + v.span() - run
	length = min(length, v.storage.Size()-lastRow)
	return &view{storage: v.storage, offset: start, width: v.width, axes: append(slices.Clip(rows), axis{n: length / v.width, from: v.width})}
}

func (s *stripe) holds(v *view) bool {
	rows, run := v.runs()
	ownRows, length := s.runs()
	sameRows := s.storage == v.storage && s.width == v.width && slices.Equal(rows, ownRows)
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
	_, run := v.runs()
	_, length := s.runs()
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
	_, err := wide.read(ctx, s.data)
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
