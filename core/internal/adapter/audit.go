package adapter

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"

	"depickle/core/internal/kernel"
	"depickle/internal/diag"
)

// An Effect is what a merge did to a weight. It leaves out NaN and Inf.
type Effect struct {
	// Moved counts the elements that the update should change, and Unchanged those
	// of them that were rounded back.
	Moved, Unchanged int64
	// Base, Update and Error are sums of squares: of the weight, of its intended
	// change, and of what rounding added to that.
	Base, Update, Error float64
}

// Add accumulates another effect.
func (e *Effect) Add(other Effect) {
	e.Moved += other.Moved
	e.Unchanged += other.Unchanged
	e.Base += other.Base
	e.Update += other.Update
	e.Error += other.Error
}

// RoundingError returns the norm of what rounding added over that of the intended change, or 0 if there is none.
func (e *Effect) RoundingError() float64 {
	if e.Update == 0 {
		return 0
	}
	return min(math.Sqrt(e.Error/e.Update), math.MaxFloat32)
}

// A precision bounds rounding: half a unit in the last place is relative times
// the value's power of two, and at least absolute.
type precision struct{ relative, absolute, largest float64 }

var precisions = map[kernel.Format]precision{
	kernel.F32:  {0, 0, math.MaxFloat32}, // the sum is a float32 already
	kernel.F16:  {0x1p-11, 0x1p-25, 65504},
	kernel.BF16: {0x1p-8, 0x1p-134, 0x1.FEp127},
}

const (
	roundoff  = 0x1p-24  // of one float32 operation
	underflow = 0x1p-126 // more than one float32 operation can lose near zero
)

// An auditor checks a merge in two links. A probe of the finished weight could
// not: in bfloat16, rounding noise is often larger than the update.
//
//  1. Each row of the update, times a random vector x, has to equal that row of
//     scale·B·(A·x) in float64, a route that never forms B·A.
//  2. Each element has to be the nearest that its dtype has to base + update.
type auditor struct {
	*operands
	format kernel.Format
	probe  []float64
	// For each rank: the factor that runs along a row, times the probe, and its norm.
	probed, norms []float64
	squares       []float64 // of each output feature, under DoRA
	got           []float32
	effect        Effect
}

func newAuditor(o *operands, format kernel.Format) *auditor {
	a := &auditor{
		operands: o, format: format, probe: make([]float64, o.columns()),
		probed: make([]float64, o.rank), norms: make([]float64, o.rank), squares: make([]float64, len(o.magnitude)),
	}
	// No weight is near zero, so that no column can hide.
	random := rand.New(rand.NewPCG(uint64(o.in), uint64(o.out)))
	for column := range a.probe {
		a.probe[column] = math.Copysign(0.5+random.Float64()/2, random.Float64()-0.5)
	}
	for k := range o.rank {
		for column, x := range a.probe {
			value := a.factor(!o.transposed, k, column)
			a.probed[k] += value * x
			a.norms[k] += value * value
		}
		a.norms[k] = math.Sqrt(a.norms[k])
	}
	return a
}

// factor returns A[k, i] or B[i, k].
func (a *auditor) factor(isA bool, k, i int) float64 {
	if isA {
		return float64(a.a[k*a.in+i])
	}
	return float64(a.b[i*a.rank+k])
}

func (a *auditor) check(b block) error {
	row := b.row
	for delta := range slices.Chunk(b.delta, a.columns()) {
		want, tolerance := a.expect(row)
		if got := kernel.Dot(delta, a.probe); !(math.Abs(got-want) <= tolerance) {
			return failure("row %d of its update gives %.7g under a random probe, and the factors give %.7g", row, got, want)
		}
		row++
	}
	a.got = slices.Grow(a.got[:0], len(b.base))[:len(b.base)]
	kernel.Widen(a.got, b.merged, a.format)
	if a.magnitude == nil {
		p := precisions[a.format]
		if r := kernel.Audit(a.got, b.base, b.delta, float32(p.relative), float32(p.absolute)); r.Wrong == 0 && diag.Number(r.Base+r.Update).Finite() {
			a.effect.Add(Effect{Moved: int64(r.Moved), Unchanged: int64(r.Unchanged), Base: r.Base, Update: r.Update, Error: r.Error})
			return nil
		}
	}
	return a.checkElements(b)
}

