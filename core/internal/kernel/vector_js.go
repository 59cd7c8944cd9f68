package kernel

// The module "simd" is built from web/simd/, and linked by web/simd.js.
//
// A call cannot be interrupted, so neither the stack nor the memory moves during one.
func machineRoutines() routines {
	if !simdAvailable() {
		return routines{}
	}
	r := routines{
		equal:     simdEqual,
		foldCRC:   simdFoldCRC,
		allFinite: simdAllFinite,
		sum:       simdSum,
		squares:   simdSquares,
		dot:       simdDot,
		add:       simdAdd,
		audit:     simdAudit,
		lowRank:   simdLowRank,
	}
	r.widen[F16], r.widen[BF16] = simdWidenF16, simdWidenBF16
	r.narrow[F16], r.narrow[BF16] = simdNarrowF16, simdNarrowBF16
	r.transpose[2], r.transpose[4] = simdTranspose2, simdTranspose4
	r.equalTransposed[2], r.equalTransposed[4] = simdEqualTransposed2, simdEqualTransposed4
	r.addTiles, r.tile = simdAddTiles, tileShape{rows: 4, cols: 8}
	r.dots[F32], r.dots[F16], r.dots[BF16] = simdDotsF32, simdDotsF16, simdDotsBF16
	r.most, r.exp, r.activate, r.multiply = simdMost, simdExp, simdActivate, simdMultiply
	r.extremes, r.try, r.encode, r.measure = simdExtremes, simdTry, simdEncode, simdMeasure
	return r
}

//go:wasmimport simd available
func simdAvailable() bool

//go:wasmimport simd equal
func simdEqual(a, b *byte, n uintptr) bool

//go:wasmimport simd fold_crc
func simdFoldCRC(dst, src *byte, n uintptr)

//go:wasmimport simd all_finite
func simdAllFinite(p *byte, n uintptr, exponents uint32) bool

//go:wasmimport simd widen_f16
func simdWidenF16(dst *float32, src *byte, n uintptr)

//go:wasmimport simd widen_bf16
func simdWidenBF16(dst *float32, src *byte, n uintptr)

//go:wasmimport simd narrow_f16
func simdNarrowF16(dst *byte, src *float32, n uintptr)

//go:wasmimport simd narrow_bf16
func simdNarrowBF16(dst *byte, src *float32, n uintptr)

//go:wasmimport simd sum
func simdSum(values *float32, n uintptr) float64

//go:wasmimport simd squares
func simdSquares(values *float32, n uintptr) float64

//go:wasmimport simd dot
func simdDot(row *float32, probe *float64, n uintptr) float64

//go:wasmimport simd low_rank
func simdLowRank(dst, b, a *float32, n, cols, rank uintptr)

//go:wasmimport simd add
func simdAdd(dst, x, y *float32, n uintptr)

//go:wasmimport simd audit
func simdAudit(got, base, update *float32, n uintptr, lanes *auditLanes)

//go:wasmimport simd transpose2
func simdTranspose2(dst *byte, dstStride uintptr, src *byte, srcStride, rows, cols uintptr)

//go:wasmimport simd transpose4
func simdTranspose4(dst *byte, dstStride uintptr, src *byte, srcStride, rows, cols uintptr)

//go:wasmimport simd equal_transposed2
func simdEqualTransposed2(t *byte, tStride uintptr, src *byte, srcStride, rows, cols uintptr) bool

//go:wasmimport simd equal_transposed4
func simdEqualTransposed4(t *byte, tStride uintptr, src *byte, srcStride, rows, cols uintptr) bool

//go:wasmimport simd add_tiles
func simdAddTiles(sums, x *float32, xStride uintptr, panels *float32, panelStride, rows, cols, depth uintptr)

//go:wasmimport simd dots_f32
func simdDotsF32(dst, x *float32, w *byte, stride, rows, n uintptr)

//go:wasmimport simd dots_f16
func simdDotsF16(dst, x *float32, w *byte, stride, rows, n uintptr)

//go:wasmimport simd dots_bf16
func simdDotsBF16(dst, x *float32, w *byte, stride, rows, n uintptr)

//go:wasmimport simd most
func simdMost(values *float32, n uintptr) float32

//go:wasmimport simd exp
func simdExp(values *float32, n uintptr, most, scale float32, table *float32) float32

//go:wasmimport simd activate
func simdActivate(values *float32, n uintptr, activation, table *float32)

//go:wasmimport simd multiply
func simdMultiply(dst, x, y *float32, n uintptr, shift, factor float32)

//go:wasmimport simd extremes
func simdExtremes(dst *Extremes, values *float32, groups, size uintptr)

//go:wasmimport simd try
func simdTry(trials *Trial, values *float32, groups, size uintptr, low, high float32)

//go:wasmimport simd encode
func simdEncode(dst *byte, values *float32, levels *Levels, groups, size uintptr, low, high float32)

//go:wasmimport simd measure
func simdMeasure(dst *Deviation, source *float32, encoded *byte, levels *Levels, groups, size uintptr, low, high float32)
