package lora

import (
	"context"
	"encoding/binary"
	"slices"

	"depickle/core/internal/tensor"
)

// cast is [tensor.Tensor.Cast] with float64 as a further choice, for models that are stored so.
func cast(t *tensor.Tensor, dtype tensor.DType) *tensor.Tensor {
	if dtype != tensor.F64 || t.DType() == tensor.F64 {
		return t.Cast(dtype)
	}
	return t.Map(tensor.F64, 1, func(context.Context) (tensor.MapFunc, error) {
		var values []float64
		return func(dst, src []byte, _ int64) error {
			values = slices.Grow(values[:0], len(dst)/8)[:len(dst)/8]
			t.DType().Decode(values, src)
			_, err := binary.Encode(dst, binary.LittleEndian, values)
			return err
		}, nil
	})
}

func castable(dtype tensor.DType) bool { return dtype.IsFloat() && dtype != tensor.F64 }
