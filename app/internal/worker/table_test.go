package worker

import (
	"slices"
	"testing"

	"depickle/core"
)

func TestArrange(t *testing.T) {
	tensors := []core.TensorInfo{
		{Path: "h.10.weight", DType: core.F32, Shape: core.Shape{2, 8}, Bytes: 64},
		{Path: "h.2.Weight", DType: core.BF16, Shape: core.Shape{10}, Bytes: 20, Problem: "NaN"},
		{Path: "h.19.bias", DType: core.F16, Shape: core.Shape{2, 8}, Bytes: 32},
		{Path: "head", DType: core.F32, Shape: core.Shape{2, 8}, Bytes: 64, TiedTo: "h.10.weight"},
	}
	for order, want := range map[Order][]int{
		{}:                                 {0, 1, 2, 3},
		{Column: ByName}:                   {1, 0, 2, 3},
		{Column: BySize, Descending: true}: {0, 3, 2, 1},
		{Column: ByDType}:                  {1, 2, 0, 3},
		{Column: ByShape}:                  {1, 0, 2, 3},
		{Column: ByNote, Descending: true}: {1, 3, 0, 2},
		{Search: "WEIGHT"}:                 {0, 1},
		{Search: "10"}:                     {0},
		{Search: "[10]"}:                   {1},
		{Search: "[2, 8] bias"}:            {2},
		{Search: "f16"}:                    {2},
		{Search: "float32 tied"}:           {3},
		{Search: "nothing"}:                nil,
	} {
		if got := arrange(tensors, order); !slices.Equal(got, want) {
			t.Errorf("%+v gives rows %v, want %v", order, got, want)
		}
	}
}
