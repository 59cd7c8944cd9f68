package lora

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A selection is the chosen adapter among a state's, or all of them if none was chosen.
type selection struct {
	*state
	name      string
	configs   map[string]adapter.Config
	config    adapter.Config // the only one, or that of the component
	ownBase   bool           // it goes into the model of its own state
	bound     bool           // to one model of a pipeline, the component
	component string
	lora      []adapter.Tensor
	foreign   nameList // those of its LoRA tensors whose meaning is unknown
	modules   []*module
	resized   map[string]bool // the tensors of a full state whose vocabulary is not the base's
}

// A module is a layer's LoRA tensors, with what was measured of them. Its Scale includes the user's strength.
type module struct {
	adapter.Module
	formula        string
	norm, relative *float64
}

// update returns the module's update, unscaled when the scale is unknown.
func (m *module) update() adapter.Update {
	return adapter.Update{
		A: m.A, B: m.B, Scale: *cmp.Or(m.Scale, new(1.0)), Magnitude: m.Parts[adapter.Magnitude], Transposed: m.Kind == adapter.Embedding,
	}
}

// readAdapter gathers an adapter's modules from the headers and the config.
func (j *job) readAdapter(ctx context.Context, s *state, name string) (a *selection, err error) {
	a = &selection{state: s, name: name}
	if a.configs, err = s.configs(); err != nil {
		return nil, err
	}
	if several := a.configs[""].Exists() && len(s.adapters) > 1; several && name == "" {
		a.configs = nil
		j.note(diag.Infof("lora-config-unused", "Pick its adapter (--adapter) to check the two against each other.",
			"adapter_config.json describes one adapter, and the state has %d.", len(s.adapters)).
			By(diag.NotChecked).Ask(option.Adapter, s.adapters...))
	} else if several {
		j.note(diag.Warnf("lora-config-assumed", "Make sure of that: each adapter has an alpha of its own.",
			"adapter_config.json does not name its adapter, and is taken to describe %q.", name).By(diag.NotChecked))
	}
	a.config = a.configs[""]
	if j.Alpha != nil {
		a.config = a.config.WithAlpha(*j.Alpha)
	}
	modules, duplicates := s.dialect.Modules(a.gatherTensors(), a.configs)
	if err := j.scale(ctx, a, modules); err != nil {
		return nil, err
	}
	j.noteIfAny(duplicates, diag.Faultf("lora-duplicate", "Save the adapter again from one model.",
		"Two tensors claim the same place in a module: %s.", nameList(duplicates)))
	j.Report.NeedsAlpha, j.Report.Base = a.needsAlpha(), a.config.BaseName()
	if len(a.lora) > 0 {
		j.Report.Dialect = s.dialect.Name
	}
	return a, nil
}

// owns reports whether a tensor that belongs to some adapter belongs to this one.
func (a *selection) owns(key adapter.Key) bool {
	return a.name == "" || key.Adapter == "" || key.Adapter == a.name
}

// gatherTensors sorts the adapter's LoRA tensors, and returns those that make up its modules.
func (a *selection) gatherTensors() (tensors []adapter.Tensor) {
	for _, e := range a.entries {
		if !e.Key.Part.IsLoRA() || !a.owns(e.Key) {
			continue
		}
		a.lora = append(a.lora, e)
		if e.Key.Part == adapter.Foreign {
			a.foreign = append(a.foreign, e.Name)
		} else if e.Key.Part != adapter.Training {
			e.Key.Adapter = cmp.Or(e.Key.Adapter, a.name)
			tensors = append(tensors, e)
		}
	}
	return tensors
}

