package nn

import (
	"context"
	"math"

	"depickle/core/internal/kernel"
)

// A pass takes a run of tokens through a network. Its grids have a row for each token.
// After an error its operations do nothing, so that a forward pass needs no checks of its own.
type pass struct {
	*Network
	ctx   context.Context
	cache *cache
	err   error

	start, tokens int // the position of the first token, and how many there are

	grids    buffers // of the family's forward pass
	lowRanks buffers // of the linear layer in hand
}

// run returns the last hidden states of tokens that follow start others, whose keys and values are in the cache.
func (p *pass) run(ids []int, start int) kernel.Grid {
	p.start, p.tokens = start, len(ids)
	p.grids.reset()
	return p.body.forward(p, ids)
}

// grid returns room for so many values per token. It holds whatever the last pass left there.
func (p *pass) grid(cols int) kernel.Grid { return p.grids.next(p.tokens, cols) }

// byHead returns a grid with a row for each head of each token.
func (p *pass) byHead(x kernel.Grid) kernel.Grid {
	return kernel.GridOf(x.Data, x.Rows*x.Cols/p.headDim, p.headDim)
}

func (p *pass) positions() []int {
	positions := make([]int, p.tokens)
	for i := range positions {
		positions[i] = p.start + i
	}
	return positions
}

// inParallel does tasks on all cores, unless the pass has failed.
func (p *pass) inParallel(tasks int, do func(task int, room *scratch) error) {
	if p.err == nil {
		p.err = p.store.crew.do(p.ctx, tasks, do)
	}
}

// eachRow shares out the rows of a grid, in lots that are worth handing to another core.
func (p *pass) eachRow(x kernel.Grid, do func(row int)) {
	lot := max(1, 32<<10/x.Cols)
	p.inParallel(lots(x.Rows, lot), func(task int, _ *scratch) error {
		for row := task * lot; row < min(x.Rows, (task+1)*lot); row++ {
			do(row)
		}
		return nil
	})
}

func lots(n, size int) int { return (n + size - 1) / size }

func (p *pass) add(x, y kernel.Grid) {
	p.eachRow(x, func(i int) { kernel.Add(x.Row(i), x.Row(i), y.Row(i)) })
}

func (p *pass) multiply(x, y kernel.Grid) {
	p.eachRow(x, func(i int) { kernel.Multiply(x.Row(i), x.Row(i), y.Row(i), 0, 1) })
}

func (p *pass) embed(dst kernel.Grid, table *matrix, ids []int) {
	pick := func(first int, block kernel.Weights, _ *scratch) {
		for i, id := range ids {
			if first <= id && id < first+block.Rows {
				block.WidenRow(dst.Row(i), id-first)
			}
		}
	}
	if table.loaded {
		pick(0, table.held, nil)
	} else {
		p.eachBlock(table, pick)
	}
}

type norm struct {
	weight, bias *matrix // bias may be nil
	epsilon      float64
}

func (p *pass) layerNorm(dst, x kernel.Grid, n norm) { p.normalise(dst, x, n, true) }

func (p *pass) rmsNorm(dst, x kernel.Grid, n norm) { p.normalise(dst, x, n, false) }

func (p *pass) normalise(dst, x kernel.Grid, n norm, centred bool) {
	weight, count := p.values(n.weight), float64(x.Cols)
	p.eachRow(x, func(i int) {
		sum, squares := kernel.Sums(x.Row(i))
		mean := 0.0
		if centred {
			mean = sum / count
		}
		variance := max(squares/count-mean*mean, 0)
		kernel.Multiply(dst.Row(i), x.Row(i), weight, float32(mean), float32(1/math.Sqrt(variance+n.epsilon)))
	})
	p.addBias(dst, n.bias)
}

func (p *pass) addBias(x kernel.Grid, bias *matrix) {
	if bias != nil {
		values := p.values(bias)
		p.eachRow(x, func(i int) { kernel.Add(x.Row(i), x.Row(i), values) })
	}
}

// values returns a small tensor whole, and keeps it.
func (p *pass) values(m *matrix) []float32 {
	if p.err == nil {
		p.err = m.widen(p.ctx)
	}
	return m.values
}

// buffers hand out the same memory, in the same order, after each reset.
type buffers struct {
	all  [][]float32
	used int
}

func (b *buffers) reset() { b.used = 0 }

func (b *buffers) next(rows, cols int) kernel.Grid {
	if b.used == len(b.all) {
		b.all = append(b.all, nil)
	}
	b.used++
	return kernel.GridOf(atLeast(&b.all[b.used-1], rows*cols), rows, cols)
}

// atLeast returns the first n items of a buffer, which it replaces if that is too short.
func atLeast[T any](buffer *[]T, n int) []T {
	if len(*buffer) < n {
		*buffer = make([]T, n)
	}
	return (*buffer)[:n]
}
