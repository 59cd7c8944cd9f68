package assemble

import (
	"context"
	"errors"
	"fmt"
	"io"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// firstCopy returns the first of the copies of one block. Reading it compares the
// others with it and warns of the first that differs. Errors name their file.
func firstCopy(path string, copies []piece) *tensor.Tensor {
	kept := copies[0].Tensor
	return tensor.New(kept.DType(), kept.Shape(), func(ctx context.Context) (io.ReadCloser, error) {
		r := &copyReader{ctx: ctx, path: path, copies: copies}
		for i, c := range copies {
			reader, err := c.Tensor.Open(ctx)
			if err != nil {
				return nil, errors.Join(r.blame(i, err), r.Close())
			}
			r.readers = append(r.readers, reader)
		}
		return r, nil
	})
}

func copiesDiffer(path, kept, other string) diag.Diagnostic {
	return diag.Diagnostic{
		Severity: diag.Warning, Code: "copies-differ", Path: path,
		Message: fmt.Sprintf("The copies in %s and %s differ. The first is used.", kept, other),
		Fix: "That is normal for what each rank keeps for itself, such as RNG state or BatchNorm statistics. " +
			"For a weight or a step count, the ranks drifted apart or the files come from different saves.",
	}
}

// A copyReader reads the first copy and keeps the others in step with it.
type copyReader struct {
	ctx     context.Context
	path    string
	copies  []piece
	readers []io.ReadCloser
	differ  bool
}

func (r *copyReader) Read(p []byte) (int, error) {
	n, err := r.readers[0].Read(p[:min(len(p), kernel.Chunk)])
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, r.blame(0, err)
	}
	if len(r.readers) == 1 {
		return n, err
	}
	other := kernel.GetBuffer(int64(n))
	defer kernel.PutBuffer(other)
	for i := 1; i < len(r.readers); i++ {
		// A copy that differs is still read to its end, where its checksum may show why.
		if _, err := io.ReadFull(r.readers[i], other); err != nil {
			return 0, r.blame(i, err)
		}
		if !r.differ && !kernel.Equal(p[:n], other) {
			r.differ = true
			diag.Raise(r.ctx, copiesDiffer(r.path, r.copies[0].file, r.copies[i].file))
		}
	}
	return n, err
}

func (r *copyReader) blame(i int, err error) error {
	return fmt.Errorf("in %s: %w", r.copies[i].file, err)
}

func (r *copyReader) Close() (err error) {
	for _, reader := range r.readers {
		err = errors.Join(err, reader.Close())
	}
	return err
}
