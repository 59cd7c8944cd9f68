package tensor

import (
	"slices"
	"testing"
)

func TestOriginals(t *testing.T) {
	storage, columns := columnsOf(2, 2, 1)
	other, derived := FromBytes(U8, Shape{1}, []byte{1}), columns[0].Reinterpret(F32, Shape{2})
	again := func(offset int64) *Tensor { return View(U32, Shape{2, 1}, storage, offset, []int64{2, 1}) }
	var tensors []Named
	for _, each := range []*Tensor{columns[0], other, columns[1], again(0), derived, again(1), derived, other} {
		tensors = append(tensors, Named{Tensor: each})
	}
	if got, want := Originals(tensors), []int{0, 1, 2, 0, 4, 2, 4, 1}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
