package nn

import (
	"context"
	"iter"
	"math"
	"slices"
	"sync"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// A span is one window of a text. The tokens from start up to end go in, and those from fresh on have their next token scored.
type span struct{ start, fresh, end int }

// spans cuts n tokens into windows that overlap by half, so that every token is scored once,
// and after at least half a window of others if the text has so many before it.
func spans(n, window int) (all []span) {
	for done := 0; done < n-1; {
		end := min(max(done+(window+1)/2, window), n-1)
		all = append(all, span{start: max(end-window, 0), fresh: done, end: end})
		done = end
	}
	return all
}

// A Text is tokens to score.
type Text struct {
	IDs []int
	// Scored says for each token whether its probability is wanted. If it is nil, all are but the first.
	Scored []bool
}

// A batch is what goes through the layers at once: one window of a long text, or several short texts.
type batch struct {
	ids, positions []int
	rows, targets  []int // which tokens have their next one scored, and those next ones
}

// batches packs the windows that have a scored token, in order.
func batches(texts []Text, window int) iter.Seq[batch] {
	return func(yield func(batch) bool) {
		var b batch
		for _, text := range texts {
			for _, s := range spans(len(text.IDs), window) {
				if text.Scored != nil && !slices.Contains(text.Scored[s.fresh+1:s.end+1], true) {
					continue
				}
				if len(b.ids)+s.end-s.start > window {
					if !yield(b) {
						return
					}
					b = batch{}
				}
				b.add(text, s)
			}
		}
		if len(b.ids) > 0 {
			yield(b)
		}
	}
}

func (b *batch) add(text Text, s span) {
	for i := s.fresh; i < s.end; i++ {
		if text.Scored == nil || text.Scored[i+1] {
			b.rows, b.targets = append(b.rows, len(b.ids)+i-s.start), append(b.targets, text.IDs[i+1])
		}
	}
	b.ids, b.positions = append(b.ids, text.IDs[s.start:s.end]...), appendPositions(b.positions, 0, s.end-s.start)
}

// Passes returns how often scoring texts goes through the weights.
func Passes(window int, texts ...Text) (count int) {
	for range batches(texts, window) {
		count++
	}
	return count
}

// ScoringWork returns the progress that [Network.ScoreWith] reports in all.
func (n *Network) ScoringWork(window int, texts ...Text) int64 {
	return int64(Passes(window, texts...)) * n.passBytes()
}

// ScoreWith returns the natural log of the probability of each scored token, text after text. It holds
// no weights that were not loaded before: each pass reads them once more, layer by layer.
// All workers of the pool, which may be nil, have to call it with the same texts.
func (n *Network) ScoreWith(ctx context.Context, pool *tensor.Pool, window int, texts ...Text) ([]float32, error) {
	p := &pass{Network: n, ctx: ctx, cache: new(cache)}
	var logprobs []float32
	for b := range batches(texts, window) {
		p.cache.reserve(n.sizes, 1, len(b.ids))
		p.split = newSplit(pool, len(b.ids))
		first, end := p.split.own()
		hidden := p.joined(p.split, p.run(b.ids[first:end], b.positions[first:end], first), &p.exchanged[0])
		for i, row := range b.rows {
			copy(hidden.Row(i), hidden.Row(row))
		}
		// The scored tokens may all be in the later half, so they are dealt out anew.
		scored := newSplit(pool, len(b.rows))
		first, end = scored.own()
		own := p.logprobs(hidden.Band(first, end-first), b.targets[first:end])
		logprobs = append(logprobs, p.joined(scored, kernel.GridOf(own, len(own), 1), &p.exchanged[1]).Data...)
		if p.err != nil {
			return nil, p.err
		}
	}
	return logprobs, nil
}

// logprobs goes through the head without ever holding all logits: each block leaves only its share of the softmax's denominator.
func (p *pass) logprobs(hidden kernel.Grid, targets []int) []float32 {
	logprobs, totals := make([]float32, hidden.Rows), make([]expSum, hidden.Rows)
	var adding sync.Mutex
	inScratch := func(_, n int, room *scratch) kernel.Grid { return room.grids.next(hidden.Rows, n) }
	p.eachOutput(hidden, p.head, inScratch, func(first int, logits kernel.Grid) {
		for i, target := range targets {
			row := logits.Row(i)
			if first <= target && target < first+len(row) {
				logprobs[i] = row[target-first]
			}
			most, sum := kernel.Exponentiate(row, 1)
			adding.Lock()
			totals[i].add(float64(most), float64(sum))
			adding.Unlock()
		}
	})
	for i, total := range totals {
		logprobs[i] = float32(float64(logprobs[i]) - total.most - math.Log(total.sum))
		if p.err == nil && !diag.Number(logprobs[i]).Finite() {
			p.err = errNotFinite
		}
	}
	return logprobs
}

// An expSum is sum·exp(most), which cannot overflow.
type expSum struct{ most, sum float64 }

func (s *expSum) add(most, sum float64) {
	switch {
	case s.sum == 0:
		*s = expSum{most, sum}
	case most > s.most:
		*s = expSum{most, sum + s.sum*math.Exp(s.most-most)}
	default:
		s.sum += sum * math.Exp(most-s.most)
	}
}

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
