// Package convert plans the conversion of a checkpoint: to a folder that transformers loads where the
// files say what model it is, and otherwise to safetensors with the names and bytes that it has.
package convert

import (
	"context"
	"fmt"
	"iter"
	"regexp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Options are the user's choices, each named as its flag is. The zero value is every default.
type Options = option.Options

// Plan says what converting the checkpoint would write. The findings hold beside an error too.
func Plan(ctx context.Context, c *checkpoint.Checkpoint, o Options) (*export.Plan, []diag.Diagnostic, error) {
	m, err := model.Stored(c, o)
	if err != nil {
		return nil, nil, err
	}
	return planStored(ctx, m, o)
}

// PlanAverage is [Plan] for the mean of checkpoints, which come oldest first.
func PlanAverage(ctx context.Context, checkpoints iter.Seq2[*checkpoint.Checkpoint, error], o Options) (*export.Plan, []diag.Diagnostic, error) {
	m, err := model.Average(ctx, func(yield func(*model.Model, error) bool) {
		for c, err := range checkpoints {
			var stored *model.Model
			if err == nil {
				if stored, err = model.Stored(c, o); err != nil {
					err = fmt.Errorf("in %s, %w", c.Name, err)
				}
			}
			if !yield(stored, err) {
				return
			}
		}
	}, o)
	if err != nil {
		return nil, nil, err
	}
	return planStored(ctx, m, o)
}

func planStored(ctx context.Context, m *model.Model, o Options) (*export.Plan, []diag.Diagnostic, error) {
	m, err := m.Rename(o.Rename)
	if err != nil {
		return nil, nil, err
	}
	if !o.Plain {
		if m, err = m.Resolve(ctx, o); err != nil {
			return nil, nil, orPlain(err)
		}
	}
	if err := explainUnresolved(m, o); err != nil {
		return nil, m.Findings, orPlain(err)
	}
	if !m.Converted {
		leaveOutSettings(m)
		notePartSelected(m, o)
		noteSharedPrefix(m, o)
	}
	plan, findings, err := export.For(m, o)
	if err == nil {
		// Whoever salvages expects gaps, and whoever keeps a whole model's stored names knows that they are not its config's.
		plan.MayMisfit = o.Strict == nil && (o.Salvage || o.Plain && isWhole(ctx, m.Base(), o))
	}
	return plan, findings, err
}

func isWhole(ctx context.Context, c *checkpoint.Checkpoint, o Options) bool {
	o.Plain = false
	m, err := model.Resolve(ctx, c, o)
	return err == nil && m.Fit().IsWhole()
}

// IsGPT2 reports whether weights are in the layout of some trainer's GPT-2.
func IsGPT2(c *checkpoint.Checkpoint, weights *checkpoint.Weights) bool {
	layout := model.LayoutOf(c, weights)
	return layout != nil && layout.IsGPT2()
}

// orPlain adds the way out of a refusal to take weights for a known model.
func orPlain(err error) error {
	refusal := diag.Of(err)
	if refusal.Question != nil || refusal.Code == "" {
		return err
	}
	refusal.Fix += " Or export it unchanged (--plain)."
	return new(refusal.Ask(option.Plain))
}

// explainUnresolved says why weights that resemble a known model keep their layout, or refuses to leave it at that.
func explainUnresolved(m *model.Model, o Options) error {
	if m.Unresolved == nil || o.To != "" || m.Fit().Verdict == diag.DoesNotFit { // The format or the fit says why.
		return nil
	}
	note := diag.FromError(diag.Warning, "", m.Unresolved)
	if model.IsLookAlike(m.Unresolved) {
		if note.Code != "not-gpt2" {
			note.Severity = diag.Info
		}
		note.Message += " It is exported unchanged."
		m.Note(note)
		return nil
	}
	layout := m.Layout()
	hasAnswered := o.NHead != 0 || o.RopeTheta != 0 || o.RopeFactor != 0 || o.NormEps != 0
	if hasAnswered || layout.IsGPT2() {
		return m.Unresolved
	}
	note.Code = "transformers-possible"
	note.Message = "This is a " + layout.Kind() + ". It keeps its own names and layout, which transformers does not load. " + note.Message
	m.Note(note)
	return nil
}

// notePartSelected warns where the fit has no proof that the rest is missed.
func notePartSelected(m *model.Model, o Options) {
	c := m.Base()
	isWholeStateDict := o.Select == "" || len(m.Weights.Other) == 0 || slices.Contains(c.Candidates(), m.Weights.Path) || c.Part(o.Select) != nil
	isForLibrary := m.Config.ModelType() != "" || m.Config.IsForDiffusers()
	if !isWholeStateDict && isForLibrary && m.Fit().Verdict == diag.FitNotChecked {
		m.Note(diag.Warnf("config-not-checked", "Load it with the class of that part: transformers fills missing weights with random values.",
			"config.json is carried over, but only a part of the state dict is selected.").At("config.json").By(diag.NotChecked))
	}
}

// noteSharedPrefix points out what may be the attribute of a module that trained the network. No file can tell.
func noteSharedPrefix(m *model.Model, o Options) {
	prefix := m.SharedPrefix()
	if prefix == "" || m.Config.Exists() || o.Rename != "" || !plainPrefix.MatchString(prefix) || adapter.MayBeLoRA(m.Params[0].Name) {
		return
	}
	m.Note(diag.Infof("shared-prefix", "If your network's own names do not, remove it (--rename "+prefix+"=).",
		"Every name starts with %q.", prefix).Ask(option.Rename, prefix+"="))
}

// plainPrefix keeps a proposal safe to paste into a shell.
var plainPrefix = regexp.MustCompile(`^[\w.-]{1,200}$`)

// leaveOutSettings names what the weights' file holds beside tensors. No config carries it,
// and the model may not load without it: Whisper is built from its dims.
func leaveOutSettings(m *model.Model) {
	const mostKeys = 50
	main := m.Base().Main
	if main == nil || tree.IsModule(main.Root) {
		return
	}
	withTensors := map[string]bool{}
	for _, t := range m.Base().Tensors() {
		key, _, _ := strings.Cut(t.Name, ".")
		withTensors[key] = true
	}
	var names, groups, values []string
	for key, value := range main.Root.Children() {
		name := human.Clip(key.String(), 100)
		first, _, _ := strings.Cut(name, ".")
		if !value.IsSet() || value.Kind() == tree.Tensor || withTensors[first] {
			continue
		}
		if len(names) < mostKeys {
			names = append(names, name)
		}
		if fields := fieldsOf(value); len(fields) > 0 {
			groups = append(groups, name+" ("+human.List(fields, 4)+")")
		} else {
			values = append(values, name)
		}
	}
	if len(names) > 0 {
		m.Changes = append(m.Changes, model.Change{
			Kind: model.LeftOut, Subject: "settings", Names: names,
			Text: "Settings and other values that safetensors has no place for: " + human.List(slices.Concat(groups, values), 12) + ".",
		})
	}
}

func fieldsOf(value tree.Node) (fields []string) {
	if value.Kind() != tree.Dict && value.Kind() != tree.Object {
		return nil
	}
	for key := range value.Children() {
		fields = append(fields, key.String())
	}
	return fields
}
