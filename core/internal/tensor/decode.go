package tensor

import (
	"encoding/binary"
	"math"
	"sync"

	"github.com/x448/float16"

	"depickle/core/internal/kernel"
)

// Decode converts the first len(dst) elements of src to float64. A complex
// element gives its magnitude. It reports false for the 6-bit types, whose packing
// no library defines.
func (d DType) Decode(dst []float64, src []byte) bool {
	if format, ok := d.format(); ok {
		var narrow [512]float32
		for len(dst) > 0 {
			block := narrow[:min(len(narrow), len(dst))]
			kernel.Widen(block, src[:len(block)*format.Size()], format)
			for i, value := range block {
				dst[i] = float64(value)
			}
			dst, src = dst[len(block):], src[len(block)*format.Size():]
		}
		return true
	}
	element, ok := decoders[d]
	if !ok {
		return false
	}
	for i := range dst {
		dst[i] = element(src, i)
	}
	return true
}

var le = binary.LittleEndian

func half(p []byte, i int) float64   { return float64(float16.Frombits(le.Uint16(p[2*i:])).Float32()) }
func single(p []byte, i int) float64 { return float64(math.Float32frombits(le.Uint32(p[4*i:]))) }
func double(p []byte, i int) float64 { return math.Float64frombits(le.Uint64(p[8*i:])) }

// decoders give element i of p.
var decoders = map[DType]func(p []byte, i int) float64{
	Bool: func(p []byte, i int) float64 { return float64(min(p[i], 1)) },
	U8:   func(p []byte, i int) float64 { return float64(p[i]) },
	I8:   func(p []byte, i int) float64 { return float64(int8(p[i])) },
	U16:  func(p []byte, i int) float64 { return float64(le.Uint16(p[2*i:])) },
	I16:  func(p []byte, i int) float64 { return float64(int16(le.Uint16(p[2*i:]))) },
	U32:  func(p []byte, i int) float64 { return float64(le.Uint32(p[4*i:])) },
	I32:  func(p []byte, i int) float64 { return float64(int32(le.Uint32(p[4*i:]))) },
	U64:  func(p []byte, i int) float64 { return float64(le.Uint64(p[8*i:])) },
	I64:  func(p []byte, i int) float64 { return float64(int64(le.Uint64(p[8*i:]))) },
	F64:  double,
	C32:  magnitude(half),
	C64:  magnitude(single),
	C128: magnitude(double),

	F4:     func(p []byte, i int) float64 { return minifloat(p[i/2]>>(i%2*4)&0xF, 2, 1, 1) },
	F8E5M2: table(func(b byte) float64 { return half([]byte{0, b}, 0) }),
	F8E4M3: table(func(b byte) float64 { return unlessNaN(b&0x7F == 0x7F, minifloat(b, 4, 3, 7)) }),
	F8E8M0: table(func(b byte) float64 { return unlessNaN(b == 0xFF, math.Ldexp(1, int(b)-127)) }),

	F8E4M3FNUZ: table(func(b byte) float64 { return unlessNaN(b == 0x80, minifloat(b, 4, 3, 8)) }),
	F8E5M2FNUZ: table(func(b byte) float64 { return unlessNaN(b == 0x80, minifloat(b, 5, 2, 16)) }),
}

func magnitude(part func([]byte, int) float64) func([]byte, int) float64 {
	return func(p []byte, i int) float64 { return math.Hypot(part(p, 2*i), part(p, 2*i+1)) }
}

func table(decode func(byte) float64) func([]byte, int) float64 {
	values := sync.OnceValue(func() *[256]float64 {
		var values [256]float64
		for b := range values {
			values[b] = decode(byte(b))
		}
		return &values
	})
	return func(p []byte, i int) float64 { return values()[p[i]] }
}

// minifloat decodes a sign, an exponent and a fraction, with subnormals and no infinity.
func minifloat(b byte, exponentBits, fractionBits, bias int) float64 {
	exponent, fraction := int(b)>>fractionBits&(1<<exponentBits-1), int(b)&(1<<fractionBits-1)
	if exponent > 0 {
		fraction += 1 << fractionBits
	}
	value := math.Ldexp(float64(fraction), max(exponent, 1)-bias-fractionBits)
	if b>>(exponentBits+fractionBits) != 0 {
		return -value
	}
	return value
}

func unlessNaN(isNaN bool, value float64) float64 {
	if isNaN {
		return math.NaN()
	}
	return value
}

// NonFinite counts the NaN and the infinite elements in p.
func (d DType) NonFinite(p []byte) (nan, inf int64) {
	if format, ok := d.format(); ok {
		nans, infs := kernel.NonFinite(format, p)
		return int64(nans), int64(infs)
	}
	element, ok := decoders[d]
	if !ok || d[0] != 'F' && d[0] != 'C' {
		return 0, 0
	}
	for i := range int(int64(len(p)) * 8 / d.Bits()) {
		if value := element(p, i); math.IsNaN(value) {
			nan++
		} else if math.IsInf(value, 0) {
			inf++
		}
	}
	return nan, inf
}
