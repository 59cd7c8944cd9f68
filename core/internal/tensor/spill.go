package tensor

import (
	"cmp"
	"context"
	"io"
	"slices"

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
