package kernel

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
