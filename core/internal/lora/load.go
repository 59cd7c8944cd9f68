package lora

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

var (
	nothingMatched = diag.Template{
		Code: "lora-no-match", Severity: diag.Error,
		Message: "None of the adapter's LoRA tensors has a place in %s, so loading it has no effect.",
		Fix:     "Load needs a state that has the LoRA layers already. To put an adapter into a plain model, merge it.",
	}
	wrongShapes = diag.Template{
		Code: "lora-mismatched", Severity: diag.Error,
		Message: "Shapes differ: %s.",
		Fix:     "Build the model with the adapter's ranks, on the same base.",
	}
	missingKeys = diag.Template{
		Code: "lora-missing", Severity: diag.Warning,
		Message: "The adapter lacks these, which keep their values: %s.",
	}
	unexpectedKeys = diag.Template{
		Code: "lora-unexpected", Severity: diag.Warning,
		Message: "The model has no place for these: %s.",
	}
	alphaElsewhere = diag.Template{
		Code: "lora-alpha-elsewhere", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "A state does not record alpha, so the model that loads the result has to be built with the adapter's.",
	}
)

// Load plans to write a full state with an adapter's values in it.
func Load(ctx context.Context, model, source *checkpoint.Checkpoint, options Options) (Result, error) {
	options.Strength = nil
	return run(options, func(j *job) error {
		into, err := j.open(model, j.Select)
		if err != nil {
			return err
		}
		from, err := j.open(source, "")
		if err != nil {
			return err
		}
		l, err := j.pair(ctx, into, from)
		if err != nil {
			return err
		}
		taken := slices.Concat(l.from.lora, l.from.companions())
		if err := j.examine(ctx, l.from, taken, failOnNone); err != nil || len(l.from.lora) == 0 {
			return err
		}
		loaded := l.match(taken, j.Rename)
		j.Report.Match, j.Report.NeedsAlpha = &loaded.Match, false
		if loaded.lora == 0 && len(loaded.Mismatched) == 0 {
			loaded.Rename = l.proposeRename(taken)
		}
		j.judge(loaded, into)
		if j.fault() != nil {
			return nil
		}
		j.Plan, err = export.New(l.recipe(loaded), option.Options{})
		return err
	})
}

func (j *job) judge(loaded *loading, into *state) {
	j.noteAll(wrongShapes, loaded.misfits)
	if loaded.lora+len(loaded.misfits) == 0 {
		r := nothingMatched
		if loaded.Rename != nil {
			r.Fix, r.Question = loaded.Rename.proposal(), loaded.Rename.question()
		} else if into.role != RoleNone {
			// Every key is missing or unexpected, and those fail only when strict.
			r.Severity = diag.Warning
			r.Fix = "Check that the two belong together. If only the adapter's name differs, say which to load into (--adapter)."
			r.Question = diag.Ask(option.Adapter, into.adapters...)
		}
		j.note(r, into.Name)
	}
	missing, unexpected := missingKeys, unexpectedKeys
	if j.Strict {
		missing.Severity, unexpected.Severity = diag.Error, diag.Error
	}
	j.noteAll(missing, loaded.Missing)
	j.noteAll(unexpected, loaded.Unexpected)
	if j.fault() == nil && loaded.lora > 0 {
		j.note(alphaElsewhere)
	}
	j.Report.Summary = fmt.Sprintf("Matched %s of the adapter's %s: %s missing, %s unexpected, %s of a wrong shape.", human.Int(loaded.Matched),
		human.Count(loaded.Total, "tensor"), human.Int(len(loaded.Missing)), human.Int(len(loaded.Unexpected)), human.Int(len(loaded.Mismatched)))
}

// loadedTitle claims no more than was matched.
func loadedTitle(m Match) string {
	switch m.Matched {
	case 0:
		return "An unchanged copy of the state, with nothing of the adapter in it"
	case m.Total:
		return "The full state with the adapter loaded"
	}
	return fmt.Sprintf("The full state with %s of the adapter's %s loaded", human.Int(m.Matched), human.Count(m.Total, "tensor"))
}

func (l *loader) recipe(loaded *loading) export.Recipe {
	// In the model, a base weight that is loaded also changes those tied to it.
	tied := map[any]*tensor.Tensor{}
	for i, value := range loaded.values {
		if place := l.into.entries[i]; place.key.Part == adapter.Frozen {
			tied[place.Identity()] = value
		}
	}
	recipe := export.Recipe{
		Title: loadedTitle(loaded.Match), SourceBytes: l.into.Size() + l.from.Size(),
		Snippet: "from safetensors.torch import load_file\n\n# model is the model with its LoRA layers in place\n" +
			`model.load_state_dict(load_file("OUTPUT/model.safetensors"))`,
	}
	var changed, kept []tensor.Named
	for i, e := range l.into.entries {
		if value := cmp.Or(loaded.values[i], tied[e.Identity()]); value != nil {
			e.Tensor = value
			changed = append(changed, e.Named)
		} else {
			kept = append(kept, e.Named)
		}
		recipe.Params = append(recipe.Params, model.Param{Name: e.Name, Source: e.Tensor})
	}
	recipe.Changes = append([]model.Change{
		model.NewChange(model.Changed, "the adapter", "The adapter's values replace the state's, in the state's dtype.", changed),
		model.NewChange(model.Kept, "the rest", "The rest of the state is unchanged.", kept),
	}, l.into.leftOut(l.into.entries)...)
	return recipe
}
