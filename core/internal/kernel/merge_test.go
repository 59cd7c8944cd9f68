package kernel

import (
	"math"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

func same(a, b float32) bool { return a == b || isNaN(a) && isNaN(b) }

func plainLowRank(dst, b, a []float32, cols, rank int) {
	for i := range dst {
		dst[i] = 0
		for k := range rank {
			dst[i] += float32(b[i/cols*rank+k] * a[k*cols+i%cols])
		}
	}
}

func TestLowRankGivesTheBitsOfThePlainLoop(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for _, rows := range []int{0, 1, 3, 4, 5, 13} {
			for _, cols := range lengths {
				for _, rank := range []int{0, 1, 3, 16, 33} {
					got, b, a := randomFloats(random, rows*cols+1), randomFloats(random, rows*rank), randomFloats(random, rank*cols)
					if len(a) > 100 {
						a[random.IntN(len(a))], a[random.IntN(len(a))] = float32(math.NaN()), float32(math.Inf(1))
					}
					want := slices.Clone(got)
					plainLowRank(want[:rows*cols], b, a, cols, rank)
					if LowRank(got, b, a, rows, cols, rank); !slices.EqualFunc(got, want, same) {
						t.Fatalf("%d×%d at rank %d differs from the plain loop", rows, cols, rank)
					}
				}
			}
		}
	}
}

func TestAddInPlace(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for _, n := range lengths {
			x, y := randomFloats(random, n+1), randomFloats(random, n+1)
			y[random.IntN(n+1)] = float32(math.NaN())
			want := slices.Clone(x)
			for i := range n {
				want[i] += y[i]
			}
			if Add(x[:n], x, y); !slices.EqualFunc(x, want, same) {
				t.Fatalf("%d values differ from the plain loop", n)
			}
		}
	}
}

func TestAuditCountsAndSums(t *testing.T) {
	for range eachRoute(t) {
		random := seeded()
		for _, n := range append(lengths, 10_007) {
			for _, scale := range []float32{1, 1e30} {
				got, base, update := randomFloats(random, n), randomFloats(random, n), randomFloats(random, n)
				var want Audited
				for i := range n {
					base[i] = (3 + base[i]/4) * scale
					switch random.IntN(4) {
					case 0: // left alone
						update[i], got[i] = 0, base[i]
					case 1: // rounded away
						update[i], got[i] = scale/1000, base[i]
						want.Moved, want.Unchanged = want.Moved+1, want.Unchanged+1
					case 2: // applied
						update[i], got[i] = -scale/2, base[i]-scale/2
						want.Moved++
					default: // applied with the wrong sign
						update[i], got[i] = scale/2, base[i]-scale/2
						want.Moved, want.Wrong = want.Moved+1, want.Wrong+1
					}
					want.Base += math.Pow(float64(base[i]), 2)
					want.Update += math.Pow(float64(update[i]), 2)
					want.Error += math.Pow(float64(got[i]-base[i]-update[i]), 2)
				}
				if diff := cmp.Diff(want, Audit(got, base, update, 0.01, 0), cmpopts.EquateApprox(1e-4, 0)); diff != "" {
					t.Fatalf("%d values of about %g (-want +got):\n%s", n, scale, diff)
				}
			}
		}
	}
}

func TestAuditJudgesEveryPosition(t *testing.T) {
	nan, inf := float32(math.NaN()), float32(math.Inf(1))
	for range eachRoute(t) {
		const n = 37
		for _, c := range []struct {
			got, base, update float32
			wrong             int
		}{
			{-6, -4, -1, 0}, // at the relative tolerance, a quarter of 4
			{-6.001, -4, -1, 1},
			{-3.999, -4, -1, 1},
			{1.5, 0, 1, 0}, // at the absolute one
			{1.501, 0, 1, 1},
			{nan, 1, 1, 1},
			{1, 1, nan, 1},
			{inf, 1, 1, 1},
			{1, inf, 1, 1},
			{inf, inf, 1, 1},
		} {
			for i := range n {
				got, base, update := make([]float32, n), make([]float32, n), make([]float32, n)
				got[i], base[i], update[i] = c.got, c.base, c.update
				if audited := Audit(got, base, update, 0.25, 0.5); audited.Wrong != c.wrong {
					t.Fatalf("%+v at %d: %d wrong", c, i, audited.Wrong)
				}
			}
		}
	}
}
