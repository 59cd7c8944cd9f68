package adapter

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"depickle/core/internal/kernel"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

var dtypes = []tensor.DType{tensor.F32, tensor.BF16, tensor.F16}

func encode(dtype tensor.DType, values []float32, shape ...int64) *tensor.Tensor {
	data := make([]byte, dtype.Bytes(int64(len(values))))
	kernel.Narrow(data, values, tensor.Formats[dtype])
	return tensor.FromBytes(dtype, shape, data)
}

func normal(random *rand.Rand, dtype tensor.DType, deviation float64, shape ...int64) *tensor.Tensor {
	values := make([]float32, tensor.Shape(shape).Elements())
	for i := range values {
		values[i] = float32(deviation * random.NormFloat64())
	}
	return encode(dtype, values, shape...)
}

func read(ctx context.Context, t *tensor.Tensor) (data []byte, err error) {
	err = tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
		data = append(data, chunks[0]...)
		return nil
	}, t)
	return data, err
}

// writeAndVerify does what an export does, with a sink that may spoil the bytes.
func writeAndVerify(ctx context.Context, w *Weight, spoil func([]byte)) error {
	data, err := read(ctx, w.Tensor)
	if err != nil {
		return err
	}
	if spoil != nil {
		spoil(data)
	}
	return w.Verify(ctx, tensor.FromBytes(w.DType(), w.Shape(), data))
}

const side = 320

// sample returns a square weight and an update of about the given fraction of it.
func sample(dtype tensor.DType, fraction float64, dora bool) (*tensor.Tensor, Update) {
	random := rand.New(rand.NewPCG(1, 2))
	u := Update{A: normal(random, tensor.F32, 0.02, 16, side), B: normal(random, tensor.F32, fraction/8, side, 16), Scale: 2}
	if dora {
		u.Magnitude = normal(random, tensor.F32, 1, side)
	}
	return normal(random, dtype, 0.02, side, side), u
}

// misled merges with other operands than the auditor has.
func misled(change func(*operands)) starter {
	return func(ctx context.Context, o *operands, base *tensor.Tensor, dtype tensor.DType) (mergeFunc, error) {
		wrong := *o
		wrong.a, wrong.b, wrong.magnitude = slices.Clone(o.a), slices.Clone(o.b), slices.Clone(o.magnitude)
		change(&wrong)
		return startMerger(ctx, &wrong, base, dtype)
	}
}

// tampered changes the second block after it has been merged.
func tampered(change func(b block, format kernel.Format)) starter {
	return func(ctx context.Context, o *operands, base *tensor.Tensor, dtype tensor.DType) (mergeFunc, error) {
		merge, err := startMerger(ctx, o, base, dtype)
		return func(dst, src []byte, row int) block {
			b := merge(dst, src, row)
			if row == blockRows(side) {
				change(b, tensor.Formats[dtype])
			}
			return b
		}, err
	}
}

// wrongKernel changes the update and then sums and rounds it faithfully, so only the probe can tell.
func wrongKernel(change func(delta []float32)) starter {
	return tampered(func(b block, format kernel.Format) {
		change(b.delta)
		sum := make([]float32, len(b.base))
		for i := range sum {
			if sum[i] = b.base[i] + b.delta[i]; b.gain != nil {
				sum[i] *= b.gain[b.row+i/side]
			}
		}
		kernel.Narrow(b.merged, sum, format)
	})
}

