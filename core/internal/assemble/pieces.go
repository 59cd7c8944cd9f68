package assemble

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

const (
	fixOneSave = "Give all the files of one save, and no others."
	fixDamaged = "The checkpoint is damaged or was not written by PyTorch. Get it again from its source."
	fixInTorch = "Load it in PyTorch and save the full tensors, for example with " +
		"get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))."
)

// A piece is a block of a tensor as one file holds it.
type piece struct {
	tensor.Piece
	file string
}

// assemble returns the tensor at path that the pieces make up. Pieces in the same
// place are copies, of which the first is kept.
func assemble(path string, dtype tensor.DType, shape tensor.Shape, pieces []piece, log *readingLog) *tensor.Tensor {
	if whole := tensor.Unreadable(dtype, shape, nil); whole.Err() != nil {
		return whole
	}
	for _, p := range pieces {
		if err := p.check(dtype, shape); err != nil {
			return tensor.Unreadable(dtype, shape, err)
		}
	}
	places := byPlace(pieces)
	distinct := make([]tensor.Piece, len(places))
	for i, copies := range places {
		distinct[i] = tensor.Piece{Offset: copies[0].Offset, Tensor: firstCopy(path, copies, log)}
	}
	if err := proveCover(shape, distinct); err != nil {
		return tensor.Unreadable(dtype, shape, err)
	}
	if len(distinct) == 1 {
		return distinct[0].Tensor
	}
	return tensor.Gather(dtype, shape, distinct)
}

// check makes sure that the piece can be read and lies inside the tensor.
func (p piece) check(dtype tensor.DType, shape tensor.Shape) error {
	size := p.Tensor.Shape()
	if err := p.Tensor.Err(); err != nil || size.Elements() == 0 {
		return err
	}
	fits := p.Tensor.DType() == dtype && len(size) == len(shape) && len(p.Offset) == len(shape)
	for i := 0; fits && i < len(shape); i++ {
		fits = p.Offset[i] >= 0 && p.Offset[i] <= shape[i]-size[i]
	}
	if !fits {
		return diag.Errorf("bad-pieces", fixOneSave, "the %s %s shard in %s at %s does not fit a %s tensor of shape %s",
			p.Tensor.DType(), size, p.file, tensor.Shape(p.Offset), dtype, shape)
	}
	return nil
}

// maxSplit bounds the dimensions along which one tensor is cut, since a piece has 2^n corners.
const maxSplit = 6

// A corner is a position along the dimensions that are cut.
type corner [maxSplit]int64

// proveCover shows that pieces which lie inside a tensor cover each element exactly once.
//
// Give each corner of a piece the sign + or −, alternating along every edge. The
// number of pieces over an element is then the sum of the signs at or before it
// in all dimensions. So the cover is exact if and only if all signs cancel but for
// one + at the origin, and the first that does not is an element where it fails.
func proveCover(shape tensor.Shape, pieces []tensor.Piece) error {
	if shape.Elements() == 0 {
		return nil
	}
	var split []int
	for dim, n := range shape {
		if slices.ContainsFunc(pieces, func(p tensor.Piece) bool { return p.Tensor.Shape()[dim] != n }) {
			split = append(split, dim)
		}
	}
	if len(split) > maxSplit {
		return diag.Errorf("unsupported-shards", fixInTorch, "it is sharded along more than %d dimensions", maxSplit)
	}
	signs := map[corner]int{{}: -1}
	for _, p := range pieces {
		for ends := range 1 << len(split) {
			at, sign, inside := corner{}, 1, true
			for i, dim := range split {
				at[i] = p.Offset[dim]
				if ends>>i&1 == 1 {
					at[i], sign = at[i]+p.Tensor.Shape()[dim], -sign
				}
				inside = inside && at[i] < shape[dim]
			}
			if inside {
				signs[at] += sign
			}
		}
	}
	maps.DeleteFunc(signs, func(_ corner, sign int) bool { return sign == 0 })
	if len(signs) == 0 {
		return nil
	}
	first := slices.MinFunc(slices.Collect(maps.Keys(signs)), func(a, b corner) int { return slices.Compare(a[:], b[:]) })
	element := make(tensor.Shape, len(shape))
	for i, dim := range split {
		element[dim] = first[i]
	}
	if signs[first] > 0 {
		return diag.Errorf("overlapping-shards", fixOneSave, "its shards overlap at element %s", element)
	}
	return diag.Errorf("missing-shard", fixOneSave, "a shard is missing: none holds element %s", element)
}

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
