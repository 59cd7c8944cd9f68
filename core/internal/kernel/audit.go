package kernel

import (
	"math"
	"structs"
	"sync"
)

// Audited tells how well a run of merged weights matches base + update.
type Audited struct {
	Wrong     int // elements outside the tolerance, and all that involve NaN or Inf
	Moved     int // elements whose update is not zero
	Unchanged int // those of them that still equal the base

	// Sums of squares, good to about four digits. Error is that of (got-base)-update.
	Base, Update, Error float64
}

// auditLanes carries the tolerances to a vector routine, and its totals back, lane by lane.
type auditLanes struct {
	_                       structs.HostLayout
	right, moved, unchanged [8]int32
	bases, updates, errors  [8]float32
	relative, absolute      float32
}

var auditPool = sync.Pool{New: func() any { return new(auditLanes) }}

// Audit compares got with want = base + update, allowing it to be off by absolute, or by
// relative times the largest power of two in |want|: a fixed share of a unit in the last place.
// It verifies merges, so it shares nothing with [Add] and [Narrow].
func Audit(got, base, update []float32, relative, absolute float32) Audited {
	const blockSize = 4096 // Few enough for totals in float32.
	base, update = first(base, len(got)), first(update, len(got))
	lanes := auditPool.Get().(*auditLanes)
	defer auditPool.Put(lanes)
	lanes.relative, lanes.absolute = relative, absolute

	var a Audited
	for i := 0; i < len(got); i += blockSize {
		from, to := i, min(i+blockSize, len(got))
		if n := bulk(vector.audit != nil, to-from, floatStep); n > 0 {
			vector.audit(&got[i], &base[i], &update[i], uintptr(n), lanes)
			if a.addLanes(lanes, n) {
				from += n
			}
		}
		a.addElements(got[from:to], base[from:to], update[from:to], relative, absolute)
	}
	return a
}

// addLanes adds the totals of n elements, unless they overflowed float32.
func (a *Audited) addLanes(lanes *auditLanes, n int) bool {
	total := *a
	total.Wrong += n
	for i := range lanes.right {
		total.Wrong -= int(lanes.right[i])
		total.Moved += int(lanes.moved[i])
		total.Unchanged += int(lanes.unchanged[i])
		total.Base += float64(lanes.bases[i])
		total.Update += float64(lanes.updates[i])
		total.Error += float64(lanes.errors[i])
	}
	if math.IsInf(total.Base+total.Update+total.Error, 0) {
		return false
	}
	*a = total
	return true
}

func (a *Audited) addElements(got, base, update []float32, relative, absolute float32) {
	total := *a
	for i, g := range got {
		b, u := base[i], update[i]
		want := b + u
		tolerance := max(math.Float32frombits(math.Float32bits(want)&exponents[F32])*relative, absolute)
		// Subtracting makes an infinite error NaN, and so wrong, even if the tolerance is infinite.
		if excess := math.Abs(float64(g-want)) - float64(tolerance); !(excess <= 0) {
			total.Wrong++
		}
		if u != 0 {
			total.Moved++
			if g == b {
				total.Unchanged++
			}
		}
		e := float64(g - b - u)
		total.Base += float64(b) * float64(b)
		total.Update += float64(u) * float64(u)
		total.Error += e * e
	}
	*a = total
}
