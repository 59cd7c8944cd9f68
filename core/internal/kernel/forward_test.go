package kernel

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
)

// randomGrid lies inside a wider one that is full of NaN, so that any stray read shows.
func randomGrid(random *rand.Rand, rows, cols int) Grid {
	whole := NewGrid(rows+1, cols+3)
	for i := range whole.Data {
		whole.Data[i] = float32(math.NaN())
	}
	g := whole.Band(0, rows).Columns(1, cols)
	for r := range rows {
		copy(g.Row(r), randomFloats(random, cols))
	}
	return g
}

func stored(g Grid, f Format) Weights {
	data := make([]byte, 1+len(g.Data)*f.Size())[1:]
	Narrow(data, g.Data, f)
	return Weights{Data: data, Format: f, Rows: g.Rows, Cols: g.Cols, Stride: g.Stride * f.Size()}
}

func TestProduct(t *testing.T) {
	shapes := [][3]int{ // rows, outputs and depth, on and beside every step and block
		{1, 1, 1}, {1, 3, 40}, {1, 4, 16}, {1, 23, 50}, {7, 64, 1600}, {8, 1, 3}, {12, 16, 4},
		{13, 37, 19}, {9, 129, 257}, {25, 130, 520}, {blockRows + 5, 9, 8},
	}
	for range eachRoute(t) {
		random := seeded()
		for name, f := range formats {
			for _, shape := range shapes {
				x, w := randomGrid(random, shape[0], shape[2]), stored(randomGrid(random, shape[1], shape[2]), f)
				dst := randomGrid(random, x.Rows, w.Rows)
				Product(dst, x, w)
				if fault := productFault(dst, x, w); fault != "" {
					t.Errorf("%s %v: %s", name, shape, fault)
				}
			}
		}
	}
}

func productFault(dst, x Grid, w Weights) string {
	weights := make([]float32, w.Cols)
	for c := range dst.Cols {
		w.WidenRow(weights, c)
		for r := range dst.Rows {
			var want, size float64
			for k, v := range x.Row(r) {
				want += float64(v) * float64(weights[k])
				size += math.Abs(float64(v) * float64(weights[k]))
			}
			if got := float64(dst.Row(r)[c]); !(math.Abs(got-want) <= 1e-6*size+1e-30) {
				return fmt.Sprintf("(%d, %d) is %v, want %v", r, c, got, want)
			}
		}
	}
	for i, v := range dst.Data {
		if outside := i%dst.Stride >= dst.Cols || i/dst.Stride >= dst.Rows; outside && !math.IsNaN(float64(v)) {
			return fmt.Sprintf("element %d, which is not the grid's, was written", i)
		}
	}
	return ""
}

// The routines for one row widen by their own means.
func TestProductWidensEveryHalfExactly(t *testing.T) {
	const count = 1 << 16
	for range eachRoute(t) {
		for _, f := range []Format{F16, BF16} {
			w, x := WeightsOf(make([]byte, 2*count*floatStep), f, count, floatStep), NewGrid(1, floatStep)
			for bits := range count {
				le.PutUint16(w.from(bits, bits%floatStep), uint16(bits))
				x.Data[bits%floatStep] = 1
			}
			dst, want := NewGrid(1, count), make([]float32, 1)
			Product(dst, x, w)
			for bits, got := range dst.Data {
				Widen(want, w.from(bits, bits%floatStep), f)
				if bothNaN := math.IsNaN(float64(got)) && math.IsNaN(float64(want[0])); got != want[0] && !bothNaN {
					t.Fatalf("format %d, %#x: got %v, want %v", f, bits, got, want[0])
				}
			}
		}
	}
}

func TestExponentiate(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for _, n := range lengths[1:] {
			for _, scale := range []float32{0.125, 4, 1000} {
				values := randomFloats(random, n)
				got := slices.Clone(values)
				most, sum := Exponentiate(got, scale)
				var wantSum float64
				for i, v := range values {
					want := math.Exp(float64(scale * (v - slices.Max(values))))
					wantSum += want
					if !(math.Abs(float64(got[i])-want) <= 5e-7*want+1e-26) {
						t.Fatalf("%d of %d, scale %v: got %v, want %v", i, n, scale, got[i], want)
					}
				}
				if most != slices.Max(values) || !(math.Abs(float64(sum)/wantSum-1) < 2e-6) {
					t.Errorf("%d values: most %v, sum %v, want %v, %v", n, most, sum, slices.Max(values), wantSum)
				}
			}
		}
	}
}

