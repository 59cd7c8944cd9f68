package nn

import "depickle/core/internal/kernel"

// A selfAttention is causal, and its query heads share key heads in equal groups.
type selfAttention struct {
	layer  int
	scale  float32 // of the scores
	window int     // how many tokens a query sees, itself included

	qkv                []*linear // one, or one for each
	queryNorm, keyNorm norm      // of each head
	rotary             *rotary   // or nil
	output             *linear
}

func (a selfAttention) apply(p *pass, h kernel.Grid) {
	defer p.grids.release(p.grids.used)
	queries, keys := p.heads*p.headDim, p.keyHeads*p.headDim
	qkv := p.grid(queries + 2*keys)
	q, k, v := qkv.Columns(0, queries), qkv.Columns(queries, keys), qkv.Columns(queries+keys, keys)

	p.sideBySide(qkv, h, a.qkv)
	p.normalize(q, q, a.queryNorm)
	p.normalize(k, k, a.keyNorm)
	if a.rotary != nil {
		p.rotate(qkv.Columns(0, queries+keys), a.rotary)
	}
	p.attend(q, k, v, a)
	p.linear(h, q, a.output)
}

// A cache holds the keys and values of the tokens so far. Values are kept transposed, which makes both of
// attention's products the one that the kernel has. A pass that nothing follows uses one layer's room for all.
type cache struct {
	data             []float32
	layers, capacity int
	ids              []int // of the tokens, if it has every layer
}

// cacheCapacity leaves room to pad a product, which also keeps rows of values from lying a power of two apart.
func cacheCapacity(tokens int) int { return kernel.Padded(tokens) + kernel.Padded(1) }

func (s sizes) cacheElements(layers, tokens int) int {
	return 2 * layers * s.keyHeads * s.headDim * cacheCapacity(tokens)
}

// reserve makes room for so many tokens, and keeps those that it has.
func (c *cache) reserve(s sizes, layers, tokens int) {
	if c.capacity >= cacheCapacity(tokens) {
		return
	}
	old, kept := *c, len(c.ids)
	c.data, c.layers, c.capacity = make([]float32, s.cacheElements(layers, tokens)), layers, cacheCapacity(tokens)
	for i := 0; i < layers*s.keyHeads && kept > 0; i++ {
		oldKeys, oldValues := old.of(s, i/s.keyHeads, i%s.keyHeads)
		keys, values := c.of(s, i/s.keyHeads, i%s.keyHeads)
		copy(keys.Data, oldKeys.Data[:kept*s.headDim])
		for row := range values.Rows {
			copy(values.Row(row), oldValues.Row(row)[:kept])
		}
	}
}

func (c *cache) of(s sizes, layer, head int) (keys, values kernel.Grid) {
	size := c.capacity * s.headDim
	data := c.data[2*size*(layer%c.layers*s.keyHeads+head):]
	return kernel.GridOf(data, c.capacity, s.headDim), kernel.GridOf(data[size:], s.headDim, c.capacity)
}

// queriesAtOnce is enough to pay for packing the keys, and few enough that little of the masked triangle is computed.
const queriesAtOnce = 96

// attend adds the keys and values to the cache, and replaces each query with its mix of the values that it sees.
func (p *pass) attend(q, k, v kernel.Grid, a selfAttention) {
	ofHead := func(x kernel.Grid, head int) kernel.Grid { return x.Columns(head*p.headDim, p.headDim) }
	start := p.start
	if p.split.pool != nil {
		start, k, v = 0, p.joined(p.split, k, &p.exchanged[0]), p.joined(p.split, v, &p.exchanged[1])
	}
	p.inParallel(p.keyHeads, func(head int, _ *scratch) error {
		keys, values := p.cache.of(p.sizes, a.layer, head)
		for i := range k.Rows {
			copy(keys.Row(start+i), ofHead(k, head).Row(i))
		}
		values.Columns(start, v.Rows).SetTransposed(ofHead(v, head))
		return nil
	})
	bands := lots(q.Rows, queriesAtOnce)
	p.inParallel(p.heads*bands, func(task int, room *scratch) error {
		head, first := task/bands, task%bands*queriesAtOnce
		keys, values := p.cache.of(p.sizes, a.layer, head/(p.heads/p.keyHeads))
		a.mix(ofHead(q, head).Band(first, min(queriesAtOnce, q.Rows-first)), p.start+first, p.positions[first:], keys, values, room)
		return nil
	})
}

// mix is softmax(q·kᵀ)·v for one head's queries, the first of which has the place start in the cache.
func (a selfAttention) mix(q kernel.Grid, start int, positions []int, keys, values kernel.Grid, room *scratch) {
	oldest := func(query int) int { return start + query - min(positions[query], a.window-1) }
	first, seen := oldest(0), start+q.Rows-oldest(0)
	scores, sums := room.grids.next(q.Rows, keys.Rows).Columns(0, kernel.Padded(seen)), room.grids.next(1, q.Rows).Data
	kernel.Product(scores.Columns(0, seen), q, keys.Band(first, seen).Weights())
	for i := range q.Rows {
		row, from, to := scores.Row(i), oldest(i)-first, start+i+1-first
		_, sums[i] = kernel.Exponentiate(row[from:to], a.scale)
		clear(row[:from])
		clear(row[to:])
	}
	kernel.Product(q, scores, values.Columns(first, scores.Cols).Weights())
	for i, sum := range sums {
		scale(q.Row(i), 1/sum)
	}
}
