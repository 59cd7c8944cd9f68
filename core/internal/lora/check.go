package lora

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Check looks for the faults of an adapter, or of all the adapters in a full
// state, and measures their updates. Base may be nil.
func Check(ctx context.Context, source, base *checkpoint.Checkpoint, options option.Options) (Result, error) {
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
		bound, m, err := j.baseToCheck(ctx, a, base)
		if err != nil {
			return err
		}
		// A saved head that is NaN spoils the model as surely as a factor does.
		if err := j.examine(ctx, a, a.tensors(), failOnAny); err != nil || len(a.lora) == 0 {
			return err
		}
		j.count(a.lora)
		if j.Report.NeedsAlpha {
			j.note(diag.Infof("lora-alpha-unknown", a.fixAlpha(), "Alpha is not in the tensors, so the scale is unknown.").
				By(diag.NotChecked).Ask(option.Alpha))
		}
		j.noteScales(a, diag.Info)
		j.checkLoading(a)
		j.noteOutside(bound, diag.Info)
		j.tryMerge(ctx, bound, m, base != nil)
		if m != nil {
			if err := j.relate(ctx, bound, m); err != nil {
				return err
			}
		}
		j.show(a)
		j.summariseCheck(a)
		return ctx.Err()
	})
}

func (a *selection) fixAlpha() string {
	if a.dialect == adapter.PEFT {
		return "Add the run's adapter_config.json, or give alpha (--alpha)."
	}
	return "Give the run's alpha (--alpha)."
}

// baseToCheck returns the base that was given, or else a full state's own, or else nil, with the part of the adapter that is for it.
func (j *job) baseToCheck(ctx context.Context, a *selection, base *checkpoint.Checkpoint) (bound *selection, m *model.Model, err error) {
	s := a.state
	if base != nil {
		if s, err = j.open(base, ""); err != nil {
			return nil, nil, err
		}
	} else if a.role != RoleFull {
		return a, nil, nil
	}
	if m, err = s.baseModel(); err != nil {
		return nil, nil, err
	}
	a.findResized(m.Config)
	bound, err = j.bind(ctx, a, m)
	return bound, m, err
}

// tryMerge says what a merge would find. The base may be nil.
func (j *job) tryMerge(ctx context.Context, a *selection, base *model.Model, baseGiven bool) {
	if a.dialect.MergeWith != "" {
		j.note(diag.Infof("lora-dialect", a.dialect.MergeWith,
			"This is an adapter of %s. Checked: that the factors pair up, are finite and are not zero. "+
				"Not checked: that it fits a base, or a config's ranks and targets. depickle does not merge it.", a.dialect.Name).By(diag.NotChecked))
		return
	}
	err := cmp.Or(a.mergeable(), a.refuseAlteredBase())
	if baseGiven && (a.name != "" || len(a.adapters) < 2) {
		am, unfit := j.fit(ctx, base, a)
		if unfit == nil {
			unfit = j.checkPreconditions(ctx, am, a)
		}
		err = cmp.Or(err, unfit)
	}
	if diag.CodeOf(err) != "" {
		refusal := diag.Of(err)
		warning := diag.Warnf("lora-unmergeable", refusal.Fix, "A merge would be refused: %s.", refusal.Message)
		warning.Question = refusal.Question
		j.note(warning)
	}
}

// relate sets each update against its base weight, where there is one.
func (j *job) relate(ctx context.Context, a *selection, base *model.Model) error {
	am := newAdaptedModel(base, j.Rename)
	var modules []*module
	var weights []*tensor.Tensor
	var size int64
	for _, m := range a.modules {
		if s := am.weightOf(m); m.norm != nil && s != nil && s.base.DType().IsFloat() && s.base.Elements() == m.weightShape().Elements() {
			modules, weights, size = append(modules, m), append(weights, s.base), size+s.base.Size()
		}
	}
	tensor.StartStage(ctx, "Measuring the base", size)
	return tensor.Each(ctx, weights, func(ctx context.Context, i int) error {
		_, squares, err := weights[i].Sums(ctx)
		modules[i].relative = finite(*modules[i].norm / math.Sqrt(squares))
		return about(modules[i].Name, err)
	})
}

func (j *job) summariseCheck(a *selection) {
	verdict := "No fault found"
	switch {
	case j.isFaulty():
		verdict = "The adapter is faulty"
	case j.Report.NoEffect:
		verdict = "The update is zero, so it has no effect"
	case j.has(diag.Warning):
		verdict = "Readable and finite, but see the warnings"
	}
	j.Report.Summary = verdict + ": " + j.describeSize(a, "LoRA tensor") + "."
}

func (j *job) describeSize(a *selection, noun string) string {
	return fmt.Sprintf("%s with %s, in %s",
		human.Count(j.Report.Count, noun), human.Count(j.Report.Elements, "element"), human.Count(len(a.modules), "module"))
}

