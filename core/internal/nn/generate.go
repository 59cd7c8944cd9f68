package nn

import (
	"context"
	"iter"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
)

// promptChunk is how many tokens of a prompt go through the layers at once.
func (n *Network) promptChunk() int { return min(n.Window(), 512) }

// GeneratingBytes returns the memory that a prompt and its new tokens need beside the weights.
func (n *Network) GeneratingBytes(prompt, tokens int) int64 {
	held := min(prompt+tokens, n.Context)
	return 4*int64(n.cacheElements(n.layers, held)) + n.ActivationBytes(min(held, n.promptChunk()))
}

// Generate yields the tokens that follow a prompt, at most count of them. The store has to be loaded, and
// the prompt to fit the context. Whenever the context is full, it goes on from the later half of it.
func (n *Network) Generate(ctx context.Context, prompt []int, count int, choose func(logits []float32) int) iter.Seq2[int, error] {
	return func(yield func(int, error) bool) {
		p := &pass{Network: n, ctx: ctx, cache: &n.store.cache}
		p.cache.reset(n.sizes, n.layers, min(len(prompt)+count, n.Context))
		headBytes := n.head.inUse().source.Size()
		tensor.StartStage(ctx, "Reading the prompt", int64(lots(len(prompt), n.promptChunk()))*(n.passBytes()-headBytes)+headBytes)

		ids, cached, logits := slices.Clone(prompt), 0, kernel.NewGrid(1, n.Vocabulary)
		for range count {
			if len(ids) > n.Context {
				ids, cached = ids[len(ids)-(n.Context+1)/2:], 0
			}
			if err := p.predict(logits, ids[cached:], cached); err != nil {
				yield(0, err)
				return
			}
			next := choose(logits.Data)
			if !yield(next, nil) {
				return
			}
			ids, cached = append(ids, next), len(ids)
		}
	}
}

// predict sets the logits of the token after ids, which follow start others in the cache.
func (p *pass) predict(logits kernel.Grid, ids []int, start int) error {
	var hidden kernel.Grid
	for chunk := range slices.Chunk(ids, p.promptChunk()) {
		hidden = p.run(chunk, start)
		start += len(chunk)
	}
	p.linear(logits, hidden.Band(hidden.Rows-1, 1), p.head)
	if nan, inf := kernel.NonFinite(kernel.F32, logits.Weights().Data); p.err == nil && nan+inf > 0 {
		return errNotFinite
	}
	return p.err
}
