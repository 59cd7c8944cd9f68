package kernel

import "bytes"

// EqualTransposed reports whether t (cols×rows) is the transpose of src (rows×cols).
//
// It verifies [Transpose], so it works another way: that shuffles squares within registers, while
// this fetches each element of a column of src by its own address, and compares it with a row of t.
func EqualTransposed(t []byte, tStride int, src []byte, srcStride int, rows, cols, size int) bool {
	if rows <= 0 || cols <= 0 {
		return true
	}
	t, src = matrix(t, tStride, cols, rows*size), matrix(src, srcStride, rows, cols*size)

	// Neighbouring columns share cache lines, so go down only a few rows at a time. More would evict
	// each other when the stride is a multiple of 4 KiB, as it often is.
	const stripCols = 64
	for c := 0; c < cols; c += stripCols {
		for r := 0; r < rows; r += tileSide {
			height, compare := min(tileSide, rows-r), equalElements
			if height == tileSide && (size == 2 || size == 4) {
				compare = equalColumns
			}
			if !compare(t[c*tStride+r*size:], tStride, src[r*srcStride+c*size:], srcStride, height, min(stripCols, cols-c), size) {
				return false
			}
		}
	}
	return true
}

// equalColumns takes elements of 2 or 4 bytes, and exactly tileSide rows.
func equalColumns(t []byte, tStride int, src []byte, srcStride int, rows, cols, size int) bool {
	if routine := vector.equalTransposed[size]; routine != nil {
		return routine(&t[0], uintptr(tStride), &src[0], uintptr(srcStride), uintptr(rows), uintptr(cols))
	}
	var diff uint32
	for c := range cols {
		at, down := c*tStride, c*size
		if size == 2 {
			row := (*[2 * tileSide]byte)(t[at : at+2*tileSide])
			d := func(r int) uint16 { return le.Uint16(row[2*r:]) ^ le.Uint16(src[down+r*srcStride:down+r*srcStride+2]) }
			diff |= uint32(d(0) | d(1) | d(2) | d(3) | d(4) | d(5) | d(6) | d(7))
		} else {
			row := (*[4 * tileSide]byte)(t[at : at+4*tileSide])
			d := func(r int) uint32 { return le.Uint32(row[4*r:]) ^ le.Uint32(src[down+r*srcStride:down+r*srcStride+4]) }
			diff |= d(0) | d(1) | d(2) | d(3) | d(4) | d(5) | d(6) | d(7)
		}
	}
	return diff == 0
}

func equalElements(t []byte, tStride int, src []byte, srcStride int, rows, cols, size int) bool {
	for c := range cols {
		for r := range rows {
			if !bytes.Equal(t[c*tStride+r*size:][:size], src[r*srcStride+c*size:][:size]) {
				return false
			}
		}
	}
	return true
}
