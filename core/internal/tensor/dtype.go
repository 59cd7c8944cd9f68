package tensor

import (
	"encoding/binary"
	"iter"
	"math"
	"strconv"
	"strings"
	"sync"

	"github.com/x448/float16"

	"depickle/core/internal/kernel"
)

// A DType is an element type, named as safetensors names it.
type DType string

// The element types.
const (
	Bool       DType = "BOOL"
	U8         DType = "U8"
	I8         DType = "I8"
	U16        DType = "U16"
	I16        DType = "I16"
	U32        DType = "U32"
	I32        DType = "I32"
	U64        DType = "U64"
	I64        DType = "I64"
	F4         DType = "F4"
	F6E2M3     DType = "F6_E2M3"
	F6E3M2     DType = "F6_E3M2"
	F8E5M2     DType = "F8_E5M2"
	F8E4M3     DType = "F8_E4M3"
	F8E8M0     DType = "F8_E8M0"
	F8E4M3FNUZ DType = "F8_E4M3FNUZ"
	F8E5M2FNUZ DType = "F8_E5M2FNUZ"
	F16        DType = "F16"
	BF16       DType = "BF16"
	F32        DType = "F32"
	F64        DType = "F64"
	C32        DType = "C32" // not in safetensors
	C64        DType = "C64"
	C128       DType = "C128" // not in safetensors
)

var dtypes = map[DType]struct {
	bits  int64
	torch string
}{
	Bool: {8, "bool"}, U8: {8, "uint8"}, I8: {8, "int8"}, U16: {16, "uint16"}, I16: {16, "int16"},
	U32: {32, "uint32"}, I32: {32, "int32"}, U64: {64, "uint64"}, I64: {64, "int64"},
	F4: {4, "float4_e2m1fn_x2"}, F6E2M3: {6, "float6_e2m3fn"}, F6E3M2: {6, "float6_e3m2fn"},
	F8E5M2: {8, "float8_e5m2"}, F8E4M3: {8, "float8_e4m3fn"}, F8E8M0: {8, "float8_e8m0fnu"},
	F8E4M3FNUZ: {8, "float8_e4m3fnuz"}, F8E5M2FNUZ: {8, "float8_e5m2fnuz"},
	F16: {16, "float16"}, BF16: {16, "bfloat16"}, F32: {32, "float32"}, F64: {64, "float64"},
	C32: {32, "complex32"}, C64: {64, "complex64"}, C128: {128, "complex128"},
}

// ParseDType accepts a dtype's own name in either case, or the name that torch gives it.
func ParseDType(name string) (DType, bool) {
	if d := DType(strings.ToUpper(name)); d.Bits() > 0 {
		return d, true
	}
	for d, facts := range dtypes {
		if facts.torch == name {
			return d, true
		}
	}
	return "", false
}

// Bits returns the width of one element, or 0 for an unknown dtype.
func (d DType) Bits() int64 {
	switch d { // Every size goes through here, and under wasm a map is slow.
	case F32:
		return 32
	case BF16, F16:
		return 16
	default:
		return dtypes[d].bits
	}
}

// Bytes returns the size of n elements.
func (d DType) Bytes(n int64) int64 { return n * d.Bits() / 8 }

// Torch returns the name that torch and config.json use, such as "bfloat16".
func (d DType) Torch() string { return dtypes[d].torch }

// IsFloat reports whether d is a real floating-point type of 16 bits or more.
// Narrower ones hold quantized values, which mean nothing without their scales.
func (d DType) IsFloat() bool { return d == F16 || d == BF16 || d == F32 || d == F64 }

// Formats has the dtypes that the kernel computes with.
var Formats = map[DType]kernel.Format{F32: kernel.F32, F16: kernel.F16, BF16: kernel.BF16}

// A Shape lists a tensor's dimensions, outermost first.
type Shape []int64

// maxElements leaves room to count bits in an int64.
const maxElements = math.MaxInt64 >> 8

// Elements returns the product of the dimensions, or -1 if one is negative or
// the product is beyond any real tensor.
func (s Shape) Elements() int64 {
	product, empty := int64(1), false
	for _, n := range s {
		switch {
		case n == 0:
			empty = true
		case n < 0 || n > maxElements/product:
			return -1
		default:
			product *= n
		}
	}
	if empty {
		return 0
	}
	return product
}

// String spells the shape as "[768, 2304]".
func (s Shape) String() string {
	parts := make([]string, len(s))
	for i, n := range s {
		parts[i] = strconv.FormatInt(n, 10)
	}
	return "[" + strings.Join(parts, ", ") + "]"
}

// strides returns how far apart neighbours are in row-major order.
func (s Shape) strides() []int64 {
	strides, step := make([]int64, len(s)), int64(1)
	for i := len(s) - 1; i >= 0; i-- {
		strides[i], step = step, step*s[i]
	}
	return strides
}

// cachedElements is how many elements are decoded at a time: few enough to stay in the cache.
const cachedElements = 8 << 10

// Floats decodes floating-point elements as float32, which is also torch's way from F64 to a 16-bit type.
// It yields as many at a time as fit the buffer, with the index of the first.
func (d DType) Floats(src []byte, buffer []float32) iter.Seq2[int, []float32] {
	return func(yield func(int, []float32) bool) {
		format, count := Formats[d], len(src)/int(d.Bytes(1))
		for first := 0; first < count; first += len(buffer) {
			values := buffer[:min(len(buffer), count-first)]
			if d == F64 {
				for i := range values {
					values[i] = float32(double(src, first+i))
				}
			} else {
				kernel.Widen(values, src[first*format.Size():], format)
			}
			if !yield(first, values) {
				return
			}
		}
	}
}

// Decode converts the first len(dst) elements of src to float64. A complex
// element gives its magnitude. It reports false for the 6-bit types, whose packing
// no library defines.
func (d DType) Decode(dst []float64, src []byte) bool {
	if format, ok := Formats[d]; ok {
		for first, values := range d.Floats(src[:len(dst)*format.Size()], make([]float32, 512)) {
			block := dst[first:][:len(values)]
			for i, value := range values {
				block[i] = float64(value)
			}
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
	if format, ok := Formats[d]; ok {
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
