package gguf

import (
	"context"
	"math"

	"github.com/x448/float16"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// batch is how many weights are worked on at a time: few enough to stay in the cache.
const batch = 4096

// largestWeight is the largest float16, which is what a block stores its scale and offset in.
const largestWeight = 65504

// Quantize returns the blocks of a floating-point tensor whose rows are whole blocks. Like any tensor, they are computed when read.
func (t Type) Quantize(source *tensor.Tensor) *tensor.Tensor {
	l := layouts[t]
	block, size := int64(l.block), int64(l.bytes)
	return source.MapUnits(tensor.U8, tensor.Shape{source.Elements() / block, size}, block, size, func(context.Context) (tensor.MapFunc, error) {
		q, buffer := newQuantizer(t), make([]float32, batch)
		return func(dst, src []byte, _ int64) error {
			if nan, inf := source.DType().NonFinite(src); nan+inf > 0 {
				return diag.Errorf("non-finite", "The run had diverged: try an earlier checkpoint.", "it holds NaN or Inf, which %s cannot store", t)
			}
			for first, weights := range source.DType().Floats(src, buffer) {
				if !q.quantize(dst[first/l.block*l.bytes:], weights) {
					return diag.Errorf("overflow", "Do not quantize this model. Weights so large usually mean that the run had diverged.",
						"it holds a value beyond ±%d, which %s cannot store", largestWeight, t)
				}
			}
			return nil
		}, nil
	})
}

// A quantizer gives each group levels that reach from its one end to the other, and each weight the nearest of those.
// For a K-quant it first looks for better levels by trial: it rounds the group to several sets, and keeps the one with the
// least squared error. Large weights count up to three times as much in that, since a model suffers more when they are off.
type quantizer struct {
	layout
	method
	extremes []kernel.Extremes
	levels   []kernel.Levels
	trials   []kernel.Trial
	scales   []scales
	encoded  []byte
	plain    []kernel.Levels
	least    []float32 // each group's error so far
}

// scales are the two float16 factors of a K-quant's block. A group's step is a whole multiple
// of the first, and its offset one of the second.
type scales struct{ step, offset float32 }

// A method is what differs between the types.
type method struct {
	// propose sets the trials of a K-quant's block, from the levels that would suit its groups.
	propose func(trials []kernel.Trial, ideal []kernel.Levels) scales
	pack    func(dst []byte, s scales, levels []kernel.Levels, encoded []byte)
	// fixed has a code for each round of fitLevels: the one whose level stays put when the others are stretched.
	fixed []float32
}

var methods = map[Type]method{
	Q8_0: {pack: packQ8_0},
	Q5_0: {pack: packQ5_0},
	Q5_1: {pack: packQ5_1},
	Q4K:  {propose: proposeStepsAndOffsets(7.5), pack: packQ4K, fixed: []float32{0, 15}},
	Q5K:  {propose: proposeStepsAndOffsets(15.5), pack: packQ5K, fixed: []float32{0}},
	Q6K:  {propose: proposeSteps, pack: packQ6K, fixed: []float32{0}},
}

func newQuantizer(t Type) *quantizer {
	l := layouts[t]
	groups := batch / l.group
	return &quantizer{
		layout: l, method: methods[t], extremes: make([]kernel.Extremes, groups), levels: make([]kernel.Levels, groups),
		trials: make([]kernel.Trial, groups), scales: make([]scales, batch/l.block), encoded: make([]byte, batch),
		plain: make([]kernel.Levels, groups), least: make([]float32, groups),
	}
}

// quantize packs at most a batch of finite weights. It reports false if one is beyond largestWeight.
func (q *quantizer) quantize(dst []byte, weights []float32) bool {
	groups, each := len(weights)/q.group, q.block/q.group
	extremes, levels, trials := q.extremes[:groups], q.levels[:groups], q.trials[:groups]
	kernel.FindExtremes(extremes, weights)
	for g, e := range extremes {
		peak := e.Greatest
		if -e.Least > peak {
			peak = e.Least
		}
		if peak > largestWeight || peak < -largestWeight {
			return false
		}
		levels[g], trials[g].Floor = q.plainLevels(e, peak), peak*peak/2
	}
	if q.propose != nil {
		q.fitLevels(levels, weights)
		q.pickLevels(levels, weights)
	} else {
		for g, l := range levels {
			levels[g] = kernel.Levels{Step: toScale(l.Step), Offset: float16.Fromfloat32(l.Offset).Float32()}
		}
	}
	kernel.Encode(q.encoded, weights, levels, q.codes)
	for b := range groups / each {
		q.pack(dst[b*q.bytes:][:q.bytes], q.scales[b], levels[b*each:][:each], q.encoded[b*q.block:][:q.block])
	}
	return true
}

// pickLevels replaces each group's levels with the best of some near them that its block can store.
func (q *quantizer) pickLevels(levels []kernel.Levels, weights []float32) {
	trials, each := q.trials[:len(levels)], q.block/q.group
	for b := range len(levels) / each {
		q.scales[b] = q.propose(trials[b*each:][:each], levels[b*each:][:each])
	}
	kernel.Try(trials, weights, q.codes)
	for g := range trials {
		t, best := &trials[g], leastOf(&trials[g].RR)
		levels[g] = kernel.Levels{Step: t.Step[best], Offset: t.Offset[best]}
	}
}

// leastOf returns the index of the least error. Magnitudes are ordered as their bits are, so
// the index can ride in the last three. That spares branches which no processor could predict.
func leastOf(errors *[kernel.Candidates]float32) uint32 {
	least := uint32(math.MaxUint32)
	for c, e := range errors {
		least = min(least, math.Float32bits(e)&(math.MaxInt32-(kernel.Candidates-1))|uint32(c))
	}
	return least % kernel.Candidates
}

// plainLevels reach just from one end of a group to the other. Signed codes have no offset, and
// may have one more below zero than above, which goes to the weight of the largest magnitude.
func (q *quantizer) plainLevels(e kernel.Extremes, peak float32) kernel.Levels {
	if q.codes.Low < 0 && e.Least == -e.Greatest { // Both ends need a level.
		return kernel.Levels{Step: peak / q.codes.High}
	}
	if q.codes.Low < 0 {
		return kernel.Levels{Step: peak / q.codes.Low}
	}
	if q.block > q.group && e.Least > 0 { // a K-quant's offset cannot be positive
		e.Least = 0
	}
	return kernel.Levels{Step: (e.Greatest - e.Least) / q.codes.High, Offset: e.Least}
}

// fitLevels rounds each group to its plain levels, stretched in several ways. For the codes that each
// way gives, it solves for the levels of least error, and keeps the best of those.
func (q *quantizer) fitLevels(levels []kernel.Levels, weights []float32) {
	trials, reach := q.trials[:len(levels)], max(q.codes.High, -q.codes.Low)
	plain, least := q.plain[:len(levels)], q.least[:len(levels)]
	copy(plain, levels)
	var factors [kernel.Candidates]float32
	for c, more := range stretches {
		factors[c] = reach / (reach + more)
	}
	for g := range least {
		least[g] = math.MaxFloat32
	}
	for _, fixed := range q.fixed {
		for g, l := range plain {
			t := &trials[g]
			for c, factor := range &factors {
				step := l.Step * factor
				t.Step[c], t.Offset[c] = step, l.Offset+(l.Step-step)*fixed
			}
		}
		kernel.Try(trials, weights, q.codes)
		for g := range trials {
			// A tie goes to the earlier round, so that weights which lie on levels already get the same fit in every group.
			l, squares := leastSquares(&trials[g], q.codes.Low == 0)
			if tie := trials[g].W[0] * l.Step * l.Step / (1 << 14); squares+tie < least[g] {
				levels[g], least[g] = l, squares
			}
		}
	}
}

// stretches say how many more steps than its codes have a group is spread over.
var stretches = [kernel.Candidates]float32{0, -0.3, 0.3, -0.6, 0.6, -0.9, 0.9, 1.2}

// leastSquares moves each candidate's levels to where they best suit its codes. It returns
// the best of them and their error, which is NaN if all codes are 0.
func leastSquares(t *kernel.Trial, hasOffset bool) (kernel.Levels, float32) {
	var shifts, growths, errors [kernel.Candidates]float32
	for c := 0; hasOffset && c < kernel.Candidates; c++ {
		w, q, qq := t.W[c], t.Q[c], t.QQ[c]
		if determinant := w*qq - q*q; determinant > w*qq/(1<<12) { // or else the codes are all but equal
			if shifts[c] = (qq*t.R[c] - q*t.QR[c]) / determinant; shifts[c] > -t.Offset[c] {
				shifts[c] = -t.Offset[c]
			}
		}
	}
	for c, shift := range &shifts {
		slope := t.QR[c] - t.Q[c]*shift
		growths[c] = slope / t.QQ[c]
		errors[c] = t.RR[c] - growths[c]*slope - shift*(2*t.R[c]-t.W[c]*shift)
	}
	c := leastOf(&errors)
	return kernel.Levels{Step: t.Step[c] + growths[c], Offset: t.Offset[c] + shifts[c]}, errors[c]
}

// proposeSteps is for Q6_K, whose steps are multiples from −128 to 127.
func proposeSteps(trials []kernel.Trial, ideal []kernel.Levels) scales {
	var largest float32
	for _, l := range ideal {
		if l.Step*l.Step > largest*largest {
			largest = l.Step
		}
	}
	s := scales{step: toScale(largest / -128)}
	for g, l := range ideal {
		below := multiple(l.Step, s.step)
		for c := range kernel.Candidates {
			trials[g].Step[c] = s.step * float32(min(max(below+c-3, -128), 127))
		}
	}
	return s
}

// proposeStepsAndOffsets is for Q4_K and Q5_K, whose steps and offsets are multiples from 0 to 63. It proposes
// four steps, each with the two offsets that best keep the level of the code middle in its place.
func proposeStepsAndOffsets(middle float32) func([]kernel.Trial, []kernel.Levels) scales {
	return func(trials []kernel.Trial, ideal []kernel.Levels) scales {
		var s scales
		for _, l := range ideal {
			s.step, s.offset = max(s.step, l.Step), min(s.offset, l.Offset)
		}
		s = scales{toScale(s.step / 63), toScale(s.offset / 63)}
		for g, l := range ideal {
			t, below := &trials[g], multiple(l.Step, s.step)
			for c := 0; c < kernel.Candidates; c += 2 {
				step := s.step * float32(min(max(below+c/2-1, 0), 63))
				offset := min(max(multiple(l.Offset+(l.Step-step)*middle, s.offset), 0), 62)
				t.Step[c], t.Offset[c] = step, s.offset*float32(offset)
				t.Step[c+1], t.Offset[c+1] = step, s.offset*float32(offset+1)
			}
		}
		return s
	}
}

// multiple returns x/unit rounded down, within ±256, and 0 if the unit is.
func multiple(x, unit float32) int {
	if unit == 0 {
		return 0
	}
	switch ratio := x / unit; {
	case ratio > 256:
		return 256
	case ratio < -256:
		return -256
	default:
		return int(float64(ratio)+256) - 256
	}
}

// toScale rounds to a float16. A subnormal one has so few digits that rounding it down would cut off the largest weights.
func toScale(x float32) float32 {
	half := float16.Fromfloat32(x)
	if !half.IsNormal() && math.Abs(float64(half.Float32())) < math.Abs(float64(x)) {
		half++
	}
	return half.Float32()
}

// These functions lay out one block as ggml's structs do. They move eight codes at a time, each a byte of a uint64.

const eachByte = 0x0101010101010101

func putHalf(dst []byte, x float32) { le.PutUint16(dst, float16.Fromfloat32(x).Bits()) }

// putNibbles gives each byte of dst the last four bits of a code of low, and above them those of one of high.
func putNibbles(dst, low, high []byte) {
	for i := 0; i < len(dst); i += 8 {
		le.PutUint64(dst[i:], le.Uint64(low[i:])&(15*eachByte)|le.Uint64(high[i:])&(15*eachByte)<<4)
	}
}

// fifthBits collects that bit of 32 codes. The product moves one bit of each byte into the top byte.
func fifthBits(codes []byte) (bits uint32) {
	for i := 0; i < 32; i += 8 {
		bits |= uint32((le.Uint64(codes[i:])>>4&eachByte)*0x0102040810204080>>56) << i
	}
	return bits
}

func packQ8_0(dst []byte, _ scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, levels[0].Step)
	copy(dst[2:], codes)
}

