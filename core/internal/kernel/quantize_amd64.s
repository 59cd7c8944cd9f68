// AVX2 versions of the kernels in quantize.go. None may use FMA, which wasm lacks.

#include "go_asm.h"
#include "textflag.h"

// NEAREST is Codes.nearest, with the lowest code in Y4 and the highest in Y5. Of NaN, VMAXPS gives its first operand.
#define NEAREST(y) \
	VMAXPS   Y4, y, y \
	VMINPS   Y5, y, y \
	VROUNDPS $0, y, y

// ONES fills a register with 1.0.
#define ONES(y) \
	VPCMPEQD y, y, y   \
	VPSRLD   $25, y, y \
	VPSLLD   $23, y, y

// FOLD combines the four lanes of x in each of them.
#define FOLD(op, x) \
	VPERMILPS $0xb1, x, X15 \
	op        X15, x, x     \
	VPERMILPS $0x4e, x, X15 \
	op        X15, x, x

TEXT ·avxExtremes(SB), NOSPLIT, $0-32
	MOVQ   dst+0(FP), DI
	MOVQ   values+8(FP), SI
	MOVQ   groups+16(FP), DX
	VXORPS X2, X2, X2

group:
	MOVQ    size+24(FP), CX
	VMOVUPS (SI), X0
	VMOVAPS X0, X1

next:
	VMINPS (SI), X0, X0
	VMAXPS (SI), X1, X1
	ADDQ   $16, SI
	SUBQ   $4, CX
	JNZ    next

	FOLD(VMINPS, X0)
	FOLD(VMAXPS, X1)
	VUNPCKLPS X1, X0, X0
	VADDPS    X2, X0, X0
	VMOVQ     X0, (DI)
	ADDQ      $Extremes__size, DI
	DECQ      DX
	JNZ       group
	RET

// Each lane is a candidate. The six sums stay in Y6 to Y11.
TEXT ·avxTry(SB), NOSPLIT, $0-40
	MOVQ         trials+0(FP), DI
	MOVQ         values+8(FP), SI
	MOVQ         groups+16(FP), DX
	VBROADCASTSS low+32(FP), Y4
	VBROADCASTSS high+36(FP), Y5

group:
	MOVQ         size+24(FP), CX
	VMOVUPS      Trial_Step(DI), Y0
	VMOVUPS      Trial_Offset(DI), Y1
	ONES(Y2)
	VDIVPS       Y0, Y2, Y2
	VBROADCASTSS Trial_Floor(DI), Y3
	VXORPS       Y6, Y6, Y6
	VXORPS       Y7, Y7, Y7
	VXORPS       Y8, Y8, Y8
	VXORPS       Y9, Y9, Y9
	VXORPS       Y10, Y10, Y10
	VXORPS       Y11, Y11, Y11

next:
	VBROADCASTSS (SI), Y12
	VMULPS       Y12, Y12, Y13
	VADDPS       Y3, Y13, Y13  // w
	VSUBPS       Y1, Y12, Y12
	VMULPS       Y2, Y12, Y14
	NEAREST(Y14)               // q
	VMULPS       Y0, Y14, Y15
	VSUBPS       Y15, Y12, Y12 // r
	VADDPS       Y13, Y6, Y6
	VMULPS       Y14, Y13, Y15 // w·q
	VADDPS       Y15, Y7, Y7
	VMULPS       Y14, Y15, Y15
	VADDPS       Y15, Y8, Y8
	VMULPS       Y12, Y13, Y13 // w·r
	VADDPS       Y13, Y9, Y9
	VMULPS       Y14, Y13, Y14
	VADDPS       Y14, Y10, Y10
	VMULPS       Y12, Y13, Y12
	VADDPS       Y12, Y11, Y11
	ADDQ         $4, SI
	DECQ         CX
	JNZ          next

	VMOVUPS Y6, Trial_W(DI)
	VMOVUPS Y7, Trial_Q(DI)
	VMOVUPS Y8, Trial_QQ(DI)
	VMOVUPS Y9, Trial_R(DI)
	VMOVUPS Y10, Trial_QR(DI)
	VMOVUPS Y11, Trial_RR(DI)
	ADDQ    $Trial__size, DI
	DECQ    DX
	JNZ     group
	VZEROUPPER
	RET

