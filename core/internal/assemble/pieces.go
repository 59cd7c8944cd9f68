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

// wholePiece returns a tensor as its own only block.
func wholePiece(t *tensor.Tensor, file string) piece {
	return piece{tensor.Piece{Offset: make([]int64, len(t.Shape())), Tensor: t}, file}
}

// A differFunc is told the files of two copies that differ. An error ends the read.
type differFunc func(kept, other string) error

// assemble returns the tensor that the pieces make up. Pieces in the same
// place are copies, of which the first is kept.
func assemble(dtype tensor.DType, shape tensor.Shape, pieces []piece, differ differFunc) *tensor.Tensor {
	if whole := tensor.Unreadable(dtype, shape, nil); whole.Err() != nil {
		return whole
	}
	for _, p := range pieces {
		if err := p.check(dtype, shape); err != nil {
			return tensor.Unreadable(dtype, shape, err)
		}
	}
	distinct := mapped(byPlace(pieces), func(copies []piece) tensor.Piece {
		return tensor.Piece{Offset: copies[0].Offset, Tensor: firstCopy(copies, differ)}
	})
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
// others with it and tells of the first that differs. Errors name their file.
func firstCopy(copies []piece, differ differFunc) *tensor.Tensor {
	kept := copies[0].Tensor
	return tensor.New(kept.DType(), kept.Shape(), func(ctx context.Context) (io.ReadCloser, error) {
		r := &copyReader{copies: copies, differ: differ}
		for _, c := range copies {
			reader, err := c.Tensor.Open(ctx)
			if err != nil {
				return nil, errors.Join(inFile(c.file, err), r.Close())
			}
			r.readers = append(r.readers, reader)
		}
		return r, nil
	})
}

func inFile(name string, err error) error { return fmt.Errorf("in %s: %w", name, err) }

func copiesDiffer(path, kept, other string) diag.Diagnostic {
	return diag.Warnf("copies-differ", "That is normal for what each rank keeps for itself, such as RNG state or BatchNorm statistics.",
		"The copies in %s and %s differ. The first is used.", kept, other).At(path)
}

// warnOfCopies returns what to do about the copies of a tensor that ranks may well keep apart.
func (l *readingLog) warnOfCopies(path string) differFunc {
	return func(kept, other string) error {
		l.add(copiesDiffer(path, kept, other))
		return nil
	}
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
		key = appendKey(appendKey(key[:0], p.Offset), p.Tensor.Shape())
		return string(key)
	})
}

// appendKey adds numbers to the key of a map.
func appendKey(key []byte, numbers []int64) []byte {
	for _, n := range numbers {
		key = binary.AppendVarint(key, n)
	}
	return key
}

// A copyReader reads the first copy and keeps the others in step with it.
type copyReader struct {
	copies  []piece
	readers []io.ReadCloser
	differ  differFunc // nil once it was called
}

func (r *copyReader) Read(p []byte) (int, error) {
	n, err := r.readers[0].Read(p[:min(len(p), kernel.Chunk)])
	if err != nil && !errors.Is(err, io.EOF) {
		return 0, inFile(r.copies[0].file, err)
	}
	if len(r.readers) == 1 {
		return n, err
	}
	other := kernel.GetBuffer(int64(n))
	defer kernel.PutBuffer(other)
	for i := 1; i < len(r.readers); i++ {
		// A copy that differs is still read to its end, where its checksum may show why.
		if _, err := io.ReadFull(r.readers[i], other); err != nil {
			return 0, inFile(r.copies[i].file, err)
		}
		if r.differ != nil && !kernel.Equal(p[:n], other) {
			if err := r.differ(r.copies[0].file, r.copies[i].file); err != nil {
				return 0, err
			}
			r.differ = nil
		}
	}
	return n, err
}

func (r *copyReader) Close() (err error) {
	for _, reader := range r.readers {
		err = errors.Join(err, reader.Close())
	}
	return err
}
