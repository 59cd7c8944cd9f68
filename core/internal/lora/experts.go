package lora

import (
	"bytes"
	"context"
	"io"
	"slices"
	"sync"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
)

// attachExperts gives a stacked parameter's update to the tensors that the base stores it in:
// one for all experts, or one for each expert and projection.
func (am *adaptedModel) attachExperts(m *module) {
	pieces := am.pieces[am.loadedName(am.rename.Apply(m.Name))]
	if s := am.find(m.Name); s != nil {
		pieces = []hf.Piece{{Named: tensor.Named{Name: s.Name, Tensor: s.base}, Expert: -1, Parts: 1}}
	}
	if len(pieces) == 0 {
		am.match.Unexpected = append(am.match.Unexpected, m.Name)
		return
	}
	if !m.isSound() { // Check goes on past that fault.
		return
	}
	out, in, first := m.B.Shape()[0], m.A.Shape()[1], pieces[0]
	parts, shape := int64(first.Parts), first.Shape()
	if first.Expert >= 0 && len(shape) == 2 && int64(len(pieces))%parts == 0 {
		shape = tensor.Shape{int64(len(pieces)) / parts, parts * shape[0], shape[1]}
	}
	direct, transposed := slices.Equal(shape, tensor.Shape{m.Stacked, out, in}), slices.Equal(shape, tensor.Shape{m.Stacked, in, out})
	isOdd := func(p hf.Piece) bool { return !slices.Equal(p.Shape(), first.Shape()) || int64(p.Expert) >= m.Stacked }
	if !direct && !transposed || slices.ContainsFunc(pieces, isOdd) {
		am.misfit(m.Name, tensor.Shape{m.Stacked, out, in}, shape)
		return
	}
	if direct && transposed {
		transposed = m.Config.ExpertsTransposed(am.Config.ModelType())
	}
	rows := shape[1] / parts
	for _, piece := range pieces {
		s, from := am.byName[piece.Name], int64(piece.Part)*rows
		s.module = m
		for expert := range m.Stacked {
			if piece.Expert < 0 || int64(piece.Expert) == expert {
				s.experts = append(s.experts, m.ofExpert(am.factors, expert, transposed, from, rows))
			}
		}
	}
}

// ofExpert returns the update of some rows of one expert's matrix, which is B·A or its transpose.
// PEFT keeps the experts' A one below the other, and interleaves the columns of their B.
func (m *module) ofExpert(cache *factorCache, expert int64, transposed bool, from, rows int64) adapter.Update {
	u := m.update()
	experts, rank, out, in := m.Stacked, m.Rank, m.B.Shape()[0], m.A.Shape()[1]
	a, b := strided{m.A, expert * rank * in, in, 1}, strided{m.B, expert, rank * experts, experts}
	if transposed {
		a, b, in = b.transposed(), a.transposed(), out
	}
	b.offset += from * b.rowStride
	u.A, u.B = cache.gather(a, rank, in), cache.gather(b, rows, rank)
	return u
}

// A strided matrix lies among the elements of a factor.
type strided struct {
	factor                          *tensor.Tensor
	offset, rowStride, columnStride int64
}

func (s strided) transposed() strided {
	return strided{s.factor, s.offset, s.columnStride, s.rowStride}
}

// A factorCache holds the factors that were read last, since each of hundreds of experts needs a little of the same ones.
type factorCache struct {
	sync.Mutex
	recent []cachedFactor
}

type cachedFactor struct {
	factor *tensor.Tensor
	data   []byte
}

func (c *factorCache) read(ctx context.Context, factor *tensor.Tensor) ([]byte, error) {
	const kept = 8 // the two factors of both parameters, in two layers
	c.Lock()
	defer c.Unlock()
	if i := slices.IndexFunc(c.recent, func(f cachedFactor) bool { return f.factor == factor }); i >= 0 {
		return c.recent[i].data, nil
	}
	if err := adapter.CheckFactorSize(factor); err != nil {
		return nil, err
	}
	data, err := factor.Head(tensor.WithoutProgress(ctx), factor.Size())
	if err == nil {
		c.recent = append(slices.Delete(c.recent, 0, len(c.recent)/kept), cachedFactor{factor, data})
	}
	return data, err
}

func (c *factorCache) gather(s strided, rows, columns int64) *tensor.Tensor {
	width := s.factor.DType().Bytes(1)
	return tensor.New(s.factor.DType(), tensor.Shape{rows, columns}, func(ctx context.Context) (io.ReadCloser, error) {
		data, err := c.read(ctx, s.factor)
		if err != nil {
			return nil, err
		}
		gathered := make([]byte, 0, rows*columns*width)
		for row := range rows {
			for column := range columns {
				gathered = append(gathered, data[(s.offset+row*s.rowStride+column*s.columnStride)*width:][:width]...)
			}
		}
		return io.NopCloser(bytes.NewReader(gathered)), nil
	})
}
