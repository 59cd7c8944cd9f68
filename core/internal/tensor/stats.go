package tensor

import (
	"context"
	"math"
	"slices"
	"strings"
	"sync"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Values streams the tensor as float64, in blocks that start at element first.
func (t *Tensor) Values(ctx context.Context, visit func(first int64, values []float64)) error {
	values := make([]float64, min(t.Elements(), cachedElements))
	return Stream(ctx, 1, func(first int64, chunks [][]byte) error {
		for data := range slices.Chunk(chunks[0], int(t.dtype.Bytes(cachedElements))) {
			block := values[:int64(len(data))*8/t.dtype.Bits()]
			if !t.dtype.Decode(block, data) {
				return diag.Errorf("undecodable", "It can still be hashed, compared and converted.", "%s values cannot be decoded", t.dtype)
			}
			visit(first, block)
			first += int64(len(block))
		}
		return nil
	}, t)
}

// Item returns the value of a tensor that has one element.
func (t *Tensor) Item(ctx context.Context) (value float64, err error) {
	if t.Elements() != 1 {
		return 0, diag.Errorf("not-a-number", fixDamaged, "a tensor of shape %s stands where a number belongs", t.shape)
	}
	err = t.Values(WithoutProgress(ctx), func(_ int64, values []float64) { value = values[0] })
	return value, err
}

// Sums returns the sum of the elements and of their squares, accumulated in
// float64. NaN and Inf carry through.
func (t *Tensor) Sums(ctx context.Context) (sum, squares float64, err error) {
	if _, fast := Formats[t.dtype]; !fast {
		err = t.Values(ctx, func(_ int64, values []float64) {
			for _, value := range values {
				sum, squares = sum+value, squares+value*value
			}
		})
		return sum, squares, err
	}
	buffer := floatBlocks.Get().(*[cachedElements]float32)
	defer floatBlocks.Put(buffer)
	err = Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		for _, values := range t.dtype.Floats(chunks[0], buffer[:]) {
			s, q := kernel.Sums(values)
			sum, squares = sum+s, squares+q
		}
		return nil
	}, t)
	return sum, squares, err
}

// floatBlocks spares an optimizer's hundreds of small tensors an allocation each.
var floatBlocks = sync.Pool{New: func() any { return new([cachedElements]float32) }}

// Stats describes a tensor's values. Min, Max, Mean and Std cover the finite
// ones, and are NaN when there are too few. Std is torch's, with n-1.
type Stats struct {
	Min   diag.Number `json:"min"`
	Max   diag.Number `json:"max"`
	Mean  diag.Number `json:"mean"`
	Std   diag.Number `json:"std"`
	NaN   int64       `json:"nan"`
	Inf   int64       `json:"inf"`
	Zeros int64       `json:"zeros"`
	// Note says in sentences what the figures leave out, and that a complex value counts by its magnitude.
	Note string `json:"note,omitempty"`
}

// Stats reads the tensor once and describes it.
func (t *Tensor) Stats(ctx context.Context) (Stats, error) {
	var stats Stats
	var all moments
	least, most := math.Inf(1), math.Inf(-1)
	err := t.Values(ctx, func(_ int64, values []float64) {
		finite := values[:0]
		for _, value := range values {
			switch {
			case math.IsNaN(value):
				stats.NaN++
				continue
			case math.Abs(value) > math.MaxFloat64:
				stats.Inf++
				continue
			case value == 0:
				stats.Zeros++
			}
			if value < least {
				least = value
			}
			if value > most {
				most = value
			}
			finite = append(finite, value)
		}
		all.add(finite)
	})
	unknown := diag.Number(math.NaN())
	stats.Min, stats.Max, stats.Mean, stats.Std = unknown, unknown, unknown, unknown
	if all.count > 0 {
		stats.Min, stats.Max, stats.Mean = diag.Number(least), diag.Number(most), diag.Number(all.mean)
		stats.Std = diag.Number(math.Sqrt(all.deviations / (all.count - 1)))
	}
	stats.Note = t.statsNote(stats.NaN + stats.Inf)
	return stats, err
}

func (t *Tensor) statsNote(nonFinite int64) string {
	var notes []string
	if t.dtype == C32 || t.dtype == C64 || t.dtype == C128 {
		notes = append(notes, "The values are complex, and are shown as their magnitudes.")
	}
	if nonFinite > 0 {
		notes = append(notes, "Min, max, mean and standard deviation leave out NaN and Inf: "+human.Count(nonFinite, "value")+".")
	}
	return strings.Join(notes, " ")
}

// moments sums squared deviations block by block (Chan's method), which stays
// exact where the mean dwarfs the spread.
type moments struct{ count, mean, deviations float64 }

func (m *moments) add(values []float64) {
	if len(values) == 0 {
		return
	}
	var sum, deviations float64
	for _, value := range values {
		sum += value
	}
	count := float64(len(values))
	mean := sum / count
	for _, value := range values {
		deviations += (value - mean) * (value - mean)
	}
	shift, total := mean-m.mean, m.count+count
	m.deviations += deviations + m.count*count/total*shift*shift
	m.mean, m.count = m.mean+shift*count/total, total
}

// CountNonFinite reads the tensor and counts its NaN and its infinite elements.
func (t *Tensor) CountNonFinite(ctx context.Context) (nan, inf int64, err error) {
	err = Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		nans, infs := t.dtype.NonFinite(chunks[0])
		nan, inf = nan+nans, inf+infs
		return nil
	}, t)
	return nan, inf, err
}
