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

// An encoding describes a format by its fields alone.
type encoding struct{ exponentBits, fractionBits uint32 }

var encodings = [...]encoding{F32: {8, 23}, F16: {5, 10}, BF16: {8, 7}}

// IsRounded reports whether each element of got is the one of src, rounded to the nearest, ties to even.
//
// It verifies [Widen] and [Narrow], so it works another way: it rounds nothing, and measures
// how far each result lies from its source.
func IsRounded(got []byte, to Format, src []byte, from Format) bool {
	count := len(got) / to.Size()
	src = first(src, count*from.Size())
	result, source := encodings[to], encodings[from]
	resultScale, sourceScale := result.scale(), source.scale()
	var half, odd uint32 // half a step of the result on the scale, and its last bit
	if to != F32 {
		half, odd = 1<<(resultScale.shift-1), 1
	}
	for i := range count {
		r, s := elementAt(got, i, to), elementAt(src, i, from)
		x, y := r&resultScale.magnitude, s&sourceScale.magnitude
		distance := int32(resultScale.place(x) - sourceScale.place(y))
		near := uint32(max(distance, -distance))+r&odd <= half && resultScale.isNormal(x) && sourceScale.isNormal(y)
		sameSign := (x == r) == (y == s)
		if sameSign && (near || x|y == 0) {
			continue
		}
		if !result.isNearest(r, source.value(s)) {
			return false
		}
	}
	return true
}

func elementAt(p []byte, i int, f Format) uint32 {
	if f == F32 {
		return le.Uint32(p[4*i:])
	}
	return uint32(le.Uint16(p[2*i:]))
}

// A scale puts a format's normal magnitudes where float32's bits have them. There the
// values of a narrower format are evenly spaced, so that nearness is a subtraction.
type scale struct{ magnitude, smallest, span, shift, offset uint32 }

func (e encoding) scale() scale {
	smallest := uint32(1) << e.fractionBits
	return scale{
		magnitude: e.sign() - 1, smallest: smallest, span: e.infinity() - smallest,
		shift: 23 - e.fractionBits, offset: (127 - e.bias()) << 23,
	}
}

func (s *scale) place(magnitude uint32) uint32  { return magnitude<<(s.shift&31) + s.offset }
func (s *scale) isNormal(magnitude uint32) bool { return magnitude-s.smallest < s.span }

func (e encoding) sign() uint32     { return 1 << (e.exponentBits + e.fractionBits) }
func (e encoding) bias() uint32     { return 1<<(e.exponentBits-1) - 1 }
func (e encoding) infinity() uint32 { return (1<<e.exponentBits - 1) << e.fractionBits }

// size takes infinity for the next power of two, which is how rounding treats it.
func (e encoding) size(magnitude uint32) float64 {
	exponent, fraction := magnitude>>e.fractionBits, magnitude&(1<<e.fractionBits-1)
	if exponent > 0 {
		fraction += 1 << e.fractionBits
	}
	return math.Ldexp(float64(fraction), int(max(exponent, 1))-int(e.bias()+e.fractionBits))
}

func (e encoding) value(bits uint32) float64 {
	magnitude := bits &^ e.sign()
	size := e.size(magnitude)
	if magnitude > e.infinity() {
		return math.NaN()
	}
	if magnitude == e.infinity() {
		size = math.Inf(1)
	}
	if bits != magnitude {
		return -size
	}
	return size
}

// isNearest is the definition: the value lies between the midpoints to the result's two neighbours.
func (e encoding) isNearest(bits uint32, value float64) bool {
	magnitude := bits &^ e.sign()
	if isNaN := magnitude > e.infinity(); isNaN || math.IsNaN(value) {
		return isNaN && math.IsNaN(value)
	}
	if math.Signbit(value) != (bits != magnitude) {
		return false
	}
	low, high := 0.0, math.Inf(1)
	if magnitude > 0 {
		low = (e.size(magnitude-1) + e.size(magnitude)) / 2
	}
	if magnitude < e.infinity() {
		high = (e.size(magnitude) + e.size(magnitude+1)) / 2
	}
	size := math.Abs(value)
	if magnitude%2 == 0 {
		return low <= size && size <= high
	}
	return low < size && size < high
}
