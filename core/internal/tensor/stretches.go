package tensor

import (
	"cmp"
	"io"
	"slices"

	"depickle/internal/loan"
)

func init() {
	loan.Stretches = func(t any) []loan.Stretch { return t.(*Tensor).stretches() }
}

func (s *fileStorage) File() io.ReaderAt     { return s.file }
func (s *fileStorage) Start() (int64, error) { return s.offset, nil }

func (t *Tensor) stretches() (all []loan.Stretch) {
	if t.err != nil {
		return nil
	}
	if t.view != nil {
		lender, ok := t.view.storage.(loan.Lender)
		if !ok || lender.File() == nil || !t.view.contiguous() {
			return nil
		}
		return []loan.Stretch{{Lender: lender, Offset: t.view.offset, Size: t.Size()}}
	}
	for _, part := range t.parts {
		some := part.stretches()
		if some == nil {
			return nil
		}
		all = append(all, some...)
	}
	return all
}

// stacked returns the pieces in order if each is a run of the whole's rows, and otherwise nil.
func stacked(whole Shape, pieces []Piece) (parts []*Tensor) {
	if len(whole) == 0 {
		return nil
	}
	pieces = slices.DeleteFunc(slices.Clone(pieces), func(p Piece) bool { return p.Tensor.Size() == 0 })
	slices.SortFunc(pieces, func(a, b Piece) int { return cmp.Compare(a.Offset[0], b.Offset[0]) })
	for _, piece := range pieces {
		if !slices.Equal(piece.Tensor.shape[1:], whole[1:]) {
			return nil
		}
		parts = append(parts, piece.Tensor)
	}
	return parts
}
