package kernel

import "math"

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
