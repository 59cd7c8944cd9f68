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

	start     int   // the place of the first token in the cache
	positions []int // of each token in its text; a pass may hold several texts, one after another

	split     split // of a window among the page's workers; start is then where this one's tokens begin
	exchanged [2][]float32

	grids    buffers // of the hidden states, and of the module in hand
	angles   map[*rotary]kernel.Grid
	lowRanks buffers // of the linear layer in hand
}

// run returns the last hidden states of tokens that follow start others, whose keys and values are in the cache.
func (p *pass) run(ids, positions []int, start int) kernel.Grid {
	p.start, p.positions, p.angles = start, positions, map[*rotary]kernel.Grid{}
	p.grids.release(0)
	x, h := p.grid(p.width), p.grid(p.width)
	p.embed(x, p.embeddings[0], ids)
	if p.embeddingScale != 0 {
		p.eachRow(x, func(i int) { scale(x.Row(i), p.embeddingScale) })
	}
	for _, s := range p.sublayers {
		p.normalize(h, x, s.before)
		s.module.apply(p, h)
		p.normalize(h, h, s.after)
		p.eachRow(x, func(i int) { kernel.Add(x.Row(i), x.Row(i), h.Row(i)) })
	}
	p.normalize(h, x, p.finalNorm)
	return h
}

// appendPositions adds count of them, from first on.
func appendPositions(positions []int, first, count int) []int {
	for i := range count {
		positions = append(positions, first+i)
	}
	return positions
}

// grid returns room for so many values per token. It holds whatever the last pass left there.
func (p *pass) grid(cols int) kernel.Grid { return p.grids.next(len(p.positions), cols) }

// inParallel does tasks on all cores, unless the pass has failed.
func (p *pass) inParallel(tasks int, do func(task int, room *scratch) error) {
	if p.err == nil {
		p.err = p.store.pool.do(p.ctx, tasks, do)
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

func scale(values []float32, factor float32) {
	for i := range values {
		values[i] *= factor
	}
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

// A norm is an RMSNorm, or if it is centred a LayerNorm. One without a weight is absent, and does nothing.
type norm struct {
	weight, bias *matrix // bias may be nil
	epsilon      float64
	centred      bool
}

// normalize takes each row in parts as long as the weight, which is how heads are normed one by one.
func (p *pass) normalize(dst, x kernel.Grid, n norm) {
	if n.weight == nil {
		return
	}
	weight := p.values(n.weight)
	size := len(weight)
	p.eachRow(x, func(i int) {
		for first := 0; first < x.Cols; first += size {
			part := x.Row(i)[first:][:size]
			sum, squares := kernel.Sums(part)
			mean := 0.0
			if n.centred {
				mean = sum / float64(size)
			}
			variance := max(squares/float64(size)-mean*mean, 0)
			kernel.Multiply(dst.Row(i)[first:][:size], part, weight, float32(mean), float32(1/math.Sqrt(variance+n.epsilon)))
		}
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

// buffers hand out the same memory, in the same order, after each release.
type buffers struct {
	all  [][]float32
	used int
}

// release takes back all but the first so many.
func (b *buffers) release(kept int) { b.used = kept }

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

// An activation changes values in place.
type activation func(values []float32)

// activations go by the names that transformers has for them.
var activations = map[string]activation{
	"gelu":              kernel.GELU.Apply,
	"gelu_python":       kernel.GELU.Apply,
	"gelu_new":          kernel.TanhGELU.Apply,
	"gelu_fast":         kernel.TanhGELU.Apply,
	"gelu_pytorch_tanh": kernel.TanhGELU.Apply,
	"quick_gelu":        kernel.QuickGELU.Apply,
	"silu":              kernel.SiLU.Apply,
	"swish":             kernel.SiLU.Apply,
	"relu":              relu,
	"relu2":             squaredReLU,
}

func relu(values []float32) {
	for i, v := range values {
		values[i] = max(v, 0)
	}
}

func squaredReLU(values []float32) {
	relu(values)
	kernel.Multiply(values, values, values, 0, 1)
}
