package view

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"depickle/internal/human"
)

// A tick labels a fraction of the way along an axis.
type tick struct {
	place float64
	label string
}

// An axis runs from low to high, and has ticks at round values.
type axis struct {
	low, high float64
	ticks     []tick
}

// Arithmetic on values beyond these would overflow, or lose its digits.
const hugeValue, tinySpan = 1e300, 1e-290

// A step is 1, 2 or 5 times a power of ten. Its multiples are spelled from integers, and so exactly.
type step struct{ factor, exponent int }

// stepFor returns the smallest step that cuts a span into at most five parts.
func stepFor(span float64) step {
	least := span / 5 * (1 - 1e-9) // A span of exactly five steps may have been rounded up.
	exponent := int(math.Floor(math.Log10(least)))
	for _, factor := range []int{1, 2, 5} {
		if s := (step{factor, exponent}); s.times(1) >= least {
			return s
		}
	}
	return step{1, exponent + 1}
}

func (s step) times(n int64) float64 {
	value, _ := strconv.ParseFloat(fmt.Sprintf("%de%d", n*int64(s.factor), s.exponent), 64)
	return value
}

// label spells a multiple in the notation that suits the largest one on its axis.
func (s step) label(n int64, largest float64) string {
	switch value := s.times(n); {
	case n == 0:
		return "0"
	case largest >= 1e7 || largest < 0.01:
		return human.ShortExponent(strconv.FormatFloat(value, 'e', -1, 64))
	case s.exponent >= 0:
		return human.Int(int64(value))
	default:
		return strconv.FormatFloat(value, 'f', -s.exponent, 64)
	}
}

// within returns the axis from low to high, with the step's multiples as its ticks.
func (s step) within(low, high float64) axis {
	a, size := axis{low: low, high: high}, s.times(1)
	for n := int64(math.Floor(low / size)); s.times(n) <= high; n++ {
		if s.times(n) >= low {
			a.ticks = append(a.ticks, tick{a.place(s.times(n)), s.label(n, max(-low, high))})
		}
	}
	return a
}

// around is like within, but goes on to the next multiple at both ends.
func (s step) around(low, high float64) axis {
	const slack = 1e-9 // 0.3 / 0.1 is a little under 3.
	size := s.times(1)
	return s.within(s.times(int64(math.Floor(low/size+slack))), s.times(int64(math.Ceil(high/size-slack))))
}

// isFlat reports whether two values are too close for ticks between them.
func isFlat(low, high float64) bool { return high-low < max(1e-7*max(-low, high), tinySpan) }

func bounded(x float64) float64 { return min(max(x, -hugeValue), hugeValue) }

// valueAxis covers a range, from round value to round value. A range without a width reaches to 0.
func valueAxis(low, high float64) axis {
	low, high = bounded(low), bounded(high)
	if isFlat(low, high) {
		low, high = min(low, 0), max(high, 0)
	}
	if isFlat(low, high) {
		low, high = 0, 1
	}
	return stepFor(high-low).around(low, high)
}

// rangeAxis runs exactly from low to high.
func rangeAxis(low, high float64) axis {
	if low, high := bounded(low), bounded(high); !isFlat(low, high) {
		return stepFor(high-low).within(low, high)
	}
	return axis{low: low, high: high, ticks: []tick{{0.5, digits(low, 7)}}}
}

// wholeStep is stepFor on an axis of integers.
func wholeStep(span float64) step { return stepFor(max(span, 5)) }

// percentAxis runs from 0 to a fraction.
func percentAxis(high float64) axis {
	a := valueAxis(0, 100*high)
	a.high /= 100
	for i := range a.ticks {
		a.ticks[i].label += "%"
	}
	return a
}

// place is the fraction of the way along at which a value lies.
func (a axis) place(value float64) float64 { return min(max((value-a.low)/(a.high-a.low), 0), 1) }

// extent estimates, on the wide side, which pixels a label covers on an axis of some width.
// One that would stick out is moved inwards, by the anchor that is returned.
func (t tick) extent(width float64) (left, right float64, anchor string) {
	var size float64
	for _, r := range t.label {
		size += 8
		if !strings.ContainsRune("0123456789.,-_abcdefghijklnopqrstuvxyz", r) {
			size += 5
		}
	}
	const margin = 12 // what a plot has free beside it
	switch at := t.place * width; {
	case at-size/2 < -margin:
		return at, at + size, "start"
	case at+size/2 > width+margin:
		return at - size, at, "end"
	default:
		return at - size/2, at + size/2, "middle"
	}
}

// spaced keeps every nth tick, for the least n at which labels stay apart on an axis of some width.
func spaced(ticks []tick, width float64) []tick {
	const gap = 8
	for stride := 1; ; stride++ {
		var kept []tick
		apart, free := true, math.Inf(-1)
		for i := 0; i < len(ticks) && apart; i += stride {
			left, right, _ := ticks[i].extent(width)
			kept, apart, free = append(kept, ticks[i]), left >= free, right+gap
		}
		if apart {
			return kept
		}
	}
}
