package kernel

import "golang.org/x/sys/cpu"

// Only the loops that lead a profile are in assembly: those of a merge or an average, of the forward pass, of quantizing, and of transposing float32.
func machineRoutines() routines {
	if !cpu.X86.HasAVX2 {
		return routines{}
	}
	r := routines{lowRank: avxLowRank, add: avxAdd, accumulate: avxAccumulate, dot: avxDot, audit: avxAudit}
	r.widen[BF16], r.narrow[BF16] = avxWidenBF16, avxNarrowBF16
	r.transpose[4], r.equalTransposed[4] = avxTranspose4, avxEqualTransposed4
	r.extremes, r.try, r.encode, r.measure = avxExtremes, avxTry, avxEncode, avxMeasure
	// These use F16C, which is older than AVX2.
	r.widen[F16], r.narrow[F16] = avxWidenF16, avxNarrowF16
	if cpu.X86.HasFMA {
		r.addTiles, r.tile = avxAddTiles, tileShape{rows: 6, cols: 16}
		r.dots[F32], r.dots[F16], r.dots[BF16] = avxDotsF32, avxDotsF16, avxDotsBF16
		r.most, r.exp, r.activate, r.multiply = avxMost, avxExp, avxActivate, avxMultiply
	}
	return r
}

func avxWidenF16(dst *float32, src *byte, n uintptr)
func avxWidenBF16(dst *float32, src *byte, n uintptr)
func avxNarrowF16(dst *byte, src *float32, n uintptr)
func avxNarrowBF16(dst *byte, src *float32, n uintptr)
func avxLowRank(dst, b, a *float32, n, cols, rank uintptr)
func avxAdd(dst, x, y *float32, n uintptr)
func avxAccumulate(sums *float64, values *float32, n uintptr)
func avxDot(row *float32, probe *float64, n uintptr) float64
func avxAudit(got, base, update *float32, n uintptr, lanes *auditLanes)
func avxTranspose4(dst *byte, dstStride uintptr, src *byte, srcStride, rows, cols uintptr)
func avxEqualTransposed4(t *byte, tStride uintptr, src *byte, srcStride, rows, cols uintptr) bool
func avxAddTiles(sums, x *float32, xStride uintptr, panels *float32, panelStride, rows, cols, depth uintptr)
func avxDotsF32(dst, x *float32, w *byte, stride, rows, n uintptr)
func avxDotsF16(dst, x *float32, w *byte, stride, rows, n uintptr)
func avxDotsBF16(dst, x *float32, w *byte, stride, rows, n uintptr)
func avxMost(values *float32, n uintptr) float32
func avxExp(values *float32, n uintptr, most, scale float32, table *float32) float32
func avxActivate(values *float32, n uintptr, activation, table *float32)
func avxMultiply(dst, x, y *float32, n uintptr, shift, factor float32)
func avxExtremes(dst *Extremes, values *float32, groups, size uintptr)
func avxTry(trials *Trial, values *float32, groups, size uintptr, low, high float32)
func avxEncode(dst *byte, values *float32, levels *Levels, groups, size uintptr, low, high float32)
func avxMeasure(dst *Deviation, source *float32, encoded *byte, levels *Levels, groups, size uintptr, low, high float32)
