// AVX2 and FMA versions of the routines of the forward pass in kernel.go. Operands read sources first, destination last.

#include "go_asm.h"
#include "textflag.h"

// Each of these adds the 16 weights at an address, times Y8 and Y9, to two sums.
#define DOT_F32(low, high, left, right) \
	VFMADD231PS low, Y8, left \
	VFMADD231PS high, Y9, right

#define DOT_F16(low, high, left, right) \
	VCVTPH2PS low, Y10  \
	VCVTPH2PS high, Y11 \
	DOT_F32(Y10, Y11, left, right)

#define DOT_BF16(low, high, left, right) \
	VPMOVZXWD low, Y10      \
	VPMOVZXWD high, Y11     \
	VPSLLD    $16, Y10, Y10 \
	VPSLLD    $16, Y11, Y11 \
	DOT_F32(Y10, Y11, left, right)

// The processor's own prefetching stops at the end of each page.
#define DOT_STREAM(DOT, half, index, left, right) \
	PREFETCHT0 1024(SI)(index*1) \
	DOT((SI)(index*1), half(SI)(index*1), left, right)

// DOTS is a whole routine, given the bytes of 8 weights. R8 to R11 are how far each stream lies from SI.
#define DOTS(DOT, half) \
	MOVQ  dst+0(FP), DI                \
	MOVQ  w+16(FP), BX                 \
	MOVQ  rows+32(FP), DX              \
	MOVQ  DX, R12                      \
	XORQ  R8, R8                       \
	MOVQ  stride+24(FP), R9            \
	IMULQ DX, R9                       \
	LEAQ  (R9)(R9*1), R10              \
	LEAQ  (R9)(R9*2), R11              \
row:                                   \
	MOVQ  BX, SI                       \
	MOVQ  x+8(FP), AX                  \
	MOVQ  n+40(FP), CX                 \
	VXORPS Y0, Y0, Y0                  \
	VXORPS Y1, Y1, Y1                  \
	VXORPS Y2, Y2, Y2                  \
	VXORPS Y3, Y3, Y3                  \
	VXORPS Y4, Y4, Y4                  \
	VXORPS Y5, Y5, Y5                  \
	VXORPS Y6, Y6, Y6                  \
	VXORPS Y7, Y7, Y7                  \
next:                                  \
	VMOVUPS (AX), Y8                   \
	VMOVUPS 32(AX), Y9                 \
	DOT_STREAM(DOT, half, R8, Y0, Y4)  \
	DOT_STREAM(DOT, half, R9, Y1, Y5)  \
	DOT_STREAM(DOT, half, R10, Y2, Y6) \
	DOT_STREAM(DOT, half, R11, Y3, Y7) \
	ADDQ  $64, AX                      \
	ADDQ  $(2*half), SI                \
	SUBQ  $16, CX                      \
	JNZ   next                         \
	VADDPS  Y4, Y0, Y0                 \
	VADDPS  Y5, Y1, Y1                 \
	VADDPS  Y6, Y2, Y2                 \
	VADDPS  Y7, Y3, Y3                 \
	VHADDPS Y1, Y0, Y0                 \
	VHADDPS Y3, Y2, Y2                 \
	VHADDPS Y2, Y0, Y0                 \
	VEXTRACTF128 $1, Y0, X1            \
	VADDPS  X1, X0, X0                 \
	LEAQ  (DI)(R12*4), AX              \
	VMOVSS     X0, (DI)                \
	VEXTRACTPS $1, X0, (AX)            \
	VEXTRACTPS $2, X0, (DI)(R12*8)     \
	VEXTRACTPS $3, X0, (AX)(R12*8)     \
	ADDQ  $4, DI                       \
	ADDQ  stride+24(FP), BX            \
	DECQ  DX                           \
	JNZ   row                          \
	VZEROUPPER

TEXT ·avxDotsF32(SB), NOSPLIT, $0-48
	DOTS(DOT_F32, 32)
	RET

TEXT ·avxDotsF16(SB), NOSPLIT, $0-48
	DOTS(DOT_F16, 16)
	RET

TEXT ·avxDotsBF16(SB), NOSPLIT, $0-48
	DOTS(DOT_BF16, 16)
	RET

#define SUMS_STRIDE (4*const_blockCols)

