package tensor

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"slices"
	"sync"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
)

// Mean returns the mean of floating-point tensors of one shape, summed in float64 and rounded once. An empty dtype stands
// for that of the last. Memory does not grow with their number.
func Mean(parts []*Tensor, dtype DType) *Tensor {
	last := parts[len(parts)-1]
	if dtype == "" {
		dtype = last.dtype
	}
	mean := newTensor(dtype, last.shape, func(s *scope) (io.Reader, error) {
		summer, err := openSummer(s, parts)
		width := dtype.Bytes(1)
		return &blockReader{size: width * last.Elements(), unit: width, most: width * sumElements, fill: func(dst []byte, _ int64) error {
			sums, err := summer.next(len(dst)/int(width), accumulate)
			if err == nil {
				summer.divide(dst, sums, dtype)
			}
			return err
		}}, err
	})
	mean.sources = func() []*Tensor { return parts }
	for _, part := range parts {
		mean.band, mean.err = mean.band+part.band, errors.Join(mean.err, part.err)
		if !part.dtype.IsFloat() || !slices.Equal(part.shape, last.shape) {
			return Unreadable(dtype, last.shape, diag.Errorf("bad-shape", "Average checkpoints of one model.",
				"%s %s and %s %s have no mean", part.dtype, part.shape, last.dtype, last.shape))
		}
	}
	return mean
}

// sumElements is how many elements of each tensor are read at a time.
const sumElements = 128 << 10

// A summer reads tensors side by side through one buffer.
type summer struct {
	parts   []*Tensor
	readers []io.Reader
	*sumBuffers
}

type sumBuffers struct {
	sums   [sumElements]float64
	data   [8 * sumElements]byte
	floats [cachedElements]float32
}

var sumPool = sync.Pool{New: func() any { return new(sumBuffers) }}

func (b *sumBuffers) Close() error {
	sumPool.Put(b)
	return nil
}

func openSummer(s *scope, parts []*Tensor) (*summer, error) {
	buffers := sumPool.Get().(*sumBuffers)
	s.own(buffers)
	readers, err := s.openAll(parts)
	return &summer{parts, readers, buffers}, err
}

// next returns the sums of the next few elements, to which add contributes those of one tensor at a time.
func (s *summer) next(count int, add func(sums []float64, values []float32)) ([]float64, error) {
	sums := s.sums[:count]
	clear(sums)
	for i, part := range s.parts {
		data := s.data[:part.dtype.Bytes(int64(count))]
		if _, err := io.ReadFull(s.readers[i], data); err != nil {
			return nil, err
		}
		if part.dtype == F64 {
			for j := range sums {
				sums[j] += double(data, j)
			}
			continue
		}
		for first, values := range part.dtype.Floats(data, s.floats[:]) {
			add(sums[first:][:len(values)], values)
		}
	}
	return sums, nil
}

// accumulate is a variable so that a test can break it.
var accumulate = kernel.Accumulate

func (s *summer) divide(dst []byte, sums []float64, dtype DType) {
	count := float64(len(s.parts))
	format, isNarrow := Formats[dtype]
	if !isNarrow {
		for i, sum := range sums {
			le.PutUint64(dst[8*i:], math.Float64bits(sum/count))
		}
		return
	}
	share := 1 / count // Its error is far below what float32 keeps.
	for block := range slices.Chunk(sums, cachedElements) {
		values := s.floats[:len(block)]
		for i, sum := range block {
			values[i] = float32(sum * share)
		}
		kernel.Narrow(dst[:len(block)*format.Size()], values, format)
		dst = dst[len(block)*format.Size():]
	}
}

// roundingErrors are the most that rounding to a dtype, by way of float32, changes a value: as a share of it,
// and near zero. Beyond the largest value it may give Inf.
var roundingErrors = map[DType]struct{ share, least, most float64 }{
	F64:  {0x1p-52, 0x1p-1074, math.MaxFloat64},
	F32:  {0x1.001p-24, 0x1p-149, math.MaxFloat32},
	F16:  {0x1.001p-11, 0x1.001p-25, 65504},
	BF16: {0x1.001p-8, 0x1p-133, 0x1.fep127},
}

// CheckMean reads the parts again, and confirms each element of what was written for their [Mean].
// It multiplies back where that divides, and adds up by other code. It also reports whether all elements are finite.
func CheckMean(ctx context.Context, written *Tensor, parts []*Tensor) (finite bool, err error) {
	s := &scope{ctx: ctx}
	defer s.Close()
	summer, err := openSummer(s, parts)
	if err != nil {
		return false, err
	}
	count, allowed, width := float64(len(parts)), roundingErrors[written.dtype], int(written.dtype.Bytes(1))
	got := make([]float64, min(written.Elements(), cachedElements))
	finite = true
	err = Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		for data := range slices.Chunk(chunks[0], sumElements*width) {
			sums, err := summer.next(len(data)/width, addEach)
			if err != nil {
				return err
			}
			for block := range slices.Chunk(sums, cachedElements) {
				written.dtype.Decode(got[:len(block)], data[:len(block)*width])
				data = data[len(block)*width:]
				for i, sum := range block {
					back := got[i] * count
					if math.Abs(back-sum)-allowed.share*math.Abs(sum) <= allowed.least*count {
						continue
					}
					// Rounding to a narrower dtype may overflow, which the writer reports.
					if cmp.Compare(back, sum) != 0 && (!math.IsInf(back, 0) || math.Abs(sum)/count < allowed.most) {
						return wrongResult("averaging it")
					}
					finite = false
				}
			}
		}
		return nil
	}, written)
	return finite, err
}

func addEach(sums []float64, values []float32) {
	for len(values) >= 4 && len(sums) >= 4 {
		sums[0], sums[1] = sums[0]+float64(values[0]), sums[1]+float64(values[1])
		sums[2], sums[3] = sums[2]+float64(values[2]), sums[3]+float64(values[3])
		sums, values = sums[4:], values[4:]
	}
	for i, value := range values {
		sums[i] += float64(value)
	}
}
