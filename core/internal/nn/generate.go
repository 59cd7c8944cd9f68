package nn

import (
	"context"
	"iter"
	"math"
	"math/rand/v2"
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
// What the prompt shares with the start of the last generation is not computed again.
func (n *Network) Generate(ctx context.Context, prompt []int, count int, choose func(logits []float32) int) iter.Seq2[int, error] {
	return func(yield func(int, error) bool) {
		p := &pass{Network: n, ctx: ctx, cache: &n.cache}
		p.cache.ids = p.cache.ids[:n.Cached(prompt)]
		p.cache.reserve(n.sizes, n.layers, min(len(prompt)+count, n.Context))
		chunks, headBytes := lots(len(prompt)-len(p.cache.ids), n.promptChunk()), bytesInUse(n.head)
		tensor.StartStage(ctx, "Reading the prompt", int64(chunks)*(n.passBytes()-headBytes)+headBytes)

		ids, logits := slices.Clone(prompt), kernel.NewGrid(1, n.Vocabulary)
		for range count {
			if len(ids) > n.Context {
				ids, p.cache.ids = ids[len(ids)-(n.Context+1)/2:], nil
			}
			if err := p.predict(logits, ids[len(p.cache.ids):]); err != nil {
				yield(0, err)
				return
			}
			next := choose(logits.Data)
			if !yield(next, nil) {
				return
			}
			ids = append(ids, next)
		}
	}
}

// Cached returns how many of a prompt's tokens the cache holds. The last is always computed, for its logits.
func (n *Network) Cached(prompt []int) (count int) {
	for count < min(len(prompt)-1, len(n.cache.ids)) && prompt[count] == n.cache.ids[count] {
		count++
	}
	return count
}

// predict adds ids to the cache, and sets the logits of the token after them.
func (p *pass) predict(logits kernel.Grid, ids []int) error {
	var hidden kernel.Grid
	for chunk := range slices.Chunk(ids, p.promptChunk()) {
		start := len(p.cache.ids)
		if hidden = p.run(chunk, appendPositions(nil, start, len(chunk)), start); p.err == nil {
			p.cache.ids = append(p.cache.ids, chunk...)
		}
	}
	p.linear(logits, hidden.Band(hidden.Rows-1, 1), p.head)
	if nan, inf := kernel.NonFinite(kernel.F32, logits.Weights().Data); p.err == nil && nan+inf > 0 {
		*p.cache = cache{} // Its padding is multiplied by zero, so no NaN may stay there.
		return errNotFinite
	}
	return p.err
}

// Sampling says how a token is chosen. Its steps are those of transformers, in the same order.
type Sampling struct {
	RepetitionPenalty float64 `json:"repetition_penalty"` // above 1 it lowers the logits of the tokens so far
	Temperature       float64 `json:"temperature"`        // 0 takes the likeliest token
	TopK              int     `json:"top_k"`              // keeps so many tokens, and any that tie with the last; 0 keeps all
	TopP              float64 `json:"top_p"`              // keeps the fewest tokens that have this chance together; 1 keeps all
	Seed              uint64  `json:"seed"`
}

// Sampler returns a function that chooses each token after a prompt from its logits, which it overwrites.
func (s Sampling) Sampler(prompt []int) func(logits []float32) int {
	random, seen := rand.New(rand.NewPCG(s.Seed, 0)), map[int]bool{}
	for _, id := range prompt {
		seen[id] = true
	}
	return func(logits []float32) int {
		if s.RepetitionPenalty != 0 && s.RepetitionPenalty != 1 {
			penalize(logits, seen, float32(s.RepetitionPenalty))
		}
		id := s.choose(logits, random)
		seen[id] = true
		return id
	}
}

func penalize(logits []float32, ids map[int]bool, penalty float32) {
	for id := range ids {
		switch {
		case id >= len(logits):
		case logits[id] < 0:
			logits[id] *= penalty
		default:
			logits[id] /= penalty
		}
	}
}

func (s Sampling) choose(logits []float32, random *rand.Rand) int {
	if s.Temperature == 0 {
		return likeliest(logits)
	}
	kernel.Exponentiate(logits, float32(min(1/s.Temperature, math.MaxFloat32)))
	weights, least := logits, float32(0)
	if 0 < s.TopK && s.TopK < len(weights) {
		least = kthLargest(weights, s.TopK)
	}
	if 0 < s.TopP && s.TopP < 1 {
		least = leastOfNucleus(weights, least, s.TopP)
	}
	return draw(weights, least, random.Float64())
}

// leastOfNucleus returns the smallest of the fewest weights that make up a share of those that reach least.
func leastOfNucleus(weights []float32, least float32, share float64) float32 {
	total := sumFrom(weights, least)
	// Weights below this cannot be needed even if all are that small, which spares sorting most of them.
	least = max(least, float32((1-share)*total/float64(len(weights))))
	var large []float32
	for _, w := range weights {
		if w >= least {
			large = append(large, w)
		}
	}
	slices.Sort(large)
	missing := share * total
	for _, w := range slices.Backward(large) {
		if missing -= float64(w); missing <= 0 {
			return w
		}
	}
	return least
}

func sumFrom(weights []float32, least float32) (total float64) {
	for _, w := range weights {
		if w >= least {
			total += float64(w)
		}
	}
	return total
}

func likeliest(logits []float32) (best int) {
	for i, v := range logits {
		if v > logits[best] {
			best = i
		}
	}
	return best
}

// kthLargest sorts only the k largest so far, which few of the values get among.
func kthLargest(values []float32, k int) float32 {
	largest := slices.Sorted(slices.Values(values[:k]))
	for _, v := range values[k:] {
		if v > largest[0] {
			at, _ := slices.BinarySearch(largest, v)
			copy(largest, largest[1:at])
			largest[at-1] = v
		}
	}
	return largest[0]
}

// draw lays the weights that reach least end to end, and returns the one that lies at a share of the way.
func draw(weights []float32, least float32, share float64) (chosen int) {
	left := share * sumFrom(weights, least)
	for i := 0; i < len(weights) && left >= 0; i++ {
		if weights[i] >= least {
			chosen, left = i, left-float64(weights[i])
		}
	}
	return chosen
}
