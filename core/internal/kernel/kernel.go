// Package kernel holds the loops that run over every byte of a model.
//
// Bytes are little-endian and may be unaligned, and strides count bytes.
// No kernel allocates, and all are safe for concurrent use.
package kernel

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"math"

	"github.com/x448/float16"
)

// Format is a floating-point encoding.
type Format uint8

// The formats that the kernels read and write.
const (
	F32 Format = iota
	F16
	BF16
)

// Size returns the number of bytes in one element.
func (f Format) Size() int {
	if f == F32 {
		return 4
	}
	return 2
}

// Equal reports whether a and b hold the same bytes.
func Equal(a, b []byte) bool { return bytes.Equal(a, b) }

// CRC32 returns the IEEE checksum crc updated with p.
func CRC32(crc uint32, p []byte) uint32 { return crc32.Update(crc, crc32.IEEETable, p) }

// Transpose writes to dst the cols×rows transpose of src, a rows×cols matrix of size-byte elements.
func Transpose(dst []byte, dstStride int, src []byte, srcStride int, rows, cols, size int) {
	for r := range rows {
		for c := range cols {
			copy(dst[c*dstStride+r*size:][:size], src[r*srcStride+c*size:][:size])
		}
	}
}

// EqualTransposed reports whether t (cols×rows) is the transpose of src (rows×cols).
func EqualTransposed(t []byte, tStride int, src []byte, srcStride int, rows, cols, size int) bool {
	for c := range cols {
		for r := range rows {
			if !bytes.Equal(t[c*tStride+r*size:][:size], src[r*srcStride+c*size:][:size]) {
				return false
			}
		}
	}
	return true
}

func load(p []byte, i int, f Format) float32 {
	switch f {
	case F16:
		return float16.Frombits(binary.LittleEndian.Uint16(p[2*i:])).Float32()
	case BF16:
		return math.Float32frombits(uint32(binary.LittleEndian.Uint16(p[2*i:])) << 16)
	default:
		return math.Float32frombits(binary.LittleEndian.Uint32(p[4*i:]))
	}
}

// NonFinite counts the NaNs and the infinities in p.
func NonFinite(f Format, p []byte) (nan, inf int) {
	for i := range len(p) / f.Size() {
		switch v := float64(load(p, i, f)); {
		case math.IsNaN(v):
			nan++
		case math.IsInf(v, 0):
			inf++
		}
	}
	return nan, inf
}

// Widen decodes len(dst) elements of src, exactly.
func Widen(dst []float32, src []byte, f Format) {
	for i := range dst {
		dst[i] = load(src, i, f)
	}
}

// Narrow encodes src into dst, rounding as PyTorch does: to the nearest, ties to even.
func Narrow(dst []byte, src []float32, f Format) {
	for i, v := range src {
		bits := math.Float32bits(v)
		switch {
		case f == F32:
			binary.LittleEndian.PutUint32(dst[4*i:], bits)
		case f == F16:
			binary.LittleEndian.PutUint16(dst[2*i:], float16.Fromfloat32(v).Bits())
		case math.IsNaN(float64(v)):
			binary.LittleEndian.PutUint16(dst[2*i:], 0x7fc0)
		default:
			binary.LittleEndian.PutUint16(dst[2*i:], uint16((bits+0x7fff+bits>>16&1)>>16))
		}
	}
}

// Sums returns the sum of values and the sum of their squares, accumulated in float64.
func Sums(values []float32) (sum, squares float64) {
	for _, v := range values {
		sum += float64(v)
		squares += float64(v) * float64(v)
	}
	return sum, squares
}

// AddLowRank adds b (rows×rank) · a (rank×cols) to dst (rows×cols). All are row-major.
func AddLowRank(dst, b, a []float32, rows, cols, rank int) {
	for r := range rows {
		for c := range cols {
			var sum float32
			for k := range rank {
				sum += b[r*rank+k] * a[k*cols+c]
			}
			dst[r*cols+c] += sum
		}
	}
}

// Dot returns the dot product of row and probe, accumulated in float64.
func Dot(row []float32, probe []float64) float64 {
	var sum float64
	for i, v := range row {
		sum += float64(v) * probe[i]
	}
	return sum
}