// examine makes the checks that every job makes, and scans and counts the given tensors.
func (j *job) examine(ctx context.Context, a *selection, taken []adapter.Tensor, failOn strictness) error {
	if len(a.lora) == 0 {
		instead, question := a.insteadOfLoRA()
		none := diag.Faultf("lora-none", "Give the adapter, or a state saved before the adapter was merged.", "%s has no LoRA tensors%s.", a.Name, instead)
		none.Question, j.Report.Summary = question, "There is no LoRA adapter here."
		j.note(none)
		return nil
	}
	j.count(taken)
	if err := j.scan(ctx, taken); err != nil {
		return err
	}
	j.findFaults(a, failOn)
	if err := j.measure(ctx, a); err != nil {
		return err
	}
	j.show(a)
	return nil
}

func (j *job) count(entries []adapter.Tensor) {
	j.Report.Count, j.Report.Elements = len(entries), 0
	for _, e := range entries {
		j.Report.Elements += e.Elements()
	}
}

// scan looks for NaN and Inf.
func (j *job) scan(ctx context.Context, entries []adapter.Tensor) error {
	tensors, nans, infs, size := make([]*tensor.Tensor, len(entries)), make([]int64, len(entries)), make([]int64, len(entries)), int64(0)
	for i, e := range entries {
		tensors[i], size = e.Tensor, size+e.Size()
	}
	tensor.StartStage(ctx, "Checking the adapter", size)
	err := tensor.Each(ctx, tensors, func(ctx context.Context, i int) (err error) {
		nans[i], infs[i], err = tensors[i].CountNonFinite(ctx)
		return about(entries[i].Name, err)
	})
	for i, e := range entries {
		if nans[i] > 0 {
			j.Report.Bad[e.Name] = "nan"
		} else if infs[i] > 0 {
			j.Report.Bad[e.Name] = "inf"
		}
	}
	bad := nameList(slices.Sorted(maps.Keys(j.Report.Bad)))
	j.noteIfAny(bad, diag.Faultf("lora-non-finite", "Training diverged. Go back to an earlier checkpoint.", "There is NaN or Inf in %s.", bad))
	return err
}

// measure finds the norm of each update, holding one module's factors at a time.
func (j *job) measure(ctx context.Context, a *selection) error {
	var size int64
	modules := lists.Where(a.modules, func(m *module) bool { return m.isSound() || m.hasFault(stacked) })
	for _, m := range modules {
		size += m.A.Size() + m.B.Size()
	}
	tensor.StartStage(ctx, "Measuring the update", size)
	var zero nameList
	for _, m := range modules {
		norm, err := m.unscaledNorm(ctx)
		if err != nil {
			return about(m.Name, err)
		}
		tensor.AddProgress(ctx, m.A.Size()+m.B.Size())
		if m.norm = finite(math.Abs(m.update().Scale) * norm); norm == 0 {
			zero = append(zero, m.Name)
		}
	}
	if len(zero) > 0 && len(zero) == len(modules) {
		j.note(diag.Warnf("lora-untrained", "Check that the optimizer was given the LoRA parameters, and that the file was saved after training.",
			"Every update is zero, as it is before the first step: the adapter was never trained."))
	} else {
		j.noteIfAny(zero, diag.Warnf("lora-partly-untrained", "Check that gradients reach these modules.", "The update is zero in %s.", zero))
	}
	off := a.modulesWith(func(m *module) bool { return m.Alpha != nil && *m.Alpha == 0 })
	j.noteIfAny(off, diag.Warnf("lora-alpha-zero", "Set the alpha that the adapter was trained with.",
		"Alpha is 0, which switches the update off, in %s.", off))
	j.Report.NoEffect = len(a.modules) > 0 && !slices.ContainsFunc(a.modules, func(m *module) bool { return m.norm == nil || *m.norm > 0 })
	return nil
}

// unscaledNorm returns the norm of B·A. For a fused layer's factors it is 0 if one of them is, and otherwise NaN, for unknown.
func (m *module) unscaledNorm(ctx context.Context) (norm float64, err error) {
	switch {
	case m.Kind == adapter.Experts:
		var cache factorCache
		for expert := range m.Stacked {
			own, err := m.ofExpert(&cache, expert, false, 0, m.B.Shape()[0]).Norm(ctx)
			if err != nil {
				return 0, err
			}
			norm = math.Hypot(norm, own)
		}
		return norm, nil
	case m.Stacked > 1:
		for _, factor := range []*tensor.Tensor{m.A, m.B} {
			if _, squares, err := factor.Sums(tensor.WithoutProgress(ctx)); err != nil || squares == 0 {
				return 0, err
			}
		}
		return math.NaN(), nil
	}
	return m.update().Norm(ctx)
}
