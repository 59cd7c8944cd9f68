package tensor

import (
	"context"
	"encoding/binary"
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
	return t.derive(dtype, t.shape, func(ctx context.Context) (io.ReadCloser, error) {
		transform, err := start(ctx)
		if err != nil {
			return nil, err
		}
		reader, err := t.Open(ctx)
		if err != nil {
			return nil, err
		}
		most := chunkElements(unit, dtype, t.dtype)
		block := kernel.GetBuffer(t.dtype.Bytes(min(most, t.Elements())))
		return &blockReader{
			dtype: dtype, total: t.Elements(), unit: unit, most: most,
			fill: func(dst []byte, first int64) error {
				src := block[:t.dtype.Bytes(int64(len(dst))*8/dtype.Bits())]
				if _, err := io.ReadFull(reader, src); err != nil {
					return err
				}
				return transform(dst, src, first)
			},
			close: func() error {
				kernel.PutBuffer(block)
				return reader.Close()
			},
		}, nil
	}).madeFrom(t, func(t *Tensor) *Tensor { return t.Map(dtype, unit, start) })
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
		values := make([]float32, min(t.Elements(), cachedElements))
		return func(dst, src []byte, _ int64) error {
			for len(dst) > 0 {
				block := values[:min(len(values), len(dst)/to.Size())]
				t.dtype.widen(block, src)
				encode(dst[:len(block)*to.Size()], block, to)
				if checked && !t.dtype.roundsTo(dst[:len(block)*to.Size()], to, src) {
					return wrongResult("rounding it to " + dtype.Torch())
				}
				dst, src = dst[len(block)*to.Size():], src[t.dtype.Bytes(int64(len(block))):]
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

// cachedElements is how many elements are decoded at a time: few enough to stay in the cache.
const cachedElements = 8 << 10

// widen decodes floats as float32, which is also torch's way from F64 to a 16-bit type.
func (d DType) widen(dst []float32, src []byte) {
	if format, ok := Formats[d]; ok {
		kernel.Widen(dst, src[:len(dst)*format.Size()], format)
		return
	}
	for i := range dst {
		dst[i] = float32(math.Float64frombits(binary.LittleEndian.Uint64(src[8*i:])))
	}
}

// Zeros returns a tensor whose bits are all zero.
func Zeros(dtype DType, shape Shape) *Tensor {
	return New(dtype, shape, func(context.Context) (io.ReadCloser, error) {
		return &blockReader{dtype: U8, total: dtype.Bytes(shape.Elements()), unit: 1, most: kernel.Chunk, fill: func(dst []byte, _ int64) error {
			clear(dst)
			return nil
		}}, nil
	})
}

// Pack returns a tensor of bytes, size of them for each block of t's elements. Start is called
// once for each reading, and the function that it returns is given whole blocks.
func (t *Tensor) Pack(block, size int64, start func() func(dst, src []byte) error) *Tensor {
	blocks := t.Elements() / block
	return t.derive(U8, Shape{blocks, size}, func(ctx context.Context) (io.ReadCloser, error) {
		reader, err := t.Open(ctx)
		if err != nil {
			return nil, err
		}
		pack, most := start(), chunkElements(block, t.dtype)
		buffer := kernel.GetBuffer(t.dtype.Bytes(min(most, t.Elements())))
		return &blockReader{
			dtype: U8, total: blocks * size, unit: size, most: most / block * size,
			fill: func(dst []byte, _ int64) error {
				src := buffer[:t.dtype.Bytes(int64(len(dst))/size*block)]
				if _, err := io.ReadFull(reader, src); err != nil {
					return err
				}
				return pack(dst, src)
			},
			close: func() error {
				kernel.PutBuffer(buffer)
				return reader.Close()
			},
		}, nil
	}).madeFrom(t, func(other *Tensor) *Tensor { return other.Pack(block, size, start) })
}

// Floats decodes floating-point elements as float32, and calls visit with as many at a time as fit the buffer.
func (d DType) Floats(src []byte, buffer []float32, visit func(values []float32) error) error {
	for size := int(d.Bytes(1)); len(src) > 0; {
		values := buffer[:min(len(buffer), len(src)/size)]
		d.widen(values, src)
		if err := visit(values); err != nil {
			return err
		}
		src = src[len(values)*size:]
	}
	return nil
}