func TestVerificationFailsOnAWrongMerge(t *testing.T) {
	faults := map[string]starter{
		"scale off by 0.1%":   misled(func(o *operands) { o.scale *= 1.001 }),
		"scale of rsLoRA":     misled(func(o *operands) { o.scale *= 4 }),
		"wrong sign":          misled(func(o *operands) { o.scale = -o.scale }),
		"update left out":     misled(func(o *operands) { o.scale = 0 }),
		"transposed update":   misled(func(o *operands) { o.transposed = true }),
		"last rank dropped":   misled(func(o *operands) { clear(o.a[15*side:]) }),
		"one row left out":    wrongKernel(func(delta []float32) { clear(delta[side : 2*side]) }),
		"one row repeated":    wrongKernel(func(delta []float32) { copy(delta[side:], delta[:side]) }),
		"one element doubled": wrongKernel(func(delta []float32) { delta[side-1] *= 2 }),
		"one element NaN":     wrongKernel(func(delta []float32) { delta[7] = float32(math.NaN()) }),
		"two elements swap":   wrongKernel(func(delta []float32) { delta[3], delta[4] = delta[4], delta[3] }),
		"update not added":    tampered(func(b block, format kernel.Format) { kernel.Narrow(b.merged, b.base, format) }),
		"one row zeroed":      tampered(func(b block, format kernel.Format) { clear(b.merged[:side*format.Size()]) }),
		"last bit of one sum": tampered(func(b block, format kernel.Format) { b.merged[5*format.Size()] ^= 1 }),
	}
	for _, dtype := range dtypes {
		for _, fraction := range []float64{0.1, 0.001} {
			for _, dora := range []bool{false, true} {
				base, u := sample(dtype, fraction, dora)
				t.Run(fmt.Sprintf("%s/update=%v/dora=%v", dtype, fraction, dora), func(t *testing.T) {
					for _, right := range []starter{startMerger, wrongKernel(func([]float32) {})} {
						if err := writeAndVerify(t.Context(), add(base, dtype, right, u), nil); err != nil {
							t.Fatalf("the right merge failed: %v", err)
						}
					}
					for name, fault := range faults {
						wantFailure(t, name, writeAndVerify(t.Context(), add(base, dtype, fault, u), nil))
					}
					wantFailure(t, "one stored bit", writeAndVerify(t.Context(), Add(base, dtype, u), func(p []byte) { p[1000] ^= 1 }))
					wantFailure(t, "never computed", Add(base, dtype, u).Verify(t.Context(), base))
				})
			}
		}
	}
}

func wantFailure(t *testing.T, fault string, err error) {
	t.Helper()
	if problem, ok := errors.AsType[*diag.Diagnostic](err); !ok || problem.Code != "verification-failed" {
		t.Errorf("%s: got %v, want a failed verification", fault, err)
	}
}

func TestVerificationFailsOnAWrongMagnitude(t *testing.T) {
	for _, dtype := range dtypes {
		base, u := sample(dtype, 0.01, true)
		for _, factor := range []float32{1.00001, -1} {
			fault := misled(func(o *operands) { o.magnitude[9] *= factor })
			wantFailure(t, fmt.Sprint(dtype, factor), writeAndVerify(t.Context(), add(base, dtype, fault, u), nil))
		}
	}
}

func TestVerificationFailsOnTruncation(t *testing.T) {
	base, u := sample(tensor.BF16, 0.1, false)
	truncate := tampered(func(b block, _ kernel.Format) {
		for i := range b.base {
			bits := math.Float32bits(b.base[i] + b.delta[i])
			b.merged[2*i], b.merged[2*i+1] = byte(bits>>16), byte(bits>>24)
		}
	})
	wantFailure(t, "truncation", writeAndVerify(t.Context(), add(base, tensor.BF16, truncate, u), nil))
}

func TestARightMergeAlwaysVerifies(t *testing.T) {
	ctx := t.Context()
	fixture.Property(t, 300, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "seed"), 0))
		size := func(name string) float64 {
			return rapid.SampledFrom([]float64{0.02, 1, 1e-6, 1e-22, 1e-40, 0, 300}).Draw(t, name)
		}
		in, out, rank := rapid.Int64Range(1, 700).Draw(t, "in"), rapid.Int64Range(1, 70).Draw(t, "out"), rapid.Int64Range(1, 40).Draw(t, "rank")
		dtype := rapid.SampledFrom(dtypes)
		u := Update{
			A: normal(random, dtype.Draw(t, "a"), size("a"), rank, in), B: normal(random, dtype.Draw(t, "b"), size("b"), out, rank),
			Scale: rapid.Float64Range(-64, 64).Draw(t, "scale"), Transposed: rapid.Bool().Draw(t, "transposed"),
		}
		shape, deviation := []int64{out, in}, size("base")
		if u.Transposed {
			slices.Reverse(shape)
		}
		if rapid.Bool().Draw(t, "dora") {
			u.Magnitude, deviation = normal(random, tensor.F32, 1, out), 1
		}
		base := normal(random, dtype.Draw(t, "base"), deviation, shape...)
		if err := writeAndVerify(ctx, Add(base, dtype.Draw(t, "output"), u), nil); err != nil {
			t.Fatal(err)
		}
	})
}