// TILE_ROW adds one element of x, times the 16 weights in Y12 and Y13, to a row of sums.
#define TILE_ROW(x, splat, left, right) \
	VBROADCASTSS x, splat         \
	VFMADD231PS  Y12, splat, left \
	VFMADD231PS  Y13, splat, right

// TILE_STEP takes 12 multiply-adds for 8 loads. AX and BX point into rows 0 and 3 of x, and DX into the panel.
#define TILE_STEP(k) \
	VMOVUPS (64*k)(DX), Y12                \
	VMOVUPS (64*k+32)(DX), Y13             \
	TILE_ROW((4*k)(AX), Y14, Y0, Y1)       \
	TILE_ROW((4*k)(AX)(R8*1), Y15, Y2, Y3) \
	TILE_ROW((4*k)(AX)(R8*2), Y14, Y4, Y5) \
	TILE_ROW((4*k)(BX), Y15, Y6, Y7)       \
	TILE_ROW((4*k)(BX)(R8*1), Y14, Y8, Y9) \
	TILE_ROW((4*k)(BX)(R8*2), Y15, Y10, Y11)

#define LOAD_SUMS(row, left, right) \
	VMOVUPS (row*SUMS_STRIDE)(DI)(R10*4), left \
	VMOVUPS (row*SUMS_STRIDE+32)(DI)(R10*4), right

#define STORE_SUMS(row, left, right) \
	VMOVUPS left, (row*SUMS_STRIDE)(DI)(R10*4) \
	VMOVUPS right, (row*SUMS_STRIDE+32)(DI)(R10*4)

TEXT ·avxAddTiles(SB), NOSPLIT, $0-64
	MOVQ sums+0(FP), DI
	MOVQ x+8(FP), SI
	MOVQ xStride+16(FP), R8
	MOVQ rows+40(FP), R9
	LEAQ (R8)(R8*2), R12

rows:
	MOVQ panels+24(FP), R11
	XORQ R10, R10

columns:
	LOAD_SUMS(0, Y0, Y1)
	LOAD_SUMS(1, Y2, Y3)
	LOAD_SUMS(2, Y4, Y5)
	LOAD_SUMS(3, Y6, Y7)
	LOAD_SUMS(4, Y8, Y9)
	LOAD_SUMS(5, Y10, Y11)
	MOVQ SI, AX
	LEAQ (SI)(R12*1), BX
	MOVQ R11, DX
	MOVQ depth+56(FP), CX

	// Each of the first six panels fetches one of the next tile's rows of x, which are in no near cache.
	MOVQ  R10, R13
	SHRQ  $4, R13
	ADDQ  $6, R13
	IMULQ R8, R13
	PCALIGN $32

depth:
	PREFETCHT1 (AX)(R13*1)
	TILE_STEP(0)
	TILE_STEP(1)
	TILE_STEP(2)
	TILE_STEP(3)
	ADDQ $16, AX
	ADDQ $16, BX
	ADDQ $256, DX
	SUBQ $4, CX
	JNZ  depth

	STORE_SUMS(0, Y0, Y1)
	STORE_SUMS(1, Y2, Y3)
	STORE_SUMS(2, Y4, Y5)
	STORE_SUMS(3, Y6, Y7)
	STORE_SUMS(4, Y8, Y9)
	STORE_SUMS(5, Y10, Y11)
	ADDQ panelStride+32(FP), R11
	ADDQ $16, R10
	CMPQ R10, cols+48(FP)
	JB   columns

	LEAQ (SI)(R12*2), SI
	ADDQ $(6*SUMS_STRIDE), DI
	SUBQ $6, R9
	JNZ  rows
	VZEROUPPER
	RET

// FOLD combines the eight lanes of Y0 into the first.
#define FOLD(OP) \
	VEXTRACTF128 $1, Y0, X1 \
	OP           X1, X0, X0 \
	VMOVHLPS     X0, X0, X1 \
	OP           X1, X0, X0 \
	VMOVSHDUP    X0, X1     \
	OP           X1, X0, X0

TEXT ·avxMost(SB), NOSPLIT, $0-20
	MOVQ    values+0(FP), SI
	MOVQ    n+8(FP), CX
	VMOVUPS (SI), Y0

next:
	VMOVUPS (SI), Y1
	VMAXPS  32(SI), Y1, Y1
	VMAXPS  Y1, Y0, Y0
	ADDQ    $64, SI
	SUBQ    $16, CX
	JNZ     next
	FOLD(VMAXPS)
	VMOVSS  X0, ret+16(FP)
	VZEROUPPER
	RET

