package lora

import (
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/option"
)

var (
	alphaOverridden = diag.Template{
		Code: "lora-alpha-overridden", Severity: diag.Warning,
		Message: "Alpha %s is used in place of %s, %s.",
		Fix:     "Leave it out to get the model as it was trained.",
	}
	alphaUncertain = diag.Template{
		Code: "lora-alpha-uncertain", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "Several keys of alpha_pattern match %s. The first was taken, as PEFT does on loading. " +
			"But PEFT sorts the keys on saving, so training may have used another.",
		Fix: "Put the keys in the order that the training script had them.",
	}
	alphaIsRank = diag.Template{
		Code: "lora-alpha-assumed", Severity: diag.Info, Basis: diag.NotChecked,
		Message:  "The file records no alpha, so the scale is 1, as when %s loads it.",
		Fix:      "If the run had an alpha other than its rank, give that (--alpha).",
		Question: diag.Ask(option.Alpha),
	}
	strengthPartial = diag.Template{
		Code: "lora-strength", Severity: diag.Warning,
		Message: "The strength scales B·A only. DoRA's magnitudes, and tensors that the adapter holds whole, apply in full.",
	}
)

// scale finds each module's scale, and says where it is not the one that the files record.
func (j *job) scale(ctx context.Context, a *selection, modules []*adapter.Module) error {
	for _, config := range a.configs {
		if config.Exists() && j.RSLoRA && !config.On("use_rslora") {
			err := diag.Errorf("bad-option", "Leave out --rslora, or the config.",
				"%s says that the adapter does not use rsLoRA", config.Source())
			return diag.Asking(err, diag.Ask(option.RSLoRA))
		}
	}
	scaling := adapter.Scaling{Configs: a.configs, Alpha: j.Alpha, RSLoRA: j.RSLoRA}
	if err := a.dialect.Scale(tensor.WithoutProgress(ctx), modules, scaling); err != nil || j.Alpha == nil {
		return err
	}
	for _, m := range modules {
		own, what := a.configs[m.Component].DefaultAlpha(), "the config's lora_alpha"
		if m.Stored != nil {
			own, what = m.Stored, "the file's"
		}
		if own != nil && *own != *j.Alpha {
			j.note(alphaOverridden, number(*j.Alpha), what, number(*own))
			break
		}
	}
	return nil
}

// scaled returns a module's scale at the user's strength, and derives it as far as it is known.
func (j *job) scaled(m *adapter.Module) (scale *float64, formula string) {
	strength, times, root := 1.0, "", ""
	if j.Strength != nil && *j.Strength != 1 {
		strength, times = *j.Strength, number(*j.Strength)+" × "
	}
	if m.RSLoRA {
		root = "√"
	}
	rule := times + "alpha / " + root + "r"
	switch {
	case m.Rank == 0:
		return nil, ""
	case m.Scale == nil:
		return nil, fmt.Sprintf("%s = %s? / %s%d", rule, times, root, m.Rank)
	}
	scale = finite(strength * *m.Scale)
	return scale, fmt.Sprintf("%s = %s%s / %s%d = %s", rule, times, number(*m.Alpha), root, m.Rank, number(strength**m.Scale))
}

func (a *selection) needsAlpha() bool {
	if !a.dialect.Pipeline {
		return len(a.modules) > 0 && a.config.DefaultAlpha() == nil
	}
	return slices.ContainsFunc(a.modules, func(m *module) bool { return m.Rank > 0 && m.Scale == nil })
}

// noteScales says what is in doubt about the scales. A guess matters more once it is written.
func (j *job) noteScales(a *selection, guess diag.Severity) {
	var uncertain []string
	for _, m := range a.modules {
		if m.scaled.Uncertain {
			uncertain = append(uncertain, m.Name)
		}
	}
	j.noteAll(alphaUncertain, uncertain)
	if slices.ContainsFunc(a.modules, func(m *module) bool { return m.scaled.Assumed }) {
		t := alphaIsRank
		t.Severity = guess
		j.note(t, a.dialect.Name)
	}
	isDoRA := func(m *module) bool { return m.DoRA }
	if j.Strength != nil && *j.Strength != 1 && (slices.ContainsFunc(a.modules, isDoRA) || len(a.companions()) > 0) {
		j.note(strengthPartial)
	}
}