// nonLoRATensors returns what an adapter holds besides its LoRA tensors. From a full
// state they are chosen as PEFT's save_pretrained chooses them.
func (a *selection) nonLoRATensors() (found []adapter.Tensor) {
	adapted, saved := map[string]bool{}, map[string]bool{}
	for _, m := range a.modules {
		adapted[m.Name] = true
	}
	for _, e := range a.entries {
		// With a resized embedding, PEFT's files also hold the copies that other adapters saved.
		ofOtherAdapter := len(a.adapters) == 0 && e.Key.Adapter != "" && a.config.Exists() && !a.config.Saves(e.Key.Name)
		if e.Key.Part == adapter.Saved && a.owns(e.Key) && !ofOtherAdapter {
			found, saved[e.Key.Name] = append(found, e), true
		}
	}
	for _, e := range a.entries {
		if e.Key.Part.IsLoRA() || e.Key.Part == adapter.Saved || !a.covers(e.Key) || !a.owns(e.Key) {
			continue
		}
		module, _ := splitLeaf(e.Key.Name)
		changed := e.Key.Part == adapter.Tokens || a.config.TrainsBias(e.Key.Name, adapted[module]) || a.resized[e.Key.Name]
		if a.role != RoleFull || changed && !saved[e.Key.Name] && a.isInside(e.Key) {
			found = append(found, e)
		}
	}
	return found
}

// tensors returns all that belongs to the adapter.
func (a *selection) tensors() []adapter.Tensor { return slices.Concat(a.lora, a.nonLoRATensors()) }

// scale gives the selection its modules, each with its scale at the user's strength and the formula for that.
func (j *job) scale(ctx context.Context, a *selection, modules []*adapter.Module) error {
	for _, config := range a.configs {
		if config.Exists() && j.RSLoRA && !config.On("use_rslora") {
			err := diag.Errorf("bad-option", "Leave out --rslora, or the config.", "%s says that the adapter does not use rsLoRA", config.Source())
			return diag.Asking(err, diag.Ask(option.RSLoRA))
		}
	}
	if err := a.dialect.Scale(tensor.WithoutProgress(ctx), modules, j.Alpha, j.RSLoRA); err != nil {
		return err
	}
	var overridden *float64
	for _, m := range modules {
		if own := cmp.Or(m.StoredAlpha, m.Config.DefaultAlpha()); own != nil && j.Alpha != nil && *own != *j.Alpha {
			overridden = cmp.Or(overridden, own)
		}
		if m.Scale != nil {
			m.Scale = finite(j.strength() * *m.Scale)
		}
		a.modules = append(a.modules, &module{Module: *m, formula: formula(m, j.strength())})
	}
	if overridden != nil {
		j.note(diag.Warnf("lora-alpha-overridden", "Leave it out to get the model as it was trained.",
			"Alpha %s is used in place of the adapter's own, %s.", number(*j.Alpha), number(*overridden)))
	}
	return nil
}

// formula derives a module's scale as far as it is known.
func formula(m *adapter.Module, strength float64) string {
	var times, root string
	if strength != 1 {
		times = number(strength) + " × "
	}
	if m.RSLoRA {
		root = "√"
	}
	rule := times + "alpha / " + root + "r"
	switch {
	case m.Rank == 0:
		return ""
	case m.Scale == nil:
		return fmt.Sprintf("%s = %s? / %s%d", rule, times, root, m.Rank)
	}
	return fmt.Sprintf("%s = %s%s / %s%d = %s", rule, times, number(*m.Alpha), root, m.Rank, number(*m.Scale))
}

func number(value float64) string { return strconv.FormatFloat(value, 'g', 6, 64) }

// finite returns nil for a value that JSON cannot hold.
func finite(value float64) *float64 {
	if !diag.Number(value).Finite() {
		return nil
	}
	return &value
}

// modulesWith names the modules for which something holds.
func (a *selection) modulesWith(holds func(*module) bool) (names nameList) {
	for _, m := range a.modules {
		if holds(m) {
			names = append(names, m.Name)
		}
	}
	return names
}

func (a *selection) needsAlpha() bool {
	if !a.dialect.Pipeline {
		return len(a.modules) > 0 && a.config.DefaultAlpha() == nil
	}
	return slices.ContainsFunc(a.modules, func(m *module) bool { return m.Rank > 0 && m.Scale == nil })
}

