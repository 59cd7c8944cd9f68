package nn

import (
	"math"
	"math/rand/v2"
	"slices"

	"depickle/core/internal/kernel"
)

// Sampler returns a function that draws a token from logits, which it overwrites. At temperature 0 it takes
// the likeliest. A topK above 0 leaves only so many in the draw, and any that tie with the last of them.
func Sampler(temperature float64, topK int, seed uint64) func(logits []float32) int {
	if temperature == 0 {
		return likeliest
	}
	random := rand.New(rand.NewPCG(seed, 0))
	scale := float32(min(1/temperature, math.MaxFloat32))
	return func(logits []float32) int {
		kernel.Exponentiate(logits, scale)
		weights, least := logits, float32(0)
		if 0 < topK && topK < len(weights) {
			least = kthLargest(weights, topK)
		}
		return draw(weights, least, random.Float64())
	}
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
	var total float64
	for _, w := range weights {
		if w >= least {
			total += float64(w)
		}
	}
	left := share * total
	for i := 0; i < len(weights) && left >= 0; i++ {
		if weights[i] >= least {
			chosen, left = i, left-float64(weights[i])
		}
	}
	return chosen
}
