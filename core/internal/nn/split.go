package nn

import (
	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
)

// The page's workers score a window together by taking a run of its tokens each. A token needs nothing of
// the others but their keys and values, which the workers exchange once in each layer.

// fewestTokensEach is where computing starts to outweigh reading the weights, which every worker does.
const fewestTokensEach = 16

// A split deals out rows to the workers of a pool, in order.
type split struct {
	pool *tensor.Pool // nil if this worker takes all
	rows int
}

func newSplit(pool *tensor.Pool, rows int) split {
	if rows < fewestTokensEach*pool.Size() {
		pool = nil
	}
	return split{pool, rows}
}

func (s split) of(rank int) (first, end int) {
	return s.rows * rank / s.pool.Size(), s.rows * (rank + 1) / s.pool.Size()
}

func (s split) own() (first, end int) { return s.of(s.pool.Rank()) }

// joined returns the rows of all workers, given this one's. The result is valid until the next call with that buffer.
func (p *pass) joined(s split, own kernel.Grid, buffer *[]float32) kernel.Grid {
	if s.pool.Size() == 1 {
		return own
	}
	all := kernel.GridOf(atLeast(buffer, s.rows*own.Cols), s.rows, own.Cols)
	start, _ := s.own()
	for i := range own.Rows {
		copy(all.Row(start+i), own.Row(i))
	}
	parts, bytes := make([][]byte, s.pool.Size()), all.Weights()
	for rank := range parts {
		first, end := s.of(rank)
		parts[rank] = bytes.Data[first*bytes.Stride : end*bytes.Stride]
	}
	if p.err == nil {
		p.err = tensor.AllGather(p.ctx, s.pool, parts)
	}
	return all
}
