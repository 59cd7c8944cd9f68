package train

import (
	"math"

	"depickle/core/internal/tree"
)

// A Count is a number that follows from a trainer's record. If it is nil, the basis says why.
type Count struct {
	Value   *int64
	Basis   string
	Assumes []string
}

// recorded returns the count, which is nil if the record lacks something that it follows from.
func recorded(value *int64, basis string, assumes ...string) Count {
	if value == nil {
		return Count{Basis: "not recorded"}
	}
	return Count{value, basis, assumes}
}

// inLoaderState is the position of a trainer that leaves it to its data loader.
func inLoaderState(tree.Node, *int64) (accumulation, samples Count) {
	return Count{Basis: "not recorded"}, Count{Basis: "not recorded: the data loader's own state holds the place"}
}

// Unchanged is what any count of samples assumes that multiplies the step.
const Unchanged = "Batch size and accumulation never changed."

const sampleIsSequence = "A sample is one sequence."

// LargestCount keeps counts exact as floats.
const LargestCount = 1 << 53

// Positive returns a plain setting such as a batch size, or nil unless it is a whole number above 0.
func Positive(n tree.Node) *int64 {
	if value, ok := n.Float(); ok && value >= 1 && value <= LargestCount && value == math.Trunc(value) {
		return new(int64(value))
	}
	return nil
}

// Natural is [Positive] for a count that may be 0.
func Natural(n tree.Node) *int64 {
	if value, ok := n.Float(); ok && value == 0 {
		return new(int64(0))
	}
	return Positive(n)
}

// Product multiplies counts. It is nil if one is unknown, or the result is beyond any real run.
func Product(factors ...*int64) *int64 {
	result := 1.0
	for _, factor := range factors {
		if factor == nil {
			return nil
		}
		result *= float64(*factor)
	}
	if result > LargestCount {
		return nil
	}
	return new(int64(result))
}
