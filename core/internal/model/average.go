package model

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strings"
	"sync"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Average returns the mean of models whose tensors pair up. They come oldest first, and all that is
// not a floating-point tensor is the latest's. Of the others it keeps only the lazy tensors.
func Average(ctx context.Context, models iter.Seq2[*Model, error], o option.Options) (*Model, error) {
	a := averager{options: o, parts: map[string][]*tensor.Tensor{}}
	for m, err := range models {
		if err == nil {
			err = a.add(ctx, m)
		}
		if err != nil {
			return nil, err
		}
	}
	if len(a.names) < 2 {
		return nil, diag.Errorf("too-few-checkpoints", "Give a run's folder, or two or more checkpoints.", "there is only one checkpoint, and nothing to average it with")
	}
	return a.mean(), nil
}

type averager struct {
	options option.Options
	latest  *Model
	names   []string                    // of the checkpoints
	parts   map[string][]*tensor.Tensor // by parameter, one from each checkpoint
	faults  []diag.Diagnostic
	bytes   int64

	config   hf.Config // the last that there was
	configOf string
}

func (a *averager) add(ctx context.Context, m *Model) error {
	name := sourceName(m)
	if m.IsQuantized() {
		return diag.Errorf("quantized", "Average the checkpoints from before it was quantized.", "%s is quantized, and its packed values have no mean", name)
	}
	tensors := m.Tensors()
	if a.latest != nil {
		if unpaired := unpaired(a.latest.Tensors(), tensors); len(unpaired) > 0 {
			err := diag.Errorf("unpaired-tensors", "Only checkpoints of one model can be averaged. If each holds several, select one (--select).",
				"the tensors of %s and %s do not pair up: %s", sourceName(a.latest), name, human.List(unpaired, 5))
			return diag.Asking(err, diag.Ask(option.Select))
		}
		for _, f := range a.latest.Findings {
			if f.Severity == diag.Error {
				a.faults = append(a.faults, f.At(sourceName(a.latest)))
			}
		}
	}
	for _, t := range tensors {
		if dtype := t.DType(); !dtype.IsFloat() && !isWhole(dtype) {
			err := diag.Errorf("bad-dtype", "Select a part of the model without it (--select).", "%s is %s, which cannot be averaged", human.Clip(t.Name, 200), dtype.Torch())
			return diag.Asking(err, diag.Ask(option.Select))
		}
		a.parts[t.Name] = append(a.parts[t.Name], t.Tensor)
	}
	a.latest, a.names, a.bytes = m, append(a.names, name), a.bytes+m.SourceBytes
	return a.compareConfig(ctx, m)
}

// compareConfig holds what a model's files say of it, wherever its trainer keeps that, against the last config that there was.
func (a *averager) compareConfig(ctx context.Context, stored *Model) error {
	name := sourceName(stored)
	m, err := stored.Resolve(ctx, a.options)
	if err != nil && !a.options.Plain {
		return fmt.Errorf("in %s, %w", name, err)
	}
	if m = cmp.Or(m, stored); !m.Config.Exists() {
		return nil
	}
	earlier, earlierName := a.config, a.configOf
	a.config, a.configOf = hf.NewConfig(AsJSON(m.Config.Node)), name
	if !earlier.Exists() {
		return nil
	}
	if keys := earlier.Differences(a.config); len(keys) > 0 {
		a.faults = append(a.faults, diag.Faultf("config-mismatch", "Only checkpoints of one model can be averaged. Leave out those of the other.",
			"%s and %s are different models, although their tensors pair up: their configs differ in %s.", earlierName, name, human.List(keys, 5)))
	}
	return nil
}

// sourceName is that of the model's folder, or of its file if it has no folder to itself.
func sourceName(m *Model) string {
	if c := m.Base(); c.Main != nil && len(c.Main.Files) == 1 && len(c.Files) == 0 {
		return c.Main.Files[0].Name
	}
	return m.Base().Name
}