TEXT ·avxEncode(SB), NOSPLIT, $0-48
	MOVQ         dst+0(FP), DI
	MOVQ         values+8(FP), SI
	MOVQ         levels+16(FP), BX
	MOVQ         groups+24(FP), DX
	VBROADCASTSS low+40(FP), Y4
	VBROADCASTSS high+44(FP), Y5
	ONES(Y3)

group:
	MOVQ         size+32(FP), CX
	VBROADCASTSS Levels_Step(BX), Y2
	VBROADCASTSS Levels_Offset(BX), Y1
	VDIVPS       Y2, Y3, Y2

next:
	VMOVUPS      (SI), Y0
	VSUBPS       Y1, Y0, Y0
	VMULPS       Y2, Y0, Y0
	NEAREST(Y0)
	VCVTPS2DQ    Y0, Y0
	VEXTRACTI128 $1, Y0, X6
	VPACKSSDW    X6, X0, X0
	VPACKSSWB    X0, X0, X0
	VMOVQ        X0, (DI)
	ADDQ         $8, DI
	ADDQ         $32, SI
	SUBQ         $8, CX
	JNZ          next

	ADDQ $Levels__size, BX
	DECQ DX
	JNZ  group
	VZEROUPPER
	RET

// LEVEL turns codes into their values, with the step in X0 and the offset in X1.
#define LEVEL(codes, x) \
	VMULPS X0, codes, x \
	VADDPS X1, x, x

// It has four lanes, as wasm has, so that the sums are the same. The fields of a Deviation gather in X6 to X9.
TEXT ·avxMeasure(SB), NOSPLIT, $0-56
	MOVQ         dst+0(FP), DI
	MOVQ         source+8(FP), SI
	MOVQ         encoded+16(FP), AX
	MOVQ         levels+24(FP), BX
	MOVQ         groups+32(FP), DX
	VBROADCASTSS low+48(FP), X4
	VBROADCASTSS high+52(FP), X5
	VPCMPEQD     X14, X14, X14
	VPSRLD       $1, X14, X14    // all but the sign

group:
	MOVQ         size+40(FP), CX
	VBROADCASTSS Levels_Step(BX), X0
	VBROADCASTSS Levels_Offset(BX), X1
	LEVEL(X4, X10)
	LEVEL(X5, X11)
	VMINPS       X10, X11, X2
	VMAXPS       X10, X11, X3
	VXORPS       X6, X6, X6
	VXORPS       X7, X7, X7
	VXORPS       X8, X8, X8
	VXORPS       X9, X9, X9

next:
	VPMOVSXBD (AX), X10
	VCVTDQ2PS X10, X10
	LEVEL(X10, X10)
	VMOVUPS   (SI), X11
	VSUBPS    X10, X11, X12
	VMULPS    X12, X12, X12
	VADDPS    X12, X6, X6
	VMULPS    X11, X11, X12
	VADDPS    X12, X7, X7
	VANDPS    X14, X11, X12
	VMAXPS    X12, X8, X8
	VMAXPS    X2, X11, X11
	VMINPS    X3, X11, X11
	VSUBPS    X10, X11, X11
	VANDPS    X14, X11, X11
	VMAXPS    X11, X9, X9
	ADDQ      $4, AX
	ADDQ      $16, SI
	SUBQ      $4, CX
	JNZ       next

	FOLD(VADDPS, X6)
	FOLD(VADDPS, X7)
	FOLD(VMAXPS, X8)
	FOLD(VMAXPS, X9)
	VMOVSS X6, Deviation_Error(DI)
	VMOVSS X7, Deviation_Signal(DI)
	VMOVSS X8, Deviation_Peak(DI)
	VMOVSS X9, Deviation_Miss(DI)
	ADDQ   $Deviation__size, DI
	ADDQ   $Levels__size, BX
	DECQ   DX
	JNZ    group
	RET
