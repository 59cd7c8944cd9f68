package train

import (
	"cmp"
	"math"
	"strings"

	"depickle/core/internal/tree"
)

// A Rate is the learning rate that a trainer computes for a step. If it is not known, the basis says why.
type Rate struct {
	Value float64
	Known bool
	Basis string
}

// fromSettings computes a cosine schedule's rate from the settings under the keys, if all are recorded.
func fromSettings(settings tree.Node, keys []string, compute func(values []float64) float64) Rate {
	values := make([]float64, len(keys))
	for i, key := range keys {
		value, ok := settings.Get(key).Float()
		if !ok {
			return Rate{Basis: "it follows from the step and " + strings.Join(keys, ", ") + ", which are not all recorded"}
		}
		values[i] = value
	}
	return Rate{Value: compute(values), Known: true, Basis: "linear warm-up, then cosine decay"}
}

// A cosine falls from peak to floor between two steps.
type cosine struct{ peak, floor, start, end float64 }

// at takes the share of the peak during the warm-up, which each trainer counts in its own way.
func (c cosine) at(step, warming float64) float64 {
	if step < c.start {
		return c.peak * warming
	}
	done := min((step-c.start)/cmp.Or(c.end-c.start, 1), 1)
	return c.floor + (c.peak-c.floor)*(1+math.Cos(math.Pi*done))/2
}

// constantRate is that of nanoGPT and the scripts that descend from it when decay_lr is off.
func constantRate(config tree.Node) (Rate, bool) {
	peak, ok := config.Get("learning_rate").Float()
	return Rate{Value: peak, Known: true, Basis: "learning_rate, as decay_lr is off"}, ok && config.Get("decay_lr") == tree.Of(false)
}
