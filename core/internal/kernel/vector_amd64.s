// AVX2 versions of the routines in kernel.go. Operands read sources first, destination last.

#include "go_asm.h"
#include "textflag.h"

// SPLAT fills the 32-bit lanes of a register, named as x and as y, with a constant.
#define SPLAT(value, x, y) \
	MOVL         value, AX \
	VMOVD        AX, x     \
	VPBROADCASTD x, y

// EACH repeats from label while elements remain, having moved DI and SI on by their bytes.
#define EACH(label, elements, dstBytes, srcBytes) \
	ADDQ $dstBytes, DI \
	ADDQ $srcBytes, SI \
	SUBQ $elements, CX \
	JNZ  label         \
	VZEROUPPER

TEXT ·avxWidenF16(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

next:
	VCVTPH2PS (SI), Y0
	VMOVUPS   Y0, (DI)
	EACH(next, 8, 32, 16)
	RET

TEXT ·avxNarrowF16(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

next:
	VMOVUPS   (SI), Y0
	VCVTPS2PH $0, Y0, (DI) // Mode 0 rounds to the nearest, ties to even.
	EACH(next, 8, 16, 32)
	RET

TEXT ·avxWidenBF16(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

next:
	VPMOVZXWD (SI), Y0
	VPSLLD    $16, Y0, Y0
	VMOVDQU   Y0, (DI)
	EACH(next, 8, 32, 16)
	RET

// TO_BF16 is toBF16 of cast.go, for the eight floats at from.
#define TO_BF16(from, y) \
	VMOVUPS   from, y        \
	VCMPPS    $3, y, y, Y3   \ // unordered: NaN
	VPSRLD    $16, y, Y2     \
	VPAND     Y13, Y2, Y2    \
	VPADDD    Y14, y, y      \
	VPADDD    Y2, y, y       \
	VPSRLD    $16, y, y      \
	VBLENDVPS Y3, Y12, y, y

TEXT ·avxNarrowBF16(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	SPLAT($0x7fc0, X12, Y12)
	SPLAT($1, X13, Y13)
	SPLAT($0x7fff, X14, Y14)

next:
	TO_BF16((SI), Y0)
	TO_BF16(32(SI), Y1)
	VPACKUSDW Y1, Y0, Y0
	VPERMQ    $0xd8, Y0, Y0 // Packing interleaves the two registers' halves.
	VMOVDQU   Y0, (DI)
	EACH(next, 16, 32, 64)
	RET

// WEIGH adds one weight of b times the sixteen values of a in Y8 and Y9 to a row's sums.
#define WEIGH(weight, left, right) \
	VBROADCASTSS weight, Y10     \
	VMULPS       Y10, Y8, Y11    \
	VMULPS       Y10, Y9, Y12    \
	VADDPS       Y11, left, left \
	VADDPS       Y12, right, right

// Four rows of sixteen sums stay in Y0 to Y7 for the whole rank.
TEXT ·avxLowRank(SB), NOSPLIT, $0-48
	MOVQ dst+0(FP), DI
	MOVQ a+16(FP), SI
	MOVQ n+24(FP), CX
	MOVQ cols+32(FP), R8
	MOVQ rank+40(FP), R10
	SHLQ $2, R8            // bytes in a row of a or dst
	LEAQ (R8)(R8*2), R9    // in three
	SHLQ $2, R10           // bytes in a row of b
	LEAQ (R10)(R10*2), R11 // in three

columns:
	VZEROALL
	MOVQ SI, AX
	MOVQ b+8(FP), BX
	MOVQ rank+40(FP), DX

ranks:
	VMOVUPS (AX), Y8
	VMOVUPS 32(AX), Y9
	WEIGH((BX), Y0, Y1)
	WEIGH((BX)(R10*1), Y2, Y3)
	WEIGH((BX)(R10*2), Y4, Y5)
	WEIGH((BX)(R11*1), Y6, Y7)
	ADDQ    R8, AX
	ADDQ    $4, BX
	DECQ    DX
	JNZ     ranks

	VMOVUPS Y0, (DI)
	VMOVUPS Y1, 32(DI)
	VMOVUPS Y2, (DI)(R8*1)
	VMOVUPS Y3, 32(DI)(R8*1)
	VMOVUPS Y4, (DI)(R8*2)
	VMOVUPS Y5, 32(DI)(R8*2)
	VMOVUPS Y6, (DI)(R9*1)
	VMOVUPS Y7, 32(DI)(R9*1)
	EACH(columns, 16, 64, 64)
	RET

TEXT ·avxAdd(SB), NOSPLIT, $0-32
	MOVQ dst+0(FP), DI
	MOVQ x+8(FP), SI
	MOVQ y+16(FP), BX
	MOVQ n+24(FP), CX

next:
	VMOVUPS (SI), Y0
	VADDPS  (BX), Y0, Y0
	VMOVUPS Y0, (DI)
	ADDQ    $32, BX
	EACH(next, 8, 32, 32)
	RET

TEXT ·avxAccumulate(SB), NOSPLIT, $0-24
	MOVQ sums+0(FP), DI
	MOVQ values+8(FP), SI
	MOVQ n+16(FP), CX

next:
	VCVTPS2PD (SI), Y0
	VCVTPS2PD 16(SI), Y1
	VADDPD    (DI), Y0, Y0
	VADDPD    32(DI), Y1, Y1
	VMOVUPD   Y0, (DI)
	VMOVUPD   Y1, 32(DI)
	EACH(next, 8, 64, 32)
	RET

#define ADD_PRODUCTS(row, probe, total) \
	VCVTPS2PD row, Y4       \
	VMULPD    probe, Y4, Y4 \
	VADDPD    Y4, total, total

TEXT ·avxDot(SB), NOSPLIT, $0-32
	MOVQ row+0(FP), SI
	MOVQ probe+8(FP), DI
	MOVQ n+16(FP), CX
	VZEROALL

next:
	ADD_PRODUCTS((SI), (DI), Y0)
	ADD_PRODUCTS(16(SI), 32(DI), Y1)
	ADD_PRODUCTS(32(SI), 64(DI), Y2)
	ADD_PRODUCTS(48(SI), 96(DI), Y3)
	ADDQ $64, SI
	ADDQ $128, DI
	SUBQ $16, CX
	JNZ  next

	VADDPD       Y1, Y0, Y0
	VADDPD       Y3, Y2, Y2
	VADDPD       Y2, Y0, Y0
	VEXTRACTF128 $1, Y0, X1
	VADDPD       X1, X0, X0
	VHADDPD      X0, X0, X0
	VMOVSD       X0, ret+24(FP)
	VZEROUPPER
	RET

#define ADD_SQUARE(y, total) \
	VMULPS y, y, y \
	VADDPS y, total, total

// Y0 to Y5 hold the totals of auditLanes in order. A true comparison is -1, so counts are subtracted.
TEXT ·avxAudit(SB), NOSPLIT, $0-40
	MOVQ got+0(FP), DI
	MOVQ base+8(FP), SI
	MOVQ update+16(FP), BX
	MOVQ n+24(FP), CX
	MOVQ lanes+32(FP), DX
	VZEROALL // Y15 stays zero.
	VBROADCASTSS auditLanes_relative(DX), Y12
	VBROADCASTSS auditLanes_absolute(DX), Y13
	SPLAT($0x7f800000, X11, Y11)
	SPLAT($0x7fffffff, X14, Y14)

next:
	VMOVUPS (DI), Y6 // got
	VMOVUPS (SI), Y7 // base
	VMOVUPS (BX), Y8 // update

	VADDPS Y8, Y7, Y9
	VSUBPS Y9, Y6, Y10
	VANDPS Y14, Y10, Y10 // |got - want|
	VANDPS Y11, Y9, Y9
	VMULPS Y12, Y9, Y9
	VMAXPS Y13, Y9, Y9   // the tolerance
	VSUBPS Y9, Y10, Y10
	VCMPPS $2, Y15, Y10, Y10 // excess <= 0
	VPSUBD Y10, Y0, Y0

	VCMPPS $4, Y15, Y8, Y9 // update != 0
	VPSUBD Y9, Y1, Y1
	VCMPPS $0, Y7, Y6, Y10 // got == base
	VANDPS Y10, Y9, Y9
	VPSUBD Y9, Y2, Y2

	VSUBPS Y7, Y6, Y6
	VSUBPS Y8, Y6, Y6
	ADD_SQUARE(Y7, Y3)
	ADD_SQUARE(Y8, Y4)
	ADD_SQUARE(Y6, Y5)
	ADDQ   $32, DI
	ADDQ   $32, SI
	ADDQ   $32, BX
	SUBQ   $8, CX
	JNZ    next

	VMOVDQU Y0, auditLanes_right(DX)
	VMOVDQU Y1, auditLanes_moved(DX)
	VMOVDQU Y2, auditLanes_unchanged(DX)
	VMOVUPS Y3, auditLanes_bases(DX)
	VMOVUPS Y4, auditLanes_updates(DX)
	VMOVUPS Y5, auditLanes_errors(DX)
	VZEROUPPER
	RET

// PAIR loads four elements of one row into the lower half of a register, and of another into the upper.
#define PAIR(lower, upper, x, y) \
	VMOVDQU     lower, x \
	VINSERTI128 $1, upper, y, y

// Eight rows of four columns are turned at a time, as two squares side by side.
TEXT ·avxTranspose4(SB), NOSPLIT, $0-48
	MOVQ dst+0(FP), DI
	MOVQ dstStride+8(FP), R8
	MOVQ src+16(FP), SI
	MOVQ srcStride+24(FP), R10
	MOVQ cols+40(FP), CX
	LEAQ (R8)(R8*2), R9    // bytes in three rows of dst
	LEAQ (R10)(R10*2), R11 // and of src

columns:
	MOVQ SI, AX
	MOVQ DI, BX
	MOVQ rows+32(FP), DX

rows:
	LEAQ        (AX)(R10*4), R12
	PAIR((AX), (R12), X0, Y0)
	PAIR((AX)(R10*1), (R12)(R10*1), X1, Y1)
	PAIR((AX)(R10*2), (R12)(R10*2), X2, Y2)
	PAIR((AX)(R11*1), (R12)(R11*1), X3, Y3)
	VPUNPCKLDQ  Y1, Y0, Y4
	VPUNPCKHDQ  Y1, Y0, Y5
	VPUNPCKLDQ  Y3, Y2, Y6
	VPUNPCKHDQ  Y3, Y2, Y7
	VPUNPCKLQDQ Y6, Y4, Y0
	VPUNPCKHQDQ Y6, Y4, Y1
	VPUNPCKLQDQ Y7, Y5, Y2
	VPUNPCKHQDQ Y7, Y5, Y3
	VMOVDQU     Y0, (BX)
	VMOVDQU     Y1, (BX)(R8*1)
	VMOVDQU     Y2, (BX)(R8*2)
	VMOVDQU     Y3, (BX)(R9*1)
	LEAQ        (AX)(R10*8), AX
	ADDQ        $32, BX
	SUBQ        $8, DX
	JNZ         rows

	LEAQ (DI)(R8*4), DI
	EACH(columns, 4, 0, 16)
	RET

// DIFFER fetches four elements down a column, each by its address, and adds to X2 how they differ from those at want.
#define DIFFER(top, want) \
	VMOVD   (top), X0                \
	VPINSRD $1, (top)(R10*1), X0, X0 \
	VPINSRD $2, (top)(R10*2), X0, X0 \
	VPINSRD $3, (top)(R11*1), X0, X0 \
	VPXOR   want, X0, X0             \
	VPOR    X0, X2, X2

TEXT ·avxEqualTransposed4(SB), NOSPLIT, $0-49
	MOVQ  t+0(FP), DI
	MOVQ  src+16(FP), SI
	MOVQ  srcStride+24(FP), R10
	MOVQ  cols+40(FP), CX
	LEAQ  (R10)(R10*2), R11
	VPXOR X2, X2, X2

columns:
	MOVQ SI, AX
	MOVQ DI, BX
	MOVQ rows+32(FP), DX

rows:
	LEAQ (AX)(R10*4), R12
	DIFFER(AX, (BX))
	DIFFER(R12, 16(BX))
	LEAQ (AX)(R10*8), AX
	ADDQ $32, BX
	SUBQ $8, DX
	JNZ  rows

	ADDQ   tStride+8(FP), DI
	EACH(columns, 1, 0, 4)
	VPTEST X2, X2
	SETEQ  ret+48(FP)
	RET
