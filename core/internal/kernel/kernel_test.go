package kernel

import (
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
)

// eachRoute runs a loop's body on the Go kernels alone, and again with the machine's vector routines.
// browsertests/kernel_test.go runs this package's tests under wasm too.
func eachRoute(tb testing.TB) iter.Seq[string] {
	tb.Helper()
	return func(yield func(string) bool) {
		machine := vector
		defer func() { vector = machine }()
		vector = routines{}
		if yield("go") && machine.lowRank != nil {
			vector = machine
			tb.Log("what follows is with vector routines")
			yield("vector")
		}
	}
}

func seeded() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

var formats = map[string]Format{"F32": F32, "F16": F16, "BF16": BF16}

// lengths lie on and beside the steps of the loops.
var lengths = []int{0, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 200, 1031}

// randomBytes returns n bytes at a random alignment.
func randomBytes(random *rand.Rand, n int) []byte {
	offset := random.IntN(16)
	p := make([]byte, offset+n)
	for i := range p {
		p[i] = byte(random.Uint32())
	}
	return p[offset:]
}

// randomFloats returns n values at a random alignment, a few of them subnormal.
func randomFloats(random *rand.Rand, n int) []float32 {
	values := make([]float32, n+3)[random.IntN(4):][:n]
	for i := range values {
		values[i] = float32(random.NormFloat64())
		if random.IntN(20) == 0 {
			values[i] *= 1e-40
		}
	}
	return values
}

// calls runs each kernel once on a rows×cols matrix of float32, or on the start of it.
func calls(rows, cols int) map[string]func() {
	const rank = 16
	random := seeded()
	n := rows * cols
	values, out := make([]float32, n), make([]float32, n)
	for i := range values {
		values[i] = float32(random.NormFloat64())
	}
	src, same, turned, dst := bytesOf(values), make([]byte, 4*n), make([]byte, 4*n), make([]byte, 4*n)
	turned2, probe := make([]byte, 4*n), make([]float64, cols)
	copy(same, src)
	Transpose(turned, 4*rows, src, 4*cols, rows, cols, 4)
	Transpose(turned2, 2*rows, src, 4*cols, rows, 2*cols, 2)
	return map[string]func(){
		"Equal":            func() { Equal(src, same) },
		"CRC32":            func() { CRC32(0, src) },
		"NonFinite":        func() { NonFinite(F32, src) },
		"Transpose2":       func() { Transpose(dst, 2*rows, src, 4*cols, rows, 2*cols, 2) },
		"Transpose4":       func() { Transpose(dst, 4*rows, src, 4*cols, rows, cols, 4) },
		"EqualTransposed2": func() { EqualTransposed(turned2, 2*rows, src, 4*cols, rows, 2*cols, 2) },
		"EqualTransposed4": func() { EqualTransposed(turned, 4*rows, src, 4*cols, rows, cols, 4) },
		"WidenF16":         func() { Widen(out, src, F16) },
		"WidenBF16":        func() { Widen(out, src, BF16) },
		"NarrowF16":        func() { Narrow(dst, values, F16) },
		"NarrowBF16":       func() { Narrow(dst, values, BF16) },
		"Sums":             func() { Sums(values) },
		"LowRank16":        func() { LowRank(out, values, values, rows, cols, rank) },
		"Add":              func() { Add(out, values, values) },
		"Audit":            func() { Audit(values, values, out, 0.01, 0) },
		"Multiply":         func() { Multiply(out, values, values, 1, 2) },
		"Exponentiate":     func() { Exponentiate(out, 1) },
		"GELU":             func() { copy(out, values); GELU.Apply(out) },
		"Product":          func() { Product(GridOf(out, rank, rows), GridOf(values, rank, cols), WeightsOf(src, F32, rows, cols)) },
		"Dot": func() {
			for r := range rows {
				Dot(values[r*cols:][:cols], probe)
			}
		},
	}
}

func TestKernelsDoNotAllocate(t *testing.T) {
	for range eachRoute(t) {
		for name, call := range calls(67, 67) {
			if n := testing.AllocsPerRun(10, call); n > 0 {
				t.Errorf("%s allocates %v times", name, n)
			}
		}
	}
}

// The vector routines check no bounds, so their callers have to, even where there is spare capacity.
func TestShortSlicesPanic(t *testing.T) {
	p, values, probe := make([]byte, 1024), make([]float32, 256), make([]float64, 256)
	for range eachRoute(t) {
		for name, call := range map[string]func(){
			"Transpose dst":       func() { Transpose(p[:1023], 64, p, 64, 16, 16, 4) },
			"Transpose src":       func() { Transpose(p, 64, p[:1023], 64, 16, 16, 4) },
			"Transpose stride":    func() { Transpose(p, 64, p, -1, 16, 16, 4) },
			"EqualTransposed t":   func() { EqualTransposed(p[:1023], 64, p, 64, 16, 16, 4) },
			"EqualTransposed src": func() { EqualTransposed(p, 64, p[:1023], 64, 16, 16, 4) },
			"Widen":               func() { Widen(values, p[:511], BF16) },
			"Narrow":              func() { Narrow(p[:511], values, F16) },
			"Add":                 func() { Add(values, values, values[:255]) },
			"Audit":               func() { Audit(values, values, values[:255], 0, 0) },
			"Dot":                 func() { Dot(values, probe[:255]) },
			"LowRank dst":         func() { LowRank(values[:255], values, values, 16, 16, 16) },
			"LowRank b":           func() { LowRank(values, values[:255], values, 16, 16, 16) },
			"LowRank a":           func() { LowRank(values, values, values[:255], 16, 16, 16) },
		} {
			if !panics(call) {
				t.Errorf("%s: no panic", name)
			}
		}
	}
}

func panics(call func()) (panicked bool) {
	defer func() { panicked = recover() != nil }()
	call()
	return false
}

// BenchmarkKernels counts the bytes of a 3 MiB matrix of float32.
func BenchmarkKernels(b *testing.B) {
	const rows, cols = 256, 3072
	all := calls(rows, cols)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		for route := range eachRoute(b) {
			b.Run(name+"/"+route, func(b *testing.B) {
				b.SetBytes(4 * rows * cols)
				for b.Loop() {
					all[name]()
				}
			})
		}
	}
}
