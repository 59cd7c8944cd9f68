package assemble

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// firstCopy returns the first of the copies of one block. Reading it compares the
// others with it and warns of the first that differs. Errors name their file.
func firstCopy(path string, copies []piece, log *readingLog) *tensor.Tensor {
	kept := copies[0].Tensor
	return tensor.New(kept.DType(), kept.Shape(), func(ctx context.Context) (io.ReadCloser, error) {
		r := &copyReader{log: log, path: path, copies: copies}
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
	return diag.Warnf("copies-differ", "That is normal for what each rank keeps for itself, such as RNG state or BatchNorm statistics.",
		"The copies in %s and %s differ. The first is used.", kept, other).At(path)
}

// differingCopies returns the files of two pieces that lie in one place and record different checksums.
func differingCopies(pieces []piece) (first, other string, differ bool) {
	for _, copies := range byPlace(pieces) {
		sum := copies[0].Tensor.Checksum()
		for _, c := range copies[1:] {
			if own := c.Tensor.Checksum(); sum != 0 && own != 0 && own != sum {
				return copies[0].file, c.file, true
			}
		}
	}
	return "", "", false
}

// byPlace groups the pieces that are copies of each other, and leaves out those without elements.
func byPlace(pieces []piece) [][]piece {
	var key []byte
	filled := lists.Where(pieces, func(p piece) bool { return p.Tensor.Elements() > 0 })
	return lists.GroupBy(filled, func(p piece) string {
		key = key[:0]
		for _, n := range slices.Concat(p.Offset, p.Tensor.Shape()) {
			key = binary.AppendVarint(key, n)
		}
		return string(key)
	})
}

// A copyReader reads the first copy and keeps the others in step with it.
type copyReader struct {
	log     *readingLog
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
			r.log.add(copiesDiffer(r.path, r.copies[0].file, r.copies[i].file))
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