// noteScales says what is in doubt about the scales. A guess matters more once it is written.
func (j *job) noteScales(a *selection, guess diag.Severity) {
	uncertain := a.modulesWith(func(m *module) bool { return m.AlphaUncertain })
	j.noteIfAny(uncertain, diag.Warnf("lora-alpha-uncertain", "Put the keys in the order that the training script had them.",
		"Several keys of alpha_pattern match %s. The first was taken, as PEFT does on loading. "+
			"But PEFT sorts the keys on saving, so training may have used another.", uncertain).By(diag.NotChecked))
	assumed := diag.Infof("lora-alpha-assumed", "If the run had an alpha other than its rank, give that (--alpha).",
		"The file records no alpha, so the scale is 1, as when %s loads it.", a.dialect.Name).By(diag.NotChecked).Ask(option.Alpha)
	assumed.Severity = guess
	j.noteIfAny(a.modulesWith(func(m *module) bool { return m.AlphaAssumed }), assumed)
	if j.strength() != 1 && (slices.ContainsFunc(a.modules, (*module).IsDoRA) || len(a.nonLoRATensors()) > 0) {
		j.note(diag.Warnf("lora-strength", "",
			"The strength scales B·A only. DoRA's magnitudes, and tensors that the adapter holds whole, apply in full."))
	}
}

// noteAssumptions says what stands in for a missing config.
func (j *job) noteAssumptions(a *selection) {
	if a.config.Exists() || j.Report.NeedsAlpha || a.dialect != adapter.PEFT {
		return
	}
	scale, question := "alpha / r, not rsLoRA's (--rslora)", diag.Ask(option.RSLoRA)
	if j.RSLoRA {
		scale, question = "alpha / √r", nil
	}
	assumed := diag.Infof("lora-no-config", "Add the run's adapter_config.json if that is not so.",
		"Without adapter_config.json, every module is taken to have the same alpha and the scale %s, "+
			"on base weights that were not altered as by PiSSA.", scale).By(diag.NotChecked)
	assumed.Question = question
	j.note(assumed)
}

// otherMethod names the PEFT method that the adapter uses, unless that is LoRA.
func (a *selection) otherMethod() string { return cmp.Or(a.config.Method(), a.method) }

// understood refuses another method, several wrapped models in one state, and tensors of unknown meaning.
func (a *selection) understood() error {
	switch method := a.otherMethod(); {
	case method != "":
		fix := "Use PEFT itself for it."
		if a.dialect.Pipeline {
			fix = "Merge it with the library that trained it."
		}
		return diag.Errorf("lora-method", fix, "%s uses %s, and depickle implements LoRA and DoRA only", a.Name, method)
	case len(a.outers) > 1:
		err := diag.Errorf("lora-several-models", "Save each model's state_dict() by itself, or choose one with --select.",
			"%s holds the adapters of several models, under %q and %q", a.Name, a.outers[0], a.outers[1])
		return diag.Asking(err, diag.Ask(option.Select))
	case len(a.foreign) > 0:
		return diag.Errorf("lora-foreign", "Convert the adapter with the library that trained it.",
			"these are not named as a LoRA tensor is in any dialect that depickle knows, so their meaning is unknown: %s", a.foreign)
	}
	return nil
}

// mergeable refuses, by name, an adapter whose update we cannot compute.
func (a *selection) mergeable() error {
	if a.dialect.MergeWith != "" && a.otherMethod() == "" {
		return diag.Errorf("lora-foreign", a.dialect.MergeWith, "%s is an adapter of %s, which depickle checks and does not merge", a.Name, a.dialect.Name)
	}
	err := a.understood()
	for _, component := range slices.Sorted(maps.Keys(a.configs)) {
		if a.covers(adapter.Key{Component: component}) {
			err = cmp.Or(err, a.configs[component].Mergeable())
		}
	}
	if err != nil {
		return err
	}
	for _, m := range a.modules {
		if m.isGrouped() {
			return diag.Errorf("lora-grouped", "Keep the adapter separate; PEFT cannot merge it either.", "%s is a grouped convolution", m.Name)
		}
		if m.Owner != m.Name && a.dialect == adapter.PEFT {
			return diag.Errorf("lora-nested", "Use PEFT itself for this adapter.",
				"%s holds nested LoRA layers, as an nn.MultiheadAttention does, and PEFT's own arithmetic for those is irregular", m.Owner)
		}
	}
	return nil
}

// insteadOfLoRA says what a checkpoint without LoRA tensors has that the user may have meant.
func (a *selection) insteadOfLoRA() (string, *diag.Question) {
	if method := a.otherMethod(); method != "" {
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