// HORNER sets p to p·x plus the coefficient at an address.
#define HORNER(coefficient, x, p) \
	VBROADCASTSS coefficient, Y5 \
	VFMADD213PS  Y5, x, p

// EXP is exp of exp.go, from Y1 into Y2, with expTable at DX. Of two operands, VMAXPS and VMINPS keep the first one's NaN.
#define EXP \
	VBROADCASTSS (DX), Y5    \
	VMAXPS       Y1, Y5, Y1  \
	VBROADCASTSS 4(DX), Y5   \
	VMINPS       Y1, Y5, Y1  \
	VBROADCASTSS 8(DX), Y3   \
	HORNER(12(DX), Y1, Y3)   \
	VSUBPS       Y5, Y3, Y4  \
	VBROADCASTSS 16(DX), Y5  \
	VFMADD231PS  Y5, Y4, Y1  \
	VBROADCASTSS 20(DX), Y5  \
	VFMADD231PS  Y5, Y4, Y1  \
	VBROADCASTSS 24(DX), Y2  \
	HORNER(28(DX), Y1, Y2)   \
	HORNER(32(DX), Y1, Y2)   \
	HORNER(36(DX), Y1, Y2)   \
	HORNER(40(DX), Y1, Y2)   \
	HORNER(44(DX), Y1, Y2)   \
	HORNER(48(DX), Y1, Y2)   \
	VPSLLD       $23, Y3, Y3 \
	VMULPS       Y3, Y2, Y2

TEXT ·avxExp(SB), NOSPLIT, $0-36
	MOVQ         values+0(FP), SI
	MOVQ         n+8(FP), CX
	VBROADCASTSS most+16(FP), Y6
	VBROADCASTSS scale+20(FP), Y7
	MOVQ         table+24(FP), DX
	VXORPS       Y0, Y0, Y0

next:
	VMOVUPS (SI), Y1
	VSUBPS  Y6, Y1, Y1
	VMULPS  Y7, Y1, Y1
	EXP
	VMOVUPS Y2, (SI)
	VADDPS  Y2, Y0, Y0
	ADDQ    $32, SI
	SUBQ    $8, CX
	JNZ     next
	FOLD(VADDPS)
	VMOVSS  X0, ret+32(FP)
	VZEROUPPER
	RET

TEXT ·avxActivate(SB), NOSPLIT, $0-32
	MOVQ         values+0(FP), SI
	MOVQ         n+8(FP), CX
	MOVQ         activation+16(FP), AX
	MOVQ         table+24(FP), DX
	VBROADCASTSS (AX), Y6
	VBROADCASTSS 48(DX), Y7 // The series ends in 1.

next:
	VMOVUPS      (SI), Y0
	VMULPS       Y0, Y0, Y2
	VMINPS       Y6, Y2, Y2
	VBROADCASTSS 4(AX), Y1
	HORNER(8(AX), Y2, Y1)
	HORNER(12(AX), Y2, Y1)
	HORNER(16(AX), Y2, Y1)
	HORNER(20(AX), Y2, Y1)
	HORNER(24(AX), Y2, Y1)
	HORNER(28(AX), Y2, Y1)
	VMULPS       Y0, Y1, Y1
	EXP
	VADDPS       Y7, Y2, Y2
	VDIVPS       Y2, Y0, Y0
	VMOVUPS      Y0, (SI)
	ADDQ         $32, SI
	SUBQ         $8, CX
	JNZ          next
	VZEROUPPER
	RET

TEXT ·avxMultiply(SB), NOSPLIT, $0-40
	MOVQ         dst+0(FP), DI
	MOVQ         x+8(FP), SI
	MOVQ         y+16(FP), DX
	MOVQ         n+24(FP), CX
	VBROADCASTSS shift+32(FP), Y1
	VBROADCASTSS factor+36(FP), Y2
	XORQ         AX, AX

next:
	VMOVUPS (SI)(AX*4), Y0
	VSUBPS  Y1, Y0, Y0
	VMULPS  Y2, Y0, Y0
	VMULPS  (DX)(AX*4), Y0, Y0
	VMOVUPS Y0, (DI)(AX*4)
	ADDQ    $8, AX
	CMPQ    AX, CX
	JB      next
	VZEROUPPER
	RET
