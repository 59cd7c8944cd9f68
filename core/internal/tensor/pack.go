package tensor

import (
	"context"
	"io"

	"depickle/core/internal/kernel"
)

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
