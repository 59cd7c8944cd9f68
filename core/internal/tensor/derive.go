package tensor

import (
	"context"
	"io"
	"math"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
)

// A MapFunc computes a block of one tensor from the same block of another.
// First is the index of the block's first element.
type MapFunc func(dst, src []byte, first int64) error

// Map returns a tensor of t's shape that is computed from t, in blocks that are
// multiples of unit elements (a row, say). Start is called once for each reading,
// so the transform it returns may keep state and buffers.
func (t *Tensor) Map(dtype DType, unit int64, start func(context.Context) (MapFunc, error)) *Tensor {
	return t.MapUnits(dtype, t.shape, unit, unit, start)
}

// MapUnits is [Tensor.Map] to another shape: each in elements of t give out elements of the result.
func (t *Tensor) MapUnits(dtype DType, shape Shape, in, out int64, start func(context.Context) (MapFunc, error)) *Tensor {
	return t.derive(dtype, shape, func(s *scope) (io.Reader, error) {
		transform, err := start(s.ctx)
		if err != nil {
			return nil, err
		}
		reader, err := t.openIn(s)
		if err != nil {
			return nil, err
		}
		inSize, outSize := max(t.dtype.Bytes(in), 1), max(dtype.Bytes(out), 1)
		units := max(kernel.Chunk/max(inSize, outSize), 1)
		block := s.buffer(min(units*inSize, t.Size()))
		return &blockReader{size: dtype.Bytes(shape.Elements()), unit: outSize, most: units * outSize, fill: func(dst []byte, offset int64) error {
			src := block[:int64(len(dst))*inSize/outSize]
			if _, err := io.ReadFull(reader, src); err != nil {
				return err
			}
			return transform(dst, src, offset*8/dtype.Bits())
		}}, nil
	}).madeFrom(t, func(t *Tensor) *Tensor { return t.MapUnits(dtype, shape, in, out, start) })
}

// Cast returns a floating-point tensor as F32, F16 or BF16, rounded as torch rounds.
// Every reading is confirmed by other code than rounds.
func (t *Tensor) Cast(dtype DType) *Tensor { return t.cast(dtype, true) }

func (t *Tensor) cast(dtype DType, checked bool) *Tensor {
	if dtype == t.dtype {
		return t
	}
	to, ok := Formats[dtype]
	if !ok || !t.dtype.IsFloat() {
		return Unreadable(dtype, t.shape, diag.Errorf("bad-dtype", "Choose f32, f16 or bf16.", "%s cannot be cast to %s", t.dtype, dtype))
	}
	cast := t.Map(dtype, 1, func(context.Context) (MapFunc, error) {
		buffer := make([]float32, min(t.Elements(), cachedElements))
		return func(dst, src []byte, _ int64) error {
			for first, values := range t.dtype.Floats(src, buffer) {
				got := dst[first*to.Size():][:len(values)*to.Size()]
				encode(got, values, to)
				if checked && !t.dtype.roundsTo(got, to, src[t.dtype.Bytes(int64(first)):]) {
					return wrongResult("rounding it to " + dtype.Torch())
				}
			}
			return nil
		}, nil
	})
	if checked {
		cast.proofs |= Rounded
	}
	return cast.madeFrom(t, func(t *Tensor) *Tensor { return t.cast(dtype, false) })
}

// encode is a variable so that a test can break it.
var encode = kernel.Narrow

// roundsTo reports whether got is the start of src, rounded.
func (d DType) roundsTo(got []byte, to kernel.Format, src []byte) bool {
	if from, ok := Formats[d]; ok {
		return kernel.IsRounded(got, to, src, from)
	}
	singles := kernel.GetBuffer(int64(4 * len(got) / to.Size()))
	defer kernel.PutBuffer(singles)
	for i := range len(singles) / 4 {
		le.PutUint32(singles[4*i:], math.Float32bits(float32(double(src, i))))
	}
	return kernel.IsRounded(got, to, singles, kernel.F32)
}

// Zeros returns a tensor whose bits are all zero.
func Zeros(dtype DType, shape Shape) *Tensor {
	return newTensor(dtype, shape, func(*scope) (io.Reader, error) {
		return &blockReader{size: dtype.Bytes(shape.Elements()), unit: 1, fill: func(dst []byte, _ int64) error {
			clear(dst)
			return nil
		}}, nil
	})
}