func isWhole(dtype tensor.DType) bool {
	return dtype == tensor.Bool || strings.HasPrefix(string(dtype), "I") || strings.HasPrefix(string(dtype), "U")
}

// unpaired names each tensor that has no counterpart of its shape and kind, and says why.
func unpaired(first, second []tensor.Named) (names []string) {
	waiting := make(map[string]*tensor.Tensor, len(first))
	for _, t := range first {
		waiting[t.Name] = t.Tensor
	}
	for _, t := range second {
		switch other := waiting[t.Name]; {
		case other == nil:
			names = append(names, t.Name+" (only in the second)")
		case !slices.Equal(other.Shape(), t.Shape()) || other.DType().IsFloat() != t.DType().IsFloat():
			names = append(names, fmt.Sprintf("%s (%s %s and %s %s)", t.Name, other.DType(), other.Shape(), t.DType(), t.Shape()))
		}
		delete(waiting, t.Name)
	}
	for _, t := range first {
		if waiting[t.Name] != nil {
			names = append(names, t.Name+" (only in the first)")
		}
	}
	return names
}

func (a *averager) mean() *Model {
	m := a.latest.Clone()
	m.Title, m.Result, m.SourceBytes = "The mean of "+human.Count(len(a.names), "checkpoint"), "A correct average", a.bytes
	m.Note(a.faults...)
	var averaged, kept []tensor.Named
	tensors := m.Tensors()
	originals := tensor.Originals(tensors)
	for i, t := range tensors {
		switch original := originals[i]; {
		case !t.DType().IsFloat():
			kept = append(kept, t)
			continue
		case original != i && slices.EqualFunc(a.parts[t.Name], a.parts[tensors[original].Name], isSameView):
			m.Params[i] = m.Params[original] // What is tied in every checkpoint stays so.
			m.Params[i].Name = t.Name
		default:
			m.Params[i] = MeanOf(t.Name, a.parts[t.Name], a.names)
		}
		averaged = append(averaged, t)
	}
	m.Change(Changed, "the mean", fmt.Sprintf("Each floating-point tensor is the mean of those of %s: %s.",
		human.Count(len(a.names), "checkpoint"), human.List(a.names, 12)), averaged)
	m.Change(Kept, "integers", "Integers, such as counters, are those of "+a.names[len(a.names)-1]+".", kept)
	check := Check{Title: "The mean", Detail: fmt.Sprintf("Every element of %s was compared with a fresh sum over the %s, by other code than averaged them.",
		human.Count(len(averaged), "tensor"), human.Count(len(a.names), "checkpoint"))}
	m.Checks = append(m.Checks, func(context.Context) (Check, error) { return check, nil })
	return m
}

func isSameView(a, b *tensor.Tensor) bool { return a.Identity() == b.Identity() }

// MeanOf returns the mean of the versions of a tensor, which are from the checkpoints of these names.
func MeanOf(name string, parts []*tensor.Tensor, checkpoints []string) Param {
	own := sync.OnceValue(func() *tensor.Tensor { return tensor.Mean(parts, "") })
	verify := func(ctx context.Context, stored *tensor.Tensor) error {
		finite, err := tensor.CheckMean(ctx, stored, parts)
		if err == nil && finite {
			return nil
		}
		// One checkpoint ruins the mean of all, so it is named.
		for i, part := range parts {
			nan, inf, alone := part.CountNonFinite(tensor.WithoutProgress(ctx))
			if alone != nil {
				return fmt.Errorf("in %s, %w", checkpoints[i], alone)
			}
			if train.HasDiverged(name, nan, inf) {
				return diag.Errorf("non-finite", "Leave that checkpoint out. `depickle check` shows which are sound.", "it holds NaN or Inf in %s", checkpoints[i])
			}
		}
		return err
	}
	return Param{Name: name, Source: parts[len(parts)-1], Compute: func(dtype tensor.DType) (*tensor.Tensor, Verify) {
		if dtype == "" {
			return own(), verify
		}
		return tensor.Mean(parts, dtype), verify
	}}
}
