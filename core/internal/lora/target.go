package lora

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A target is a tensor that a merge computes.
type target struct {
	slot *slot
	*Weight
	wide bool // it is written as float64
}

// entry returns the target as it is written and verified.
func (t target) entry() model.Param {
	values, verify := t.Tensor, t.Verify
	if t.wide {
		values, verify = cast(t.Tensor, tensor.F64), t.verifyWide
	}
	return model.Param{Name: t.slot.name, Source: values, Compute: func(tensor.DType) (*tensor.Tensor, model.Verify) { return values, verify }}
}

// verifyWide also shows that nothing hides in the bits that float32 lacks.
func (t target) verifyWide(ctx context.Context, stored *tensor.Tensor) error {
	narrow := stored.Cast(tensor.F32)
	exact, err := stored.Equal(tensor.WithoutProgress(ctx), cast(narrow, tensor.F64))
	if err != nil {
		return err
	}
	if !exact {
		return export.Failure("the values read back are not those that were computed in float32")
	}
	return t.Verify(ctx, narrow)
}

func newTarget(s *slot, transposed bool, dtype tensor.DType) (target, error) {
	start := s.start()
	switch {
	case start.Err() != nil:
		return target{}, about(s.name, start.Err())
	case !start.DType().IsFloat() || !s.base.DType().IsFloat():
		return target{}, diag.Errorf("lora-quantized", fixQuantized, "the base is quantized: %s is %s", s.name, s.base.DType().Torch())
	case start.DType() == tensor.F64:
		start = start.Cast(tensor.F32)
	}
	dtype, u := cmp.Or(dtype, s.base.DType()), s.module.update()
	wide := dtype == tensor.F64
	if wide {
		dtype = tensor.F32
	}
	u.Transposed = transposed
	if !s.isBias {
		return target{s, u.Apply(start, dtype), wide}, nil
	}
	// B's bias is an update of rank 1 to a weight of one row.
	row, bias := tensor.Shape{1, start.Elements()}, s.module.parts[adapter.BiasB]
	u.A, u.B = bias.Reinterpret(bias.DType(), row), tensor.FromBytes(tensor.BF16, tensor.Shape{1, 1}, []byte{0x80, 0x3F})
	weight := u.Apply(start.Reinterpret(start.DType(), row), dtype)
	weight.Tensor = weight.Reinterpret(dtype, start.Shape())
	return target{s, weight, wide}, nil
}

// noticeable is the rounding error, relative to the update, that earns a warning.
const noticeable = 0.1

// describeMerge returns the last step of verification. Every target has passed
// its own check by then, and what they measured goes into the report.
func (j *job) describeMerge(a *selection, targets []target) func(context.Context) (model.Check, error) {
	return func(context.Context) (model.Check, error) {
		var findings []diag.Diagnostic
		var total Effect
		var overflowed []string
		for _, t := range targets {
			effect := t.Effect()
			total.Add(effect)
			if effect.Overflowed > 0 {
				overflowed = append(overflowed, t.slot.name)
			}
			if m := t.slot.module; !t.slot.isBias && m.Norm != nil {
				m.Relative = finite(*m.Norm / math.Sqrt(effect.Base))
			}
		}
		j.show(a)
		narrowest := slices.MinFunc(targets, func(x, y target) int { return cmp.Compare(x.DType().Bits(), y.DType().Bits()) }).DType()
		j.Report.Rounding = describeRounding(total, narrowest)
		if j.Report.Rounding.Error > noticeable && narrowest != tensor.F32 {
			findings = append(findings, diag.Diagnostic{
				Severity: diag.Warning, Code: "lora-rounding", Fix: "Merge to float32 (--dtype f32) to keep it, or keep the adapter separate.",
				Question: diag.Ask(option.DType, "f32"),
				Message: fmt.Sprintf("Much of the update is too small for %s: the rounding error is %s of it.",
					narrowest.Torch(), percent(j.Report.Rounding.Error)),
			})
		}
		if len(overflowed) > 0 {
			findings = append(findings, diag.Diagnostic{
				Severity: diag.Warning, Code: "lora-overflow", Fix: "Merge to bf16 or f32, and check alpha.",
				Message: fmt.Sprintf("%s overflowed to Inf, in %s.", human.Count(total.Overflowed, "merged value"), human.List(overflowed, 3)),
			})
		}
		return model.Check{Findings: findings, Title: "Each target changed by its update", Detail: human.Count(len(targets), "target") +
			" checked without the merge kernel: every row of the update against B·(A·x) for a random x in float64, and every element against" +
			" base + update to half a unit in the last place. What was read back has the checksum of those values."}, nil
	}
}

func describeRounding(e Effect, dtype tensor.DType) *Rounding {
	r := &Rounding{Elements: e.Moved, Unchanged: e.Unchanged, Summary: "The update is zero, so the targets equal the base."}
	if e.Moved > 0 && e.Update > 0 {
		r.Error = min(math.Sqrt(e.Error/e.Update), math.MaxFloat32)
		r.Summary = fmt.Sprintf("The update is %s of the weights. Rounding to %s left %s of their elements unchanged, and its error is %s of the update.",
			percent(math.Sqrt(e.Update/e.Base)), dtype.Torch(), percent(float64(e.Unchanged)/float64(e.Moved)), percent(r.Error))
	}
	return r
}

func percent(fraction float64) string {
	switch value := 100 * fraction; {
	case value > 0 && value < 0.001:
		return "under 0.001%"
	case value >= 99:
		return fmt.Sprintf("%.1f%%", value)
	default:
		return fmt.Sprintf("%.2g%%", value)
	}
}
