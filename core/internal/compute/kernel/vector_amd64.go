package kernel

import "golang.org/x/sys/cpu"

// Only the loops that lead a profile are in assembly: those of a merge, and of transposing float32.
func machineRoutines() routines {
	if !cpu.X86.HasAVX2 {
		return routines{}
	}
	r := routines{lowRank: avxLowRank, add: avxAdd, dot: avxDot, audit: avxAudit}
	r.widen[BF16], r.narrow[BF16] = avxWidenBF16, avxNarrowBF16
	r.transpose[4], r.equalTransposed[4] = avxTranspose4, avxEqualTransposed4
	// These use F16C, which is older than AVX2.
	r.widen[F16], r.narrow[F16] = avxWidenF16, avxNarrowF16
	return r
}

func avxWidenF16(dst *float32, src *byte, n uintptr)
func avxWidenBF16(dst *float32, src *byte, n uintptr)
func avxNarrowF16(dst *byte, src *float32, n uintptr)
func avxNarrowBF16(dst *byte, src *float32, n uintptr)
func avxLowRank(dst, b, a *float32, n, cols, rank uintptr)
func avxAdd(dst, x, y *float32, n uintptr)
func avxDot(row *float32, probe *float64, n uintptr) float64
func avxAudit(got, base, update *float32, n uintptr, lanes *auditLanes)
func avxTranspose4(dst *byte, dstStride uintptr, src *byte, srcStride, rows, cols uintptr)
func avxEqualTransposed4(t *byte, tStride uintptr, src *byte, srcStride, rows, cols uintptr) bool
