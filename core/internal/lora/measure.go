package lora

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

var (
	noLoRA = diag.Template{
		Code: "lora-none", Severity: diag.Error,
		Message: "%s has no LoRA tensors%s.",
		Fix:     "Give the adapter, or a state saved before the adapter was merged.",
	}
	nonFinite = diag.Template{
		Code: "lora-non-finite", Severity: diag.Error,
		Message: "There is NaN or Inf in %s.",
		Fix:     "Training diverged. Go back to an earlier checkpoint.",
	}
	untrained = diag.Template{
		Code: "lora-untrained", Severity: diag.Warning,
		Message: "Every update is zero, as it is before the first step: the adapter was never trained.",
		Fix:     "Check that the optimizer was given the LoRA parameters, and that the file was saved after training.",
	}
	partlyUntrained = diag.Template{
		Code: "lora-partly-untrained", Severity: diag.Warning,
		Message: "The update is zero in %s.",
		Fix:     "Check that gradients reach these modules.",
	}
	alphaZero = diag.Template{
		Code: "lora-alpha-zero", Severity: diag.Warning,
		Message: "Alpha is 0, which switches the update off, in %s.",
		Fix:     "Set the alpha that the adapter was trained with.",
	}
)

// examine makes the checks that every job makes, and scans and counts the given tensors.
func (j *job) examine(ctx context.Context, a *selection, taken []entry, failOn strictness) error {
	if len(a.lora) == 0 {
		instead, question := a.insteadOfLoRA()
		none := noLoRA
		none.Question = question
		j.note(none, a.Name, instead)
		j.Report.Summary = "There is no LoRA adapter here."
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

// insteadOfLoRA says what a checkpoint without LoRA tensors has that the user may have meant.
func (a *selection) insteadOfLoRA() (string, *diag.Question) {
	if method := a.otherMethod(a.config); method != "" {
		return ": it uses " + method, nil
	}
	for _, other := range a.weights.Other {
		if adapter.Parse(other.Name).Part.IsLoRA() {
			text := fmt.Sprintf(" in %q, but there is %s, which --select can reach", a.weights.Path, human.Clip(other.Name, 200))
			return text, diag.Ask(option.Select)
		}
	}
	return "", nil
}

func (j *job) count(entries []entry) {
	j.Report.Count, j.Report.Elements = len(entries), 0
	for _, e := range entries {
		j.Report.Elements += e.Elements()
	}
}

// scan looks for NaN and Inf.
func (j *job) scan(ctx context.Context, entries []entry) error {
	tensors, verdicts, size := make([]*tensor.Tensor, len(entries)), make([]string, len(entries)), int64(0)
	for i, e := range entries {
		tensors[i], size = e.Tensor, size+e.Size()
	}
	tensor.StartStage(ctx, "Checking the adapter", size)
	err := tensor.Each(ctx, tensors, func(ctx context.Context, i int) error {
		return about(entries[i].Name, tensor.Stream(ctx, 1, func(_ int64, chunks [][]byte) error {
			if nan, inf := tensors[i].DType().NonFinite(chunks[0]); nan > 0 {
				verdicts[i] = "nan"
			} else if inf > 0 && verdicts[i] == "" {
				verdicts[i] = "inf"
			}
			return nil
		}, tensors[i]))
	})
	if err != nil {
		return err
	}
	for i, verdict := range verdicts {
		if verdict != "" {
			j.Report.Bad[entries[i].Name] = verdict
		}
	}
	j.noteAll(nonFinite, slices.Sorted(maps.Keys(j.Report.Bad)))
	return nil
}

// measure finds the norm of each update, holding one module's factors at a time.
func (j *job) measure(ctx context.Context, a *selection) error {
	var size int64
	modules := lists.Where(a.modules, func(m *module) bool { return m.product || m.stacked })
	for _, m := range modules {
		size += m.a.Size() + m.b.Size()
	}
	tensor.StartStage(ctx, "Measuring the update", size)
	var zero, off []string
	for _, m := range modules {
		norm, err := m.unscaledNorm(ctx)
		if err != nil {
			return about(m.Name, err)
		}
		tensor.AddProgress(ctx, m.a.Size()+m.b.Size())
		m.Norm = finite(math.Abs(m.update().Scale) * norm)
		if norm == 0 {
			zero = append(zero, m.Name)
		}
		if m.Alpha != nil && *m.Alpha == 0 {
			off = append(off, m.Name)
		}
	}
	if len(zero) > 0 && len(zero) == len(modules) {
		j.note(untrained)
	} else {
		j.noteAll(partlyUntrained, zero)
	}
	j.noteAll(alphaZero, off)
	return nil
}

// unscaledNorm returns the norm of B·A. For stacked factors it is 0 if one of them is, and otherwise NaN, for unknown.
func (m *module) unscaledNorm(ctx context.Context) (float64, error) {
	if !m.stacked {
		return m.update().Norm(ctx)
	}
	for _, factor := range []*tensor.Tensor{m.a, m.b} {
		if _, squares, err := factor.Sums(tensor.WithoutProgress(ctx)); err != nil || squares == 0 {
			return 0, err
		}
	}
	return math.NaN(), nil
}

// show puts the modules, as far as they are known, into the report.
func (j *job) show(a *selection) {
	j.Report.Modules = make([]Module, len(a.modules))
	for i, m := range a.modules {
		j.Report.Modules[i] = m.Module
	}
	j.Report.Scale, j.Report.HeatMap = describeScales(j.Report.Modules), heatMap(j.Report.Modules)
}

func describeScales(modules []Module) string {
	least, most, formulas := math.Inf(1), math.Inf(-1), map[string]bool{}
	for _, m := range modules {
		if m.Scale == nil {
			return ""
		}
		least, most, formulas[m.Formula] = min(least, *m.Scale), max(most, *m.Scale), true
	}
	switch {
	case len(formulas) == 0:
		return ""
	case len(formulas) == 1:
		return modules[0].Formula
	case least == most:
		return number(least) + " in every module"
	}
	return fmt.Sprintf("from %s to %s, by module", number(least), number(most))
}

// finite returns nil for a value that JSON cannot hold.
func finite(value float64) *float64 {
	if !diag.Number(value).Finite() {
		return nil
	}
	return &value
}

// about puts a tensor's name before an error.
func about(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", human.Clip(name, 200), err)
}
