package tensor

import (
	"io"
	"slices"

	"depickle/core/internal/kernel"
)

// A gathering reads the tensor that pieces make up. For each block it takes from them only what that block holds.
type gathering func(s *scope, dtype DType, shape Shape, pieces []Piece) *blockReader

// An audit confirms a gathering from outside. It keeps what each piece gave for a block, then goes
// through the block in order, and asks whose turn it is. The gatherer goes by piece and divides
// to find places; this goes by place and only counts, so the two have no mistake in common.
type audit struct {
	given   []byte              // by all pieces, for this block
	waiting map[int64]*follower // by the byte of the whole at which each goes on
}

func openAudited(s *scope, dtype DType, shape Shape, pieces []Piece, gather gathering) io.Reader {
	a := &audit{given: s.buffer(min(dtype.Bytes(shape.Elements()), kernel.Chunk))[:0], waiting: map[int64]*follower{}}
	var watched []Piece
	for _, piece := range pieces {
		if piece.Tensor.Size() > 0 {
			f := newFollower(piece, shape)
			a.waiting[f.at] = f
			watched = append(watched, Piece{Offset: piece.Offset, Tensor: a.watch(piece.Tensor, f)})
		}
	}
	reader := gather(s, dtype, shape, watched)
	fill := reader.fill
	reader.fill = func(dst []byte, offset int64) error {
		a.given = a.given[:0]
		if err := fill(dst, offset); err != nil {
			return err
		}
		if !a.confirm(dst, offset) {
			return wrongResult("joining its pieces")
		}
		return nil
	}
	return reader
}

// watch relies on a piece giving its share of a block in one go. If it did not, the audit would fail.
func (a *audit) watch(t *Tensor, f *follower) *Tensor {
	return t.derive(t.dtype, t.shape, func(s *scope) (io.Reader, error) {
		reader, err := t.openIn(s)
		return &blockReader{size: t.Size(), unit: 1, fill: func(dst []byte, _ int64) error {
			_, err := io.ReadFull(reader, dst)
			a.given = append(a.given, dst...)
			f.unseen = a.given[max(len(a.given)-len(dst)-len(f.unseen), 0):]
			return err
		}}, err
	})
}

func (a *audit) confirm(block []byte, at int64) bool {
	if len(a.given) != len(block) {
		return false
	}
	for len(block) > 0 {
		f := a.waiting[at]
		if f == nil {
			return false
		}
		n := min(f.left, int64(len(block)))
		if int64(len(f.unseen)) < n || !kernel.Equal(block[:n], f.unseen[:n]) {
			return false
		}
		delete(a.waiting, at)
		block, f.unseen, at = block[n:], f.unseen[n:], at+n
		if f.advance(n) {
			a.waiting[f.at] = f
		}
	}
	return true
}

// A follower counts its way through the places of one piece, a line at a time.
type follower struct {
	at, left int64 // the next byte of the whole that is the piece's, and how many follow it without a gap
	line     int64
	wheels   []wheel // as in an odometer, the fastest first
	unseen   []byte  // what the piece gave and the audit has yet to meet
}

type wheel struct{ position, positions, step int64 }

func newFollower(piece Piece, whole Shape) *follower {
	step := piece.Tensor.dtype.Bytes(1)
	f := &follower{line: step}
	for dim := range slices.Backward(whole) {
		n := piece.Tensor.shape[dim]
		if f.line == step {
			f.line *= n
		} else {
			f.wheels = append(f.wheels, wheel{positions: n, step: step})
		}
		f.at += piece.Offset[dim] * step
		step *= whole[dim]
	}
	f.left = f.line
	return f
}

// advance passes n bytes of the current line, and reports whether the piece has more.
func (f *follower) advance(n int64) bool {
	f.at, f.left = f.at+n, f.left-n
	if f.left > 0 {
		return true
	}
	f.at, f.left = f.at-f.line, f.line
	for i := range f.wheels {
		w := &f.wheels[i]
		w.position, f.at = w.position+1, f.at+w.step
		if w.position < w.positions {
			return true
		}
		w.position, f.at = 0, f.at-w.positions*w.step
	}
	return false
}
