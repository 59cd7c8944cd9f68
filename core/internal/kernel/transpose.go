package kernel

import (
	"bytes"
)

// Transpose writes to dst the cols×rows transpose of src, a rows×cols matrix of size-byte elements.
func Transpose(dst []byte, dstStride int, src []byte, srcStride int, rows, cols, size int) {
	if rows <= 0 || cols <= 0 {
		return
	}
	dst, src = matrix(dst, dstStride, cols, rows*size), matrix(src, srcStride, rows, cols*size)

	const side = 64 // A block's cache lines, in both matrices, stay loaded until they are used up.
	for c := 0; c < cols; c += side {
		for r := 0; r < rows; r += side {
			transposeBlock(dst[c*dstStride+r*size:], dstStride, src[r*srcStride+c*size:], srcStride,
				min(side, rows-r), min(side, cols-c), size)
		}
	}
}

// transposeBlock moves whole tiles by the fastest route, then the edges one element at a time.
func transposeBlock(dst []byte, dstStride int, src []byte, srcStride int, rows, cols, size int) {
	tiledRows, tiledCols := rows-rows%tileSide, cols-cols%tileSide
	switch {
	case tiledRows == 0 || tiledCols == 0 || size != 2 && size != 4:
		tiledRows, tiledCols = 0, 0
	case vector.transpose[size] != nil:
		vector.transpose[size](&dst[0], uintptr(dstStride), &src[0], uintptr(srcStride), uintptr(tiledRows), uintptr(tiledCols))
	case size == 2:
		transpose2(dst, dstStride, src, srcStride, tiledRows, tiledCols)
	default:
		transpose4(dst, dstStride, src, srcStride, tiledRows, tiledCols)
	}
	if tiledCols < cols {
		moveElements(dst[tiledCols*dstStride:], dstStride, src[tiledCols*size:], srcStride, rows, cols-tiledCols, size)
	}
	if tiledRows < rows {
		moveElements(dst[tiledRows*size:], dstStride, src[tiledRows*srcStride:], srcStride, rows-tiledRows, tiledCols, size)
	}
}

// swapLanes transposes the 2×2 squares that x and y form as rows. Their lanes are
// width bits wide, and even selects the first lane of each pair.
func swapLanes(x, y uint64, width uint, even uint64) (uint64, uint64) {
	delta := (x>>width ^ y) & even
	return x ^ delta<<width, y ^ delta
}

// transpose2 turns squares of 4×4 elements, each held in four words.
func transpose2(dst []byte, dstStride int, src []byte, srcStride int, rows, cols int) {
	for c := 0; c < cols; c += 4 {
		for r := 0; r < rows; r += 4 {
			from, to := r*srcStride+2*c, c*dstStride+2*r
			load := func(at int) uint64 { return le.Uint64(src[at : at+8]) }
			store := func(at int, word uint64) { le.PutUint64(dst[at:at+8], word) }
			w0, w1 := swapLanes(load(from), load(from+srcStride), 16, 0x0000ffff0000ffff)
			w2, w3 := swapLanes(load(from+2*srcStride), load(from+3*srcStride), 16, 0x0000ffff0000ffff)
			w0, w2 = swapLanes(w0, w2, 32, 0xffffffff)
			w1, w3 = swapLanes(w1, w3, 32, 0xffffffff)
			store(to, w0)
			store(to+dstStride, w1)
			store(to+2*dstStride, w2)
			store(to+3*dstStride, w3)
		}
	}
}

// transpose4 turns four squares of 2×2 elements at a time, one below the other.
func transpose4(dst []byte, dstStride int, src []byte, srcStride int, rows, cols int) {
	for c := 0; c < cols; c += 2 {
		for r := 0; r < rows; r += 8 {
			from, to := r*srcStride+4*c, c*dstStride+4*r
			upper, lower := (*[32]byte)(dst[to:to+32]), (*[32]byte)(dst[to+dstStride:to+dstStride+32])
			turn := func(row int) {
				at := from + row*srcStride
				x, y := swapLanes(le.Uint64(src[at:at+8]), le.Uint64(src[at+srcStride:at+srcStride+8]), 32, 0xffffffff)
				le.PutUint64(upper[4*row:], x)
				le.PutUint64(lower[4*row:], y)
			}
			turn(0)
			turn(2)
			turn(4)
			turn(6)
		}
	}
}

func moveElements(dst []byte, dstStride int, src []byte, srcStride int, rows, cols, size int) {
	for c := range cols {
		for r := range rows {
			to, from := dst[c*dstStride+r*size:], src[r*srcStride+c*size:]
			switch size {
			case 1:
				to[0] = from[0]
			case 2:
				le.PutUint16(to, le.Uint16(from))
			case 4:
				le.PutUint32(to, le.Uint32(from))
			case 8:
				le.PutUint64(to, le.Uint64(from))
			default:
				copy(to[:size], from)
			}
		}
	}
}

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