func TestNaNComesThrough(t *testing.T) {
	for range eachRoute(t) {
		for at := range 35 {
			for _, bad := range []float64{math.NaN(), math.Inf(1)} {
				values := randomFloats(seeded(), 35)
				values[at] = float32(bad)
				if _, sum := Exponentiate(slices.Clone(values), 1); !math.IsNaN(float64(sum)) {
					t.Errorf("with %v at %d the sum is %v", bad, at, sum)
				}
				GELU.Apply(values)
				if values[at] < math.MaxFloat32 {
					t.Errorf("GELU of %v at %d is %v", bad, at, values[at])
				}
			}
		}
	}
}

func TestActivations(t *testing.T) {
	definitions := map[*Activation]func(float64) float64{
		SiLU:      func(v float64) float64 { return v / (1 + math.Exp(-v)) },
		QuickGELU: func(v float64) float64 { return v / (1 + math.Exp(-1.702*v)) },
		TanhGELU:  func(v float64) float64 { return v / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(v+0.044715*v*v*v))) },
		GELU:      func(v float64) float64 { return v / 2 * (1 + math.Erf(v/math.Sqrt2)) },
	}
	values := []float32{1e4, -1e4, 1e15, -1e15}
	for i := -2000; i <= 2000; i++ {
		values = append(values, float32(i)/100)
	}
	for range eachRoute(t) {
		for activation, definition := range definitions {
			got := slices.Clone(values)
			activation.Apply(got)
			for i, v := range values {
				if want := definition(float64(v)); !(math.Abs(float64(got[i])-want) <= 1e-6*max(1, want)) {
					t.Fatalf("%v of %v: got %v, want %v", activation, v, got[i], want)
				}
			}
		}
	}
}

func TestMultiply(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for _, n := range lengths {
			x, y, got := randomFloats(random, n), randomFloats(random, n), make([]float32, n)
			Multiply(got, x, y, 0.3, 1.7)
			for i := range got {
				if want := (x[i] - 0.3) * 1.7 * y[i]; got[i] != want {
					t.Fatalf("%d of %d: got %v, want %v", i, n, got[i], want)
				}
			}
		}
	}
}

func TestForwardKernelsCheckBounds(t *testing.T) {
	whole := NewGrid(16, 16)
	short := whole
	short.Data = short.Data[:255]
	for range eachRoute(t) {
		for name, call := range map[string]func(){
			"dst":      func() { Product(short, whole, whole.Weights()) },
			"x":        func() { Product(whole, short, whole.Weights()) },
			"w":        func() { Product(whole, whole, short.Weights()) },
			"shapes":   func() { Product(whole, whole, whole.Columns(0, 8).Weights()) },
			"Multiply": func() { Multiply(whole.Data, whole.Data, short.Data, 0, 1) },
		} {
			if !panics(call) {
				t.Errorf("%s: no panic", name)
			}
		}
	}
}

// BenchmarkProduct multiplies one row by a matrix that no cache holds, and 512 rows by one of GPT-2's.
func BenchmarkProduct(b *testing.B) {
	for _, shape := range [][3]int{{1, 50304, 768}, {512, 3072, 768}} {
		x, dst := GridOf(make([]float32, shape[0]*shape[2]), shape[0], shape[2]), NewGrid(shape[0], shape[1])
		for _, name := range []string{"F32", "F16", "BF16"} {
			f := formats[name]
			w := WeightsOf(slices.Repeat([]byte{0x3c}, shape[1]*shape[2]*f.Size()), f, shape[1], shape[2])
			for route := range eachRoute(b) {
				b.Run(fmt.Sprintf("%d rows/%s/%s", x.Rows, name, route), func(b *testing.B) {
					b.SetBytes(int64(len(w.Data)))
					for b.Loop() {
						Product(dst, x, w)
					}
					b.ReportMetric(2*float64(b.N)*float64(x.Rows)*float64(w.Rows*w.Cols)/float64(b.Elapsed().Nanoseconds()), "GFLOP/s")
				})
			}
		}
	}
}
