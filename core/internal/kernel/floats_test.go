package kernel

import (
	"bytes"
	"crypto/sha256"
	_ "embed"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/x448/float16"
)

//go:embed testdata/rounding.json
var torchRounding []byte

// decode is the plain reference for element i of p.
func decode(p []byte, i int, f Format) float32 {
	switch f {
	case F16:
		return float16.Frombits(le.Uint16(p[2*i:])).Float32()
	case BF16:
		return math.Float32frombits(uint32(le.Uint16(p[2*i:])) << 16)
	default:
		return math.Float32frombits(le.Uint32(p[4*i:]))
	}
}

func isNaN(v float32) bool { return math.IsNaN(float64(v)) }

// digest hashes elements as testdata/rounding.py does, and clears their NaNs on the way.
func digest(p []byte, f Format) string {
	marks := make([]byte, len(p)/f.Size())
	for i := range marks {
		if isNaN(decode(p, i, f)) {
			marks[i] = 1
			clear(p[i*f.Size():][:f.Size()])
		}
	}
	return fmt.Sprintf("%x", sha256.Sum256(slices.Concat(p, marks)))
}

func TestCastsMatchPyTorch(t *testing.T) {
	var want map[string]struct{ Narrow, Widen string }
	if err := json.Unmarshal(torchRounding, &want); err != nil {
		t.Fatal(err)
	}
	var halves []byte
	var floats []float32
	for upper := range uint32(1 << 16) {
		halves = le.AppendUint16(halves, uint16(upper))
		for i := range 3 * 16 {
			floats = append(floats, math.Float32frombits(upper<<16|uint32(uint16(i/3*0x1000+i%3-1))))
		}
	}
	for range eachRoute(t) {
		for _, name := range []string{"F16", "BF16"} {
			f := formats[name]
			narrow, wide := make([]byte, 2*len(floats)), make([]float32, 1<<16)
			Narrow(narrow, floats, f)
			Widen(wide, halves, f)
			if digest(narrow, f) != want[name].Narrow {
				t.Errorf("float32 to %s differs from PyTorch", name)
			}
			if digest(bytesOf(wide), F32) != want[name].Widen {
				t.Errorf("%s to float32 differs from PyTorch", name)
			}
		}
	}
}

// Random bits hold NaNs and subnormals. Their casts must not depend on where they lie in a chunk.
func TestCastsKeepToTheirSlicesAtAnyLength(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for name, f := range formats {
			for _, n := range append(lengths, 20_001) {
				src, got, want := randomBytes(random, 4*n), randomFloats(random, n+1), make([]float32, n+1)
				want[n] = got[n]
				for i := range n {
					want[i] = decode(src, i, f)
				}
				if Widen(got[:n], src, f); !bytes.Equal(bytesOf(got), bytesOf(want)) {
					t.Fatalf("widening %d of %s differs from the reference", n, name)
				}

				Widen(got[:n], src, F32)
				together := randomBytes(random, (n+1)*f.Size())
				singly := slices.Clone(together)
				for i := range n {
					Narrow(singly[i*f.Size():], got[i:i+1], f)
				}
				if Narrow(together, got[:n], f); !bytes.Equal(together, singly) || f == F32 && !bytes.HasPrefix(together, src) {
					t.Fatalf("narrowing %d to %s differs from one at a time", n, name)
				}
			}
		}
	}
}

