package export

import (
	"cmp"
	"context"
	"io"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
)

// hasChecksum reports whether the CRC-32 that the source records for the item can be worked out from the output alone.
func (it item) hasChecksum() bool {
	if it.Verify != nil || it.Transform != nil || it.rounded.Checksum() == 0 {
		return false
	}
	return !it.Transpose || it.Size() <= kernel.Band && !it.hasSeparateTwin()
}

// verifyChecksum shows an untransposed tensor's bytes to scan.
func (p *Plan) verifyChecksum(ctx context.Context, it item, written *tensor.Tensor, scan func([]byte)) (err error) {
	var crc uint32
	if it.Transpose {
		crc, err = checksumOfTranspose(ctx, written)
	} else {
		err = p.streamBeside(ctx, it, func(chunks [][]byte) error {
			scan(chunks[0])
			crc = kernel.CRC32(crc, chunks[0])
			return nil
		}, written)
	}
	if err != nil || crc == it.Checksum() {
		return err
	}
	// Reading the source tells whether it is the one that is damaged.
	err = tensor.Stream(tensor.WithoutProgress(ctx), 1, func(int64, [][]byte) error { return nil }, it.Tensor)
	return cmp.Or(err, errDiffers)
}

// checksumOfTranspose returns the CRC-32 that a matrix would have if it were transposed back. It shares
// no banding with [tensor.Tensor.Transposed], and other code confirms each step of the kernel that they share.
func checksumOfTranspose(ctx context.Context, t *tensor.Tensor) (crc uint32, err error) {
	reader, err := t.Open(ctx)
	if err != nil {
		return 0, err
	}
	defer reader.Close()
	matrix := kernel.GetBuffer(t.Size())
	defer kernel.PutBuffer(matrix)
	if _, err := io.ReadFull(reader, matrix); err != nil {
		return 0, err
	}
	rows, cols, width := int(t.Shape()[0]), int(t.Shape()[1]), int(t.DType().Bytes(1))
	const stripBytes = 256 // of each row: whole cache lines, and few enough for a strip to stay in the cache
	step := max(min(stripBytes, kernel.Chunk/rows)/width, 1)
	strip := kernel.GetBuffer(int64(step * rows * width))
	defer kernel.PutBuffer(strip)
	for left := 0; left < cols; left += step {
		count := min(step, cols-left)
		columns, turned := matrix[left*width:], strip[:count*rows*width]
		kernel.Transpose(turned, rows*width, columns, cols*width, rows, count, width)
		if !kernel.EqualTransposed(turned, rows*width, columns, cols*width, rows, count, width) {
			return 0, Failure("transposing it back gave a wrong result")
		}
		crc = kernel.CRC32(crc, turned)
	}
	tensor.AddProgress(ctx, t.Size())
	return crc, ctx.Err()
}