// Equal factors make every rounding error point the same way, and opposite ones cancel.
func TestRegularFactorsVerify(t *testing.T) {
	const rank, columns = 64, 9000
	for _, sign := range []float32{1, -1} {
		b := slices.Repeat([]float32{0.1, 0.1 * sign}, 130*rank/2)
		u := Update{A: encode(tensor.F32, slices.Repeat([]float32{0.7}, rank*columns), rank, columns), B: encode(tensor.F32, b, 130, rank), Scale: 1.0 / 3}
		if err := writeAndVerify(t.Context(), Add(tensor.Zeros(tensor.F32, tensor.Shape{130, columns}), tensor.F32, u), nil); err != nil {
			t.Error(err)
		}
	}
}

func TestEffect(t *testing.T) {
	nan, inf := float32(math.NaN()), float32(math.Inf(1))
	u := Update{A: encode(tensor.F32, []float32{0x1p-12, 0.5, 0, 40000, 1, 1}, 1, 6), B: encode(tensor.F32, []float32{1}, 1, 1), Scale: 1}
	w := Add(encode(tensor.F16, []float32{1, 2, 3, 40000, nan, inf}, 1, 6), tensor.F16, u)
	if err := writeAndVerify(t.Context(), w, nil); err != nil {
		t.Fatal(err)
	}
	if got, want := w.Effect(), (Effect{Moved: 2, Unchanged: 1, Base: 14, Update: 0.25 + 0x1p-24, Error: 0x1p-24}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

// PyTorch leaves 78% of a bfloat16 weight unchanged by an update of 0.1%.
func TestBFloat16LosesASmallUpdate(t *testing.T) {
	base, u := sample(tensor.BF16, 0.001, false)
	for dtype, want := range map[tensor.DType]float64{tensor.BF16: 0.78, tensor.F32: 0} {
		w := Add(base, dtype, u)
		if err := writeAndVerify(t.Context(), w, nil); err != nil {
			t.Fatal(err)
		}
		if got := float64(w.Effect().Unchanged) / float64(w.Effect().Moved); math.Abs(got-want) > 0.02 {
			t.Errorf("%s: %.3f unchanged, want %v", dtype, got, want)
		}
	}
}

func TestDoRARefusesAFeatureWithoutLength(t *testing.T) {
	one := encode(tensor.F32, []float32{1}, 1, 1)
	_, err := read(t.Context(), Add(one, tensor.F32, Update{A: one, B: one, Magnitude: one, Scale: -1}).Tensor)
	if problem, ok := errors.AsType[*diag.Diagnostic](err); !ok || problem.Code != "lora-dora-norm" {
		t.Errorf("got %v", err)
	}
}

func TestNormIsThatOfTheProduct(t *testing.T) {
	_, u := sample(tensor.F32, 0.1, false)
	_, squares, err := Add(tensor.Zeros(tensor.F32, tensor.Shape{side, side}), tensor.F32, u).Sums(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	if got, err := u.Norm(t.Context()); err != nil || math.Abs(u.Scale*got/math.Sqrt(squares)-1) > 1e-6 {
		t.Errorf("got %v (%v), want %v", got, err, math.Sqrt(squares))
	}
}

func TestAWrongMeanFailsItsCheck(t *testing.T) {
	_, first := sample(tensor.F32, 0.1, false)
	second := Update{A: first.B.Transposed(), B: first.A.Transposed(), Scale: first.Scale}
	joined := Update{A: tensor.Concat(0, first.A, second.A), B: tensor.Concat(1, first.B, second.B), Scale: first.Scale / 2}
	if err := joined.CheckIsMean(t.Context(), []Update{first, second}); err != nil {
		t.Error(err)
	}
	joined.Scale *= 1.01
	wantFailure(t, "another scale", joined.CheckIsMean(t.Context(), []Update{first, second}))
	wantFailure(t, "one of the two", first.CheckIsMean(t.Context(), []Update{first, second}))
}

func BenchmarkMerge(b *testing.B) {
	random := rand.New(rand.NewPCG(1, 2))
	u := Update{A: normal(random, tensor.F32, 0.02, 16, 2048), B: normal(random, tensor.F32, 0.02, 2048, 16), Scale: 2}
	w := Add(normal(random, tensor.BF16, 0.02, 2048, 2048), tensor.BF16, u)
	b.SetBytes(w.Size())
	for b.Loop() {
		if err := tensor.Stream(b.Context(), 1, func(int64, [][]byte) error { return nil }, w.Tensor); err != nil {
			b.Fatal(err)
		}
	}
}