func TestNonFiniteFindsEachOne(t *testing.T) {
	largest := map[Format]uint32{F32: 0x7f7fffff, F16: 0x7bff, BF16: 0x7f7f}
	for range eachRoute(t) {
		random := seeded()
		for name, f := range formats {
			for _, n := range append(lengths, 9001) {
				p := randomBytes(random, n*f.Size())
				put := func(i int, bits uint32) {
					copy(p[i*f.Size():], le.AppendUint32(nil, bits|random.Uint32()<<(8*f.Size()-1))[:f.Size()])
				}
				for i := range n {
					put(i, largest[f])
				}
				for i := 0; i < n; i += 1 + i/200 {
					for above, want := range [][2]int{{0, 0}, {0, 1}, {1, 0}} {
						put(i, largest[f]+uint32(above))
						if nan, inf := NonFinite(f, p); [2]int{nan, inf} != want {
							t.Fatalf("%s element %d of %d: got %d NaN and %d Inf, want %v", name, i, n, nan, inf, want)
						}
					}
					put(i, largest[f])
				}
			}
		}
	}
}

func TestNonFiniteCountsAcrossBlocks(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		p := randomBytes(random, 200_004)
		for name, f := range formats {
			var wantNaN, wantInf int
			for i := range len(p) / f.Size() {
				if v := decode(p, i, f); isNaN(v) {
					wantNaN++
				} else if math.IsInf(float64(v), 0) {
					wantInf++
				}
			}
			if nan, inf := NonFinite(f, p); nan != wantNaN || inf != wantInf {
				t.Errorf("%s: got %d NaN and %d Inf, want %d and %d", name, nan, inf, wantNaN, wantInf)
			}
		}
	}
}

func TestSumsAndDotAccumulateInFloat64(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for _, n := range lengths {
			// The squares overflow float32 at the largest scale, and vanish in it at the smallest.
			for _, scale := range []float64{1e-41, 1, 1e30} {
				values, probe := randomFloats(random, n), make([]float64, n+1)
				var want [3]float64
				for i := range values {
					values[i], probe[i] = values[i]*float32(scale), random.NormFloat64()
					v := float64(values[i]) / scale
					want = [3]float64{want[0] + v, want[1] + v*v, want[2] + v*probe[i]}
				}
				sum, squares := Sums(values)
				for i, got := range []float64{sum / scale, squares / scale / scale, Dot(values, probe) / scale} {
					if !(math.Abs(got-want[i]) < 1e-10) {
						t.Fatalf("%d values of about %g: result %d is %v, want %v", n, scale, i, got, want[i])
					}
				}
			}
		}
	}
}

func TestSumsAndDotPassOnNaN(t *testing.T) {
	for range eachRoute(t) {
		const n = 47
		for i := range n {
			values := make([]float32, n)
			values[i] = float32(math.NaN())
			sum, squares := Sums(values)
			if !math.IsNaN(sum) || !math.IsNaN(squares) || !math.IsNaN(Dot(values, make([]float64, n))) {
				t.Fatalf("lost a NaN at %d", i)
			}
		}
	}
}

// Narrow is held against PyTorch elsewhere. Here its result has to pass, and neither neighbour nor the other sign.
func TestIsRoundedPassesOnlyTheNearest(t *testing.T) {
	for _, from := range []Format{F32, F16, BF16} {
		lows := []uint32{0}
		if from == F32 { // on and beside the midpoints of both narrow formats
			lows = []uint32{0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff}
		}
		src, got, value := make([]byte, 4), make([]byte, 4), make([]float32, 1)
		for high := range uint32(1 << 16) {
			for _, low := range lows {
				le.PutUint32(src, (high<<16|low)>>(32-8*from.Size()))
				Widen(value, src, from)
				for _, to := range []Format{F32, F16, BF16} {
					Narrow(got, value, to)
					right := elementAt(got, 0, to)
					for _, bits := range []uint32{right, right + 1, right - 1, right ^ 1<<(8*to.Size()-1)} {
						if bits != right && math.IsNaN(float64(value[0])) {
							bits = 0 // Any NaN will do for a NaN, but no number.
						}
						le.PutUint32(got, bits)
						if IsRounded(got[:to.Size()], to, src, from) != (bits == right) {
							t.Fatalf("format %d to %d: %x rounds to %x, and the answer for %x is wrong", from, to, src, right, bits)
						}
					}
				}
			}
		}
	}
}
