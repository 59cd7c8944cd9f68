package tensor

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"depickle/core/internal/kernel"
)

// Stream is the one loop that tensor bytes pass through. It reads tensors of
// equally many elements side by side and calls visit with a chunk of each, which
// is valid during that call. Chunks start at element first and hold a multiple of
// unit elements. The first tensor's bytes count as progress.
func Stream(ctx context.Context, unit int64, visit func(first int64, chunks [][]byte) error, tensors ...*Tensor) error {
	s := &scope{ctx: ctx}
	defer s.Close()
	readers, err := s.openAll(tensors)
	if err != nil {
		return err
	}
	total, bits := tensors[0].Elements(), int64(8)
	for _, t := range tensors {
		if t.Elements() != total {
			return fmt.Errorf("tensors of shapes %s and %s cannot be read side by side", tensors[0].shape, t.shape)
		}
		bits = max(bits, t.dtype.Bits())
	}
	step, chunks := wholeUnits(kernel.Chunk*8/bits, max(unit, 1)), make([][]byte, len(tensors))
	for i, t := range tensors {
		chunks[i] = s.buffer(t.dtype.Bytes(min(step, total)))
	}
	for first := int64(0); first < total; first += step {
		if err := ctx.Err(); err != nil {
			return err
		}
		for i, reader := range readers {
			chunks[i] = chunks[i][:tensors[i].dtype.Bytes(min(step, total-first))]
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

// wholeUnits rounds n down to a multiple of unit, but to no less than one unit.
func wholeUnits(n, unit int64) int64 { return max(n/unit, 1) * unit }

// Each calls do for every tensor, several at a time but starting in order. After an error it starts no more,
// and returns that of the earliest tensor. Under wasm they go one by one, which keeps the browser reading ahead.
// Tensors that are reordered in memory take turns, so that memory stays flat.
func Each(ctx context.Context, tensors []*Tensor, do func(ctx context.Context, i int) error) error {
	neighbours.clear()
	defer neighbours.clear()
	bands := semaphore.NewWeighted(kernel.Bands)
	run := func(i int) error {
		if err := ctx.Err(); err != nil {
			return err
		}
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
	var workers sync.WaitGroup
	errs := make([]error, len(tensors))
	for range min(runtime.GOMAXPROCS(0), 4) {
		workers.Go(func() {
			for i := int(next.Add(1)) - 1; i < len(tensors); i = int(next.Add(1)) - 1 {
				if errs[i] = run(i); errs[i] != nil {
					next.Store(int64(len(tensors)))
				}
			}
		})
	}
	workers.Wait()
	return cmp.Or(errs...)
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
	return data, t.ReadInto(WithoutProgress(ctx), data)
}

// ReadInto fills p from the start of the tensor, without the copy that a [Stream] would make. It counts as progress.
func (t *Tensor) ReadInto(ctx context.Context, p []byte) error {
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
		AddProgress(ctx, int64(len(chunk)))
	}
	return nil
}

// A job's progress goes from the streaming loop to whoever
// started the job, through the context.

// A Progress says how many bytes of the current stage are done.
type Progress struct {
	Stage       string // "Writing", "Verifying", ...
	Done, Total int64
}

type progressKey struct{}

type meter struct {
	sync.Mutex
	Progress
	listen func(Progress)
}

// WithProgress returns a context whose jobs report to listen, one call at a time and
// once per chunk, so listen has to be quick.
func WithProgress(ctx context.Context, listen func(Progress)) context.Context {
	return context.WithValue(ctx, progressKey{}, &meter{listen: listen})
}

// WithoutProgress returns a context for side reads that the stage's total does not count.
func WithoutProgress(ctx context.Context) context.Context {
	return context.WithValue(ctx, progressKey{}, nil)
}

// StartStage begins a stage of total bytes.
func StartStage(ctx context.Context, stage string, total int64) {
	reportProgress(ctx, func(u *Progress) { *u = Progress{Stage: stage, Total: total} })
}

// AddProgress counts n more bytes as done.
func AddProgress(ctx context.Context, n int64) {
	reportProgress(ctx, func(u *Progress) { u.Done = min(u.Done+n, u.Total) })
}

func reportProgress(ctx context.Context, change func(*Progress)) {
	m, ok := ctx.Value(progressKey{}).(*meter)
	if !ok {
		return
	}
	m.Lock()
	defer m.Unlock()
	change(&m.Progress)
	m.listen(m.Progress)
}

// AsStage returns a context whose stages are all reported under one name.
func AsStage(ctx context.Context, stage string) context.Context {
	return WithProgress(ctx, func(inner Progress) {
		reportProgress(ctx, func(u *Progress) { *u = Progress{Stage: stage, Done: inner.Done, Total: inner.Total} })
	})
}