// expect returns what the probe should give for a row of the update, and how far
// float32 may be off.
//
// An element is off by at most rank+2 roundoffs of the sum of its terms'
// magnitudes, which bounds the norm of the row's error. The probe gives at most
// √columns times that norm, and by Hoeffding's inequality more than 10 times it
// with a probability below 10⁻²¹.
func (a *auditor) expect(row int) (want, tolerance float64) {
	var size float64
	for k := range a.rank {
		weight := a.scale * a.factor(a.transposed, k, row)
		want += weight * a.probed[k]
		size += math.Abs(weight)*a.norms[k]*roundoff + (a.norms[k]+float64(a.columns()))*underflow
	}
	return want, min(math.Sqrt(float64(a.columns())), 10) * float64(a.rank+2) * size
}

// checkElements is the second link in full. The kernel's Audit only knows finite values without DoRA.
func (a *auditor) checkElements(b block) error {
	p, columns := precisions[a.format], a.columns()
	for i, value := range a.got {
		row, column := b.row+i/columns, i%columns
		got, base, want := float64(value), float64(b.base[i]), float64(b.base[i]+b.delta[i])
		change := float64(b.delta[i])
		if a.magnitude != nil {
			feature := row
			if a.transposed {
				feature = column
			}
			a.squares[feature] += want * want
			want = float64(float32(want * float64(b.gain[feature])))
			change = want - base
		}
		power := math.Float64frombits(math.Float64bits(want) & (0x7FF << 52))
		switch {
		case !diag.Number(base).Finite() && (got == base || math.IsNaN(got) && math.IsNaN(base)):
		case math.IsInf(got, 0) && got*want > 0 && math.Abs(want) > p.largest: // An overflow is rightly rounded, and the writer's to refuse.
		case diag.Number(want).Finite() && math.Abs(got-want) <= max(p.relative*power, p.absolute):
			a.effect.Count(got, base, change)
		default:
			return failure("row %d, column %d became %.7g and should be %.7g", row, column, got, want)
		}
	}
	return nil
}

// Count takes in one element that became got, when it should have changed from base by so much.
func (e *Effect) Count(got, base, change float64) {
	if change != 0 {
		e.Moved++
		if got == base {
			e.Unchanged++
		}
	}
	lost := got - base - change
	e.Base, e.Update, e.Error = e.Base+base*base, e.Update+change*change, e.Error+lost*lost
}

// checkGains confirms, after the last block, that DoRA's gains gave each output feature its magnitude.
func (a *auditor) checkGains(gain []float32) error {
	for feature, magnitude := range a.magnitude {
		got, want := float64(gain[feature])*math.Sqrt(a.squares[feature]), float64(magnitude)
		if !(math.Abs(got-want) <= 4*roundoff*math.Abs(want)+underflow) {
			return failure("output feature %d has the length %.7g, and DoRA's magnitude is %.7g", feature, got, want)
		}
	}
	return nil
}

// CheckIsMean confirms that an update is the mean of others, by what each makes of a random vector in float64.
func (u Update) CheckIsMean(ctx context.Context, parts []Update) error {
	var residues, tolerances []float64
	for i, part := range append(slices.Clone(parts), u) {
		part.Transposed = false
		o, err := part.load(ctx)
		if err != nil {
			return err
		}
		share, probe := 1/float64(len(parts)), newAuditor(o, kernel.F32)
		if i == len(parts) {
			share = -1
		} else if i == 0 {
			residues, tolerances = make([]float64, o.out), make([]float64, o.out)
		}
		for row := range residues {
			value, tolerance := probe.expect(row)
			residues[row], tolerances[row] = residues[row]+share*value, tolerances[row]+math.Abs(share)*tolerance
		}
	}
	for row, residue := range residues {
		if !(math.Abs(residue) <= tolerances[row]) {
			return failure("row %d of its update is not the mean of the adapters'", row)
		}
	}
	return nil
}

func failure(format string, args ...any) error {
	return diag.Errorf("verification-failed",
		"Nothing was kept. Try again; if it fails the same way, the fault is depickle's, and PEFT can do this merge.",
		"the merge failed verification: "+format, args...)
}