// Q5_0 stores a code plus 16, which is its two's complement with the fifth bit flipped.
func packQ5_0(dst []byte, _ scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, levels[0].Step)
	le.PutUint32(dst[2:], ^fifthBits(codes))
	putNibbles(dst[6:], codes, codes[16:])
}

func packQ5_1(dst []byte, _ scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, levels[0].Step)
	putHalf(dst[2:], levels[0].Offset)
	le.PutUint32(dst[4:], fifthBits(codes))
	putNibbles(dst[8:], codes, codes[16:])
}

// Q4_K has twelve bytes for sixteen multiples of six bits. Those of the last four groups are split.
func packQ4K(dst []byte, s scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, s.step)
	putHalf(dst[2:], 0-s.offset)
	for g := range 4 {
		step, offset := byte(multiple(levels[g].Step, s.step)), byte(multiple(levels[g].Offset, s.offset))
		lateStep, lateOffset := byte(multiple(levels[g+4].Step, s.step)), byte(multiple(levels[g+4].Offset, s.offset))
		dst[4+g], dst[8+g], dst[12+g] = step|lateStep>>4<<6, offset|lateOffset>>4<<6, lateStep&15|lateOffset<<4
	}
	nibbles := dst[len(dst)-128:]
	for pair := range 4 {
		putNibbles(nibbles[32*pair:][:32], codes[64*pair:], codes[64*pair+32:])
	}
}

// Q5_K is Q4_K with 32 more bytes in its middle, in which each group has one bit.
func packQ5K(dst []byte, s scales, levels []kernel.Levels, codes []byte) {
	packQ4K(dst, s, levels, codes)
	for i := 0; i < 32; i += 8 {
		var bits uint64
		for g := range 8 {
			bits |= le.Uint64(codes[32*g+i:]) >> 4 & eachByte << g
		}
		le.PutUint64(dst[16+i:], bits)
	}
}

// Q6_K stores a code plus 32, which is its two's complement with the sixth bit flipped.
func packQ6K(dst []byte, s scales, levels []kernel.Levels, codes []byte) {
	for half := range 2 {
		codes := codes[128*half:]
		putNibbles(dst[64*half:][:64], codes, codes[64:])
		for i := 0; i < 32; i += 8 {
			var bits uint64
			for quarter := range 4 {
				bits |= le.Uint64(codes[32*quarter+i:]) >> 4 & (3 * eachByte) << (2 * quarter)
			}
			le.PutUint64(dst[128+32*half+i:], bits^(0xaa*eachByte))
		}
	}
	for g, l := range levels {
		dst[192+g] = byte(multiple(l.Step, s.step))
	}
	putHalf(dst[208:], s.step)
}
