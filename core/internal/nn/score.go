package nn

import (
	"context"
	"math"
	"sync"

	"depickle/core/internal/kernel"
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

// Windows returns how many passes scoring so many tokens takes.
func Windows(tokens, window int) int { return len(spans(tokens, window)) }

// ScoringWork returns the progress that [Network.Score] reports in all.
func (n *Network) ScoringWork(tokens, window int) int64 {
	return int64(Windows(tokens, window)) * n.passBytes()
}

// Score returns the natural log of the probability of each token but the first. It holds
// no weights that were not loaded before: each window reads them once more, layer by layer.
func (n *Network) Score(ctx context.Context, ids []int, window int) ([]float32, error) {
	p := &pass{Network: n, ctx: ctx, cache: new(cache)}
	p.cache.reset(n.sizes, 1, min(window, len(ids)))
	logprobs := make([]float32, 0, len(ids))
	for _, s := range spans(len(ids), window) {
		hidden := p.run(ids[s.start:s.end], 0)
		logprobs = append(logprobs, p.logprobs(hidden.Band(s.fresh-s.start, s.end-s.fresh), ids[s.fresh+1:s.end+1])...)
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
