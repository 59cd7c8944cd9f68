package lora

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

var (
	alphaUnknown = diag.Template{
		Code: "lora-alpha-unknown", Severity: diag.Info, Basis: diag.NotChecked,
		Message:  "Alpha is not in the tensors, so the scale is unknown.",
		Fix:      "Add the run's adapter_config.json, or give alpha (--alpha).",
		Question: diag.Ask(option.Alpha),
	}
	checkedAlone = diag.Template{
		Code: "lora-dialect", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "This is an adapter of %s. Checked: that the factors pair up, are finite and are not zero. " +
			"Not checked: that it fits a base, or a config's ranks and targets. depickle does not merge it.",
	}
	unmergeable = diag.Template{
		Code: "lora-unmergeable", Severity: diag.Warning,
		Message: "A merge would be refused: %s.",
	}
)

// Check looks for the faults of an adapter, or of all the adapters in a full
// state, and measures their updates. Base may be nil.
func Check(ctx context.Context, source, base *checkpoint.Checkpoint, options Options) (Result, error) {
	return run(options, func(j *job) error {
		s, err := j.open(source, j.Select)
		if err != nil {
			return err
		}
		name, err := j.pick(s)
		if err != nil {
			return err
		}
		a, err := j.readAdapter(ctx, s, name)
		if err != nil {
			return err
		}
		bound := a
		if base != nil {
			if s, err = j.open(base, ""); err != nil {
				return err
			}
			bound, err = j.bind(ctx, a, s)
			if err != nil {
				return err
			}
		}
		// A saved head that is NaN spoils the model as surely as a factor does.
		if err := j.examine(ctx, a, slices.Concat(a.lora, a.companions()), failOnAny); err != nil || len(a.lora) == 0 {
			return err
		}
		j.count(a.lora)
		if j.Report.NeedsAlpha && a.dialect == adapter.PEFT {
			j.note(alphaUnknown)
		} else if j.Report.NeedsAlpha {
			j.note(alphaUnknown.WithFix("Give the run's alpha (--alpha)."))
		}
		j.noteScales(a, diag.Info)
		j.checkLoading(a)
		j.noteOutside(bound, diag.Info)
		if a.dialect.MergeWith != "" {
			j.note(checkedAlone.WithFix(a.dialect.MergeWith), a.dialect.Name)
		} else {
			j.warnOfRefusal(cmp.Or(bound.mergeable(a.role == RoleFull && base == nil), a.refuseLayers()))
		}
		if err := j.relate(ctx, bound, s); err != nil {
			return err
		}
		j.show(a)
		j.summariseCheck(a)
		return nil
	})
}

func (j *job) warnOfRefusal(err error) {
	if problem, ok := errors.AsType[*diag.Diagnostic](err); ok {
		warning := unmergeable.WithFix(problem.Fix)
		if questions := diag.Questions(err, nil); len(questions) > 0 {
			warning.Question = &questions[0]
		}
		j.note(warning, problem.Message)
	}
}

// relate sets each update against its base weight, where there is one.
func (j *job) relate(ctx context.Context, a *selection, s *state) error {
	var rename *Rename
	if s != a.state {
		rename = j.Rename
		if a.dialect.MergeWith == "" && (a.name != "" || len(a.adapters) < 2) {
			_, err := j.fitWhole(ctx, s, a)
			j.warnOfRefusal(cmp.Or(refuseQuantized(s), err))
		}
	} else if a.role != RoleFull {
		return ctx.Err()
	}
	m, err := newModel(s)
	if err != nil {
		return err
	}
	var modules []*module
	var weights []*tensor.Tensor
	var size int64
	for _, module := range a.modules {
		slot := m.find(rename, m.weightName(module, rename))
		measured := module.product && module.Norm != nil
		if measured && slot != nil && slot.base.DType().IsFloat() && slot.base.Elements() == module.weightShape().Elements() {
			modules, weights, size = append(modules, module), append(weights, slot.base), size+slot.base.Size()
		}
	}
	tensor.StartStage(ctx, "Measuring the base", size)
	return tensor.Each(ctx, weights, func(ctx context.Context, i int) error {
		_, squares, err := weights[i].Sums(ctx)
		modules[i].Relative = finite(*modules[i].Norm / math.Sqrt(squares))
		return about(modules[i].Name, err)
	})
}

func (j *job) summariseCheck(a *selection) {
	verdict := "No fault found"
	switch {
	case j.fault() != nil:
		verdict = "The adapter is faulty"
	case len(a.modules) > 0 && !slices.ContainsFunc(a.modules, func(m *module) bool { return m.Norm == nil || *m.Norm > 0 }):
		verdict = "The update is zero, so it has no effect"
	case slices.ContainsFunc(j.Findings, func(f diag.Diagnostic) bool { return f.Severity == diag.Warning }):
		verdict = "Readable and finite, but see the warnings"
	}
	j.Report.Summary = fmt.Sprintf("%s: %s with %s, in %s.", verdict,
		human.Count(j.Report.Count, "LoRA tensor"), human.Count(j.Report.Elements, "element"), human.Count(len(a.modules), "module"))
}
