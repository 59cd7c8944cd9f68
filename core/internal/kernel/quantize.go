package kernel

import (
	"math"
	"structs"
)

// The kernels of this file split values into equal groups, one for each element of another argument.
// A group's size is a multiple of 16. Every route rounds each operation alike, and adds in the same
// order, so that a quantized file has the same bytes on every machine. That is what the conversions
// around products are for: without them the compiler may fuse a product with a sum.

// Levels are the evenly spaced values that a quantized group can hold: Step·code + Offset.
type Levels struct {
	_            structs.HostLayout
	Step, Offset float32
}

// Codes is the range of whole numbers that a quantized type can store. It lies within that of int8.
type Codes struct{ Low, High float32 }

// nearest returns the code nearest to x, ties to even. NaN, which a step of zero causes, gives Low.
func (c Codes) nearest(x float32) float32 {
	const shifter = 3 << 22 // adding it leaves no bits for a fraction
	switch {
	case x > c.High:
		return c.High
	case x > c.Low:
		return float32(x+shifter) - shifter
	}
	return c.Low
}

func groupSize(values []float32, groups int) int {
	if len(values) == 0 || len(values)%(groups*floatStep) != 0 {
		panic("kernel: groups of a wrong size")
	}
	return len(values) / groups
}

// Extremes are the least and the greatest value of a group. Neither is −0.
type Extremes struct {
	_               structs.HostLayout
	Least, Greatest float32
}

// FindExtremes finds those of each group of finite values.
func FindExtremes(dst []Extremes, values []float32) {
	size := groupSize(values, len(dst))
	if vector.extremes != nil {
		vector.extremes(&dst[0], &values[0], uintptr(len(dst)), uintptr(size))
		return
	}
	for g := range dst {
		least, greatest := values[g*size], values[g*size]
		for _, x := range values[g*size:][:size] {
			least, greatest = min(least, x), max(greatest, x)
		}
		dst[g] = Extremes{Least: least + 0, Greatest: greatest + 0}
	}
}

// Candidates is how many sets of levels one [Trial] tries.
const Candidates = 8

// A Trial rounds one group to several sets of levels at once.
type Trial struct {
	_            structs.HostLayout
	Step, Offset [Candidates]float32
	// These are sums over the group, which [Try] fills in. A value x with the code q and the
	// remainder r = x − level has the weight w = Floor + x². QR is Σ w·q·r, and so on.
	W, Q, QQ, R, QR, RR [Candidates]float32
	Floor               float32
}

// Try carries out each group's trial.
func Try(trials []Trial, values []float32, codes Codes) {
	size := groupSize(values, len(trials))
	if vector.try != nil {
		vector.try(&trials[0], &values[0], uintptr(len(trials)), uintptr(size), codes.Low, codes.High)
		return
	}
	for g := range trials {
		t := &trials[g]
		for c := range Candidates {
			var sumW, sumQ, sumQQ, sumR, sumQR, sumRR float32
			step, offset, inverse := t.Step[c], t.Offset[c], 1/t.Step[c]
			for _, x := range values[g*size:][:size] {
				q := codes.nearest(float32((x - offset) * inverse))
				w, r := t.Floor+float32(x*x), x-offset-float32(q*step)
				wq, wr := float32(w*q), float32(w*r)
				sumW, sumQ, sumQQ = sumW+w, sumQ+wq, sumQQ+float32(wq*q)
				sumR, sumQR, sumRR = sumR+wr, sumQR+float32(wr*q), sumRR+float32(wr*r)
			}
			t.W[c], t.Q[c], t.QQ[c], t.R[c], t.QR[c], t.RR[c] = sumW, sumQ, sumQQ, sumR, sumQR, sumRR
		}
	}
}

// Encode writes the code of each value's nearest level, in two's complement.
func Encode(dst []byte, values []float32, levels []Levels, codes Codes) {
	size := groupSize(values, len(levels))
	dst = first(dst, len(values))
	if vector.encode != nil {
		vector.encode(&dst[0], &values[0], &levels[0], uintptr(len(levels)), uintptr(size), codes.Low, codes.High)
		return
	}
	for g, l := range levels {
		inverse := 1 / l.Step
		for i := g * size; i < (g+1)*size; i++ {
			dst[i] = byte(int8(codes.nearest(float32((values[i] - l.Offset) * inverse))))
		}
	}
}

// A Deviation says how far a decoded group lies from its source.
type Deviation struct {
	_             structs.HostLayout
	Error, Signal float32 // the sums of the squared differences, and of the squared sources
	Peak          float32 // the largest magnitude of a source
	// Miss is the largest difference, after a source beyond the outer levels has been moved onto them.
	// It is at most half a step if every code is the nearest.
	Miss float32
}

// Measure decodes each group and holds it against its source. It verifies [Encode], so it neither divides nor rounds.
func Measure(dst []Deviation, source []float32, encoded []byte, levels []Levels, codes Codes) {
	size := groupSize(source, len(dst))
	encoded, levels = first(encoded, len(source)), first(levels, len(dst))
	if vector.measure != nil {
		vector.measure(&dst[0], &source[0], &encoded[0], &levels[0], uintptr(len(dst)), uintptr(size), codes.Low, codes.High)
		return
	}
	total := func(lanes [4]float32) float32 { return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]) }
	for g, l := range levels {
		level := func(code float32) float32 { return float32(code*l.Step) + l.Offset }
		bottom, top := min(level(codes.Low), level(codes.High)), max(level(codes.Low), level(codes.High))
		var errors, signal [4]float32
		var peak, miss float32
		for i, x := range source[g*size:][:size] {
			decoded := level(float32(int8(encoded[g*size+i])))
			errors[i%4] += float32((x - decoded) * (x - decoded))
			signal[i%4] += float32(x * x)
			peak, miss = max(peak, magnitude(x)), max(miss, magnitude(min(max(x, bottom), top)-decoded))
		}
		dst[g] = Deviation{Error: total(errors), Signal: total(signal), Peak: peak, Miss: miss}
	}
}

func magnitude(x float32) float32 { return math.Float32frombits(math.Float32bits(x) &^ (1 << 31)) }
