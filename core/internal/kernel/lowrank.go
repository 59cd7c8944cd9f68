package kernel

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
