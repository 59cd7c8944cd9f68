package tensor

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"depickle/core/internal/kernel"
)

// Stream is the one loop that tensor bytes pass through. It reads tensors of
// equally many elements side by side and calls visit with a chunk of each, which
// is valid during that call. Chunks start at element first and hold a multiple of
// unit elements. The first tensor's bytes count as progress.
func Stream(ctx context.Context, unit int64, visit func(first int64, chunks [][]byte) error, tensors ...*Tensor) error {
	total, dtypes := tensors[0].Elements(), make([]DType, len(tensors))
	readers := make([]io.Reader, len(tensors))
	for i, t := range tensors {
		reader, err := t.Open(ctx)
		if err != nil {
			return err
		}
		defer reader.Close()
		if t.Elements() != total {
			return fmt.Errorf("tensors of shapes %s and %s cannot be read side by side", tensors[0].shape, t.shape)
		}
		readers[i], dtypes[i] = reader, t.dtype
	}
	step, chunks := chunkElements(max(unit, 1), dtypes...), make([][]byte, len(tensors))
	for i, dtype := range dtypes {
		chunks[i] = kernel.GetBuffer(dtype.Bytes(min(step, total)))
		defer kernel.PutBuffer(chunks[i])
	}
	for first := int64(0); first < total; first += step {
		if err := ctx.Err(); err != nil {
			return err
		}
		for i, reader := range readers {
			chunks[i] = chunks[i][:dtypes[i].Bytes(min(step, total-first))]
			if _, err := io.ReadFull(reader, chunks[i]); err != nil {
				return err
			}
		}
		if err := visit(first, chunks); err != nil {
			return err
		}
		AddProgress(ctx, int64(len(chunks[0])))
	}
	return nil
}

// Each calls do for every tensor, several at a time but starting in order, and
// stops at the first error. Under wasm they go one by one, which keeps the browser reading ahead.
// Tensors that are reordered in memory take turns, so that memory stays flat.
func Each(ctx context.Context, tensors []*Tensor, do func(ctx context.Context, i int) error) error {
	neighbours.clear()
	defer neighbours.clear()
	bands := semaphore.NewWeighted(kernel.Bands)
	group, ctx := errgroup.WithContext(ctx)
	run := func(i int) error {
		if tensors[i].band <= kernel.Chunk {
			return do(ctx, i)
		}
		weight := min((tensors[i].band+kernel.Band-1)/kernel.Band, kernel.Bands)
		if err := bands.Acquire(ctx, weight); err != nil {
			return err
		}
		defer bands.Release(weight)
		return do(ctx, i)
	}
	var next atomic.Int64
	for range min(runtime.GOMAXPROCS(0), 4) {
		group.Go(func() error {
			for i := int(next.Add(1)) - 1; i < len(tensors); i = int(next.Add(1)) - 1 {
				if err := ctx.Err(); err != nil {
					return err
				}
				if err := run(i); err != nil {
					return err
				}
			}
			return nil
		})
	}
	return group.Wait()
}

// Equal reports whether two tensors have the same dtype, shape and bits. It stops
// at the first difference.
func (t *Tensor) Equal(ctx context.Context, other *Tensor) (bool, error) {
	if t.dtype != other.dtype || !slices.Equal(t.shape, other.shape) {
		return false, nil
	}
	differs := errors.New("differs")
	err := Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		if !kernel.Equal(chunks[0], chunks[1]) {
			return differs
		}
		return nil
	}, t, other)
	if errors.Is(err, differs) {
		return false, nil
	}
	return err == nil, err
}

// SHA256 returns the hash of the tensor's bytes, in hexadecimal.
func (t *Tensor) SHA256(ctx context.Context) (string, error) {
	hash := sha256.New()
	err := Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		_, err := hash.Write(chunks[0])
		return err
	}, t)
	return hex.EncodeToString(hash.Sum(nil)), err
}

// Head returns the tensor's first bytes, at most size of them.
func (t *Tensor) Head(ctx context.Context, size int64) ([]byte, error) {
	data := make([]byte, min(size, t.Size()))
	return data, t.readInto(ctx, data)
}

// readInto fills p from the start of the tensor.
func (t *Tensor) readInto(ctx context.Context, p []byte) error {
	reader, err := t.Open(ctx)
	if err != nil {
		return err
	}
	defer reader.Close()
	for chunk := range slices.Chunk(p, kernel.Chunk) {
		if err := ctx.Err(); err != nil {
			return err
		}
		if _, err := io.ReadFull(reader, chunk); err != nil {
			return err
		}
	}
	return nil
}
