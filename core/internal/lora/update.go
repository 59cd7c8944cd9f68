package lora

import (
	"context"
	"math"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// This file adds a low-rank update to a weight as it streams by, and
// checks the result by a second route.

// An Update is Scale·B·A. The caller has checked that the shapes fit and that none is empty.
type Update struct {
	A     *tensor.Tensor // rank × in; a convolution's further dimensions belong to in
	B     *tensor.Tensor // out × rank
	Scale float64
	// Transposed says that the weight is stored in × out.
	Transposed bool
	// Magnitude is DoRA's length for each output feature, or nil.
	Magnitude *tensor.Tensor
}

// maxFactor leaves room for rank 512 over a vocabulary of 262,144 tokens.
const maxFactor = 1 << 27

// operands are an update's values, held for one reading of its weight.
type operands struct {
	a, b, magnitude []float32
	rank, in, out   int
	scale           float64
	transposed      bool
}

func (u Update) load(ctx context.Context) (o *operands, err error) {
	rank := u.A.Shape()[0]
	o = &operands{rank: int(rank), in: int(u.A.Elements() / rank), out: int(u.B.Shape()[0]), scale: u.Scale, transposed: u.Transposed}
	if o.a, err = floats(ctx, u.A); err != nil {
		return nil, err
	}
	if o.b, err = floats(ctx, u.B); err != nil {
		return nil, err
	}
	if u.Magnitude != nil {
		o.magnitude, err = floats(ctx, u.Magnitude)
	}
	return o, err
}

// columns returns the length of a stored row of the weight.
func (o *operands) columns() int {
	if o.transposed {
		return o.out
	}
	return o.in
}

func floats(ctx context.Context, t *tensor.Tensor) ([]float32, error) {
	if t.Elements() > maxFactor {
		return nil, diag.Errorf("lora-too-large", "Use PEFT for this adapter.",
			"a factor of shape %s is over the limit of %s elements", t.Shape(), human.Int(maxFactor))
	}
	values := make([]float32, t.Elements())
	return values, tensor.Stream(tensor.WithoutProgress(ctx), 1, func(first int64, chunks [][]byte) error {
		kernel.Widen(values[first:][:len(chunks[0])/4], chunks[0], kernel.F32)
		return nil
	}, t.Cast(tensor.F32))
}

func transpose(values []float32, rows, cols int) []float32 {
	result := make([]float32, len(values))
	for i := range rows {
		for j, value := range values[i*cols:][:cols] {
			result[j*rows+i] = value
		}
	}
	return result
}

// Norm returns the Frobenius norm of B·A, unscaled, without forming that product:
// its square is the inner product of A·Aᵀ and Bᵀ·B.
func (u Update) Norm(ctx context.Context) (float64, error) {
	o, err := u.load(ctx)
	if err != nil {
		return 0, err
	}
	bt := transpose(o.b, o.out, o.rank)
	wideA, wideB := make([]float64, o.in), make([]float64, o.out)
	var square float64
	for j := 0; j < o.rank && ctx.Err() == nil; j++ {
		widen(wideA, o.a[j*o.in:])
		widen(wideB, bt[j*o.out:])
		for k := range j + 1 {
			term := kernel.Dot(o.a[k*o.in:][:o.in], wideA) * kernel.Dot(bt[k*o.out:][:o.out], wideB)
			if k < j {
				term *= 2
			}
			square += term
		}
	}
	return math.Sqrt(max(square, 0)), ctx.Err()
}

func widen(dst []float64, src []float32) {
	for i := range dst {
		dst[i] = float64(src[i])
	}
}
