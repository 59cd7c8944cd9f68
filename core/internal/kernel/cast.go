package kernel

import (
	"math"
	"sync"

	"github.com/x448/float16"
)

// Widen decodes len(dst) elements of src, exactly.
func Widen(dst []float32, src []byte, f Format) {
	src = first(src, len(dst)*f.Size())
	if n := bulk(vector.widen[f] != nil, len(dst), floatStep); n > 0 {
		vector.widen[f](&dst[0], &src[0], uintptr(n))
		dst, src = dst[n:], src[n*f.Size():]
	}
	switch {
	case len(dst) == 0:
	case f == F16:
		widenF16(dst, src)
	case f == BF16:
		widenBF16(dst, src)
	case littleEndian:
		copy(bytesOf(dst), src)
	default:
		for i := range dst {
			dst[i] = math.Float32frombits(le.Uint32(src[4*i:]))
		}
	}
}

var f16Values = sync.OnceValue(func() *[1 << 16]float32 {
	values := new([1 << 16]float32)
	for bits := range values {
		values[bits] = float16.Frombits(uint16(bits)).Float32()
	}
	return values
})

func widenF16(dst []float32, src []byte) {
	values := f16Values()
	i := 0
	for ; i+4 <= len(dst); i += 4 {
		d, four := dst[i:i+4], le.Uint64(src[2*i:2*i+8])
		d[0], d[1] = values[uint16(four)], values[uint16(four>>16)]
		d[2], d[3] = values[uint16(four>>32)], values[uint16(four>>48)]
	}
	for ; i < len(dst); i++ {
		dst[i] = values[le.Uint16(src[2*i:])]
	}
}

// widenBF16 relies on a bfloat16 being the upper half of a float32.
func widenBF16(dst []float32, src []byte) {
	i := 0
	if littleEndian {
		out := bytesOf(dst)
		for ; i+4 <= len(dst); i += 4 {
			d, four := out[4*i:4*i+16], le.Uint64(src[2*i:2*i+8])
			le.PutUint64(d, four&0xffff<<16|four>>16<<48)
			le.PutUint64(d[8:], four>>32&0xffff<<16|four>>48<<48)
		}
	}
	for ; i < len(dst); i++ {
		dst[i] = math.Float32frombits(uint32(le.Uint16(src[2*i:])) << 16)
	}
}

// Narrow encodes src into dst, rounding as PyTorch does: to the nearest value,
// ties to even, and overflow to infinity. NaN stays NaN.
func Narrow(dst []byte, src []float32, f Format) {
	dst = first(dst, len(src)*f.Size())
	if n := bulk(vector.narrow[f] != nil, len(src), floatStep); n > 0 {
		vector.narrow[f](&dst[0], &src[0], uintptr(n))
		dst, src = dst[n*f.Size():], src[n:]
	}
	switch {
	case f == F16:
		narrowF16(dst, src)
	case f == BF16:
		narrowBF16(dst, src)
	case littleEndian:
		copy(dst, bytesOf(src))
	default:
		for i, v := range src {
			le.PutUint32(dst[4*i:], math.Float32bits(v))
		}
	}
}

func narrowF16(dst []byte, src []float32) {
	for i, v := range src {
		le.PutUint16(dst[2*i:2*i+2], toF16(v))
	}
}

func toF16(v float32) uint16 {
	const (
		smallestNormal = (127 - 14) << 23 // 2⁻¹⁴, as float32 bits
		tooLarge       = (127 + 16) << 23 // 2¹⁶
		rebias         = (127 - 15) << 23
	)
	bits := math.Float32bits(v)
	magnitude := bits & 0x7fffffff
	if magnitude-smallestNormal >= tooLarge-smallestNormal {
		return float16.Fromfloat32(v).Bits()
	}
	return uint16(bits>>16&0x8000 | (magnitude-rebias+0xfff+magnitude>>13&1)>>13)
}

func narrowBF16(dst []byte, src []float32) {
	i := 0
	for ; i+4 <= len(src); i += 4 {
		s := src[i : i+4]
		le.PutUint64(dst[2*i:2*i+8], toBF16(s[0])|toBF16(s[1])<<16|toBF16(s[2])<<32|toBF16(s[3])<<48)
	}
	for ; i < len(src); i++ {
		le.PutUint16(dst[2*i:], uint16(toBF16(src[i])))
	}
}

// toBF16 adds just under half a unit, and the rest of the half when the kept part is odd.
func toBF16(v float32) uint64 {
	bits := uint64(math.Float32bits(v))
	if bits&0x7fffffff > 0x7f800000 {
		return 0x7fc0
	}
	return (bits + 0x7fff + bits>>16&1) >> 16
}
