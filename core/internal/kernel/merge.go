package kernel

import (
	"math"
	"structs"
	"sync"
)

// LowRank sets dst (rows×cols) to b (rows×rank) · a (rank×cols). All are row-major.
// It is fastest when rows is a multiple of 4.
//
// Every route sums an element's products in float32, in the order of the rank and without
// fusing multiply and add, so all machines give the same bits.
func LowRank(dst, b, a []float32, rows, cols, rank int) {
	if min(rows, cols, rank) <= 0 {
		clear(dst[:rows*cols])
		return
	}
	_, _, _ = dst[rows*cols-1], b[rows*rank-1], a[rank*cols-1]
	n := bulk(vector.lowRank != nil, cols, floatStep)
	vectorRows := bulk(n > 0, rows, lowRankRows)
	for r := 0; r < vectorRows; r += lowRankRows {
		vector.lowRank(&dst[r*cols], &b[r*rank], &a[0], uintptr(n), uintptr(cols), uintptr(rank))
	}
	for r := range rows {
		from := 0
		if r < vectorRows {
			from = n
		}
		lowRankRow(dst[r*cols:][:cols], b[r*rank:][:rank], a, from)
	}
}

// lowRankRow sets row to weights · a, starting at column c. The conversions forbid fusing.
func lowRankRow(row, weights, a []float32, c int) {
	cols := len(row)
	for ; c+8 <= cols; c += 8 {
		var s0, s1, s2, s3, s4, s5, s6, s7 float32
		at := c
		for _, w := range weights {
			x := a[at : at+8]
			s0, s1, s2, s3 = s0+float32(w*x[0]), s1+float32(w*x[1]), s2+float32(w*x[2]), s3+float32(w*x[3])
			s4, s5, s6, s7 = s4+float32(w*x[4]), s5+float32(w*x[5]), s6+float32(w*x[6]), s7+float32(w*x[7])
			at += cols
		}
		d := row[c : c+8]
		d[0], d[1], d[2], d[3], d[4], d[5], d[6], d[7] = s0, s1, s2, s3, s4, s5, s6, s7
	}
	for ; c < cols; c++ {
		var sum float32
		for k, w := range weights {
			sum += float32(w * a[k*cols+c])
		}
		row[c] = sum
	}
}

// Add sets dst to x + y. It may be one of them.
func Add(dst, x, y []float32) {
	x, y = first(x, len(dst)), first(y, len(dst))
	i := bulk(vector.add != nil, len(dst), floatStep)
	if i > 0 {
		vector.add(&dst[0], &x[0], &y[0], uintptr(i))
	}
	for ; i+4 <= len(dst); i += 4 {
		d, a, b := dst[i:i+4], x[i:i+4], y[i:i+4]
		d[0], d[1], d[2], d[3] = a[0]+b[0], a[1]+b[1], a[2]+b[2], a[3]+b[3]
	}
	for ; i < len(dst); i++ {
		dst[i] = x[i] + y[i]
	}
}

// Sums returns the sum of values and the sum of their squares, accumulated in float64.
func Sums(values []float32) (sum, squares float64) {
	if n := bulk(vector.sum != nil, len(values), floatStep); n > 0 {
		sum, squares = vector.sum(&values[0], uintptr(n)), vector.squares(&values[0], uintptr(n))
		values = values[n:]
	}
	i := 0
	for ; i+4 <= len(values); i += 4 {
		v := values[i : i+4]
		a, b, c, d := float64(v[0]), float64(v[1]), float64(v[2]), float64(v[3])
		sum += (a + b) + (c + d)
		squares += (a*a + b*b) + (c*c + d*d)
	}
	for _, v := range values[i:] {
		sum += float64(v)
		squares += float64(v) * float64(v)
	}
	return sum, squares
}

// Dot returns the dot product of row and the first len(row) values of probe, accumulated in float64.
// It verifies merges, so it shares nothing with [LowRank].
func Dot(row []float32, probe []float64) float64 {
	probe = first(probe, len(row))
	var sum float64
	i := bulk(vector.dot != nil, len(row), floatStep)
	if i > 0 {
		sum = vector.dot(&row[0], &probe[0], uintptr(i))
	}
	for ; i+8 <= len(row); i += 8 {
		r, p := row[i:i+8], probe[i:i+8]
		pair := func(at int) float64 { return float64(r[at])*p[at] + float64(r[at+1])*p[at+1] }
		sum += (pair(0) + pair(2)) + (pair(4) + pair(6))
	}
	for ; i < len(row); i++ {
		sum += float64(row[i]) * probe[i]
	}
	return sum
}

// Accumulate adds each value to its sum.
func Accumulate(sums []float64, values []float32) {
	sums = first(sums, len(values))
	n := bulk(vector.accumulate != nil, len(values), floatStep)
	if n > 0 {
		vector.accumulate(&sums[0], &values[0], uintptr(n))
	}
	for i := n; i < len(values); i++ {
		sums[i] += float64(values[i])
	}
}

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
