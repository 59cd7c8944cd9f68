package tensor

import (
	"encoding/binary"
	"math"
	"math/big"
	"math/rand/v2"
	"testing"
)

func floatsOf(values ...float32) *Tensor {
	data, _ := binary.Append(nil, binary.LittleEndian, values)
	return FromBytes(F32, Shape{int64(len(values))}, data)
}

func decoded(t *testing.T, of *Tensor) (all []float64) {
	t.Helper()
	if err := of.Values(t.Context(), func(_ int64, values []float64) { all = append(all, values...) }); err != nil {
		t.Fatal(err)
	}
	return all
}

func TestMeanIsTheExactOneRounded(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for _, dtype := range []DType{F32, F16, BF16} {
		parts, inputs := make([]*Tensor, 7), make([][]float64, 7)
		for i := range parts {
			values := make([]float32, sumElements+19)
			for j := range values {
				values[j] = float32(math.Ldexp(random.NormFloat64(), j%30-20))
			}
			parts[i] = floatsOf(values...).Cast(dtype)
			inputs[i] = decoded(t, parts[i])
		}
		got := decoded(t, Mean(parts, F32))
		for j := len(got) - 1; j >= 0; j -= 997 {
			sum := new(big.Rat)
			for _, input := range inputs {
				sum.Add(sum, new(big.Rat).SetFloat64(input[j]))
			}
			if want, _ := sum.Quo(sum, big.NewRat(7, 1)).Float32(); math.Abs(got[j]-float64(want)) > 0x1p-23*math.Abs(got[j]) {
				t.Fatalf("%s: element %d is %g, want %g", dtype, j, got[j], want)
			}
		}
		if finite, err := CheckMean(t.Context(), Mean(parts, ""), parts); err != nil || !finite {
			t.Errorf("%s: %v", dtype, err)
		}
	}
}

func TestMeanNeitherOverflowsNorLosesSmallValues(t *testing.T) {
	inf := float32(math.Inf(-1))
	parts := []*Tensor{floatsOf(math.MaxFloat32, 1<<25, inf), floatsOf(math.MaxFloat32, 3, inf), floatsOf(math.MaxFloat32, -1<<25, inf)}
	got := decoded(t, Mean(parts, ""))
	if finite, err := CheckMean(t.Context(), Mean(parts, ""), parts); err != nil || finite || got[0] != math.MaxFloat32 || got[1] != 1 || got[2] != float64(inf) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestAWrongMeanFailsItsCheck(t *testing.T) {
	parts := []*Tensor{floatsOf(1, 2), floatsOf(2, 5)}
	for _, wrong := range []*Tensor{floatsOf(1.5, math.Nextafter32(3.5, 4)), floatsOf(1.5, float32(math.NaN())), floatsOf(1.5, float32(math.Inf(1))), parts[1]} {
		if _, err := CheckMean(t.Context(), wrong, parts); err == nil {
			t.Errorf("%v passes", decoded(t, wrong))
		}
	}
	right := accumulate
	defer func() { accumulate = right }()
	accumulate = func(sums []float64, values []float32) { right(sums[1:], values[1:]) }
	if _, err := CheckMean(t.Context(), Mean(parts, ""), parts); err == nil {
		t.Error("a sum that skips an element passes")
	}
}
