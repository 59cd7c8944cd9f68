// Package lora checks, extracts, loads, averages and merges LoRA adapters as PEFT defines them.
// It also checks and merges those of kohya and diffusers, and checks those of torchtune and litgpt.
//
// [Identify] reads headers only, and [Check] answers a question. [Apply] makes a model of a base and an adapter.
// [Extract], [Load], [Average] and [Merge] build plans, which package export writes and verifies.
package lora

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A Result is what a job found. It comes back even with an error.
type Result struct {
	Report   *Report
	Findings []diag.Diagnostic
	// Plan is what the job would write. It is nil if the adapter is faulty or does not fit.
	Plan *export.Plan
}

// A job collects its result on the way.
type job struct {
	option.Options
	Result
	takesAll bool // of a state's adapters, if the user has picked none
}

func run(options option.Options, do func(*job) error) (Result, error) {
	j := &job{Options: options, Result: Result{Report: &Report{Adapters: []string{}, Bad: map[string]string{}, Modules: []Module{}}}}
	err := j.validate()
	if err == nil {
		err = do(j)
	}
	if j.Report.OK = err == nil && !j.isFaulty(); j.Plan != nil {
		j.Report.OK = !j.Plan.IsRefused()
	}
	if j.isFaulty() && j.Report.Summary == "" {
		j.Report.Summary = "The adapter is faulty, so nothing is written."
	}
	return j.Result, err
}

func (j *job) validate() error {
	const code, mostStrength = "bad-option", 1e6
	switch {
	case j.Alpha != nil && !diag.Number(*j.Alpha).Finite():
		return diag.Errorf(code, "Give the lora_alpha of the training run, such as 16.", "alpha cannot be %v", *j.Alpha)
	case !(math.Abs(j.strength()) <= mostStrength):
		return diag.Errorf(code, "Give a number near 1, such as 0.8.", "the strength cannot be %v", *j.Strength)
	case j.Iteration != nil && j.Names == namesPEFT:
		return diag.Errorf(code, "Leave out the iteration, or keep the names.",
			"PEFT reads only adapter_model.safetensors, so the name cannot hold an iteration")
	}
	return nil
}

func (j *job) strength() float64 { return *cmp.Or(j.Strength, new(1.0)) }

func (j *job) note(findings ...diag.Diagnostic) { j.Findings = append(j.Findings, findings...) }

// noteIfAny adds a finding about some names, unless there are none.
func (j *job) noteIfAny(names nameList, finding diag.Diagnostic) {
	if len(names) > 0 {
		j.note(finding)
	}
}

// A nameList prints as its first few names.
type nameList []string

func (l nameList) String() string { return human.List(l, 3) }

func (j *job) has(severity diag.Severity) bool {
	return slices.ContainsFunc(j.Findings, func(f diag.Diagnostic) bool { return f.Severity == severity })
}

func (j *job) isFaulty() bool { return j.has(diag.Error) }

// open reads a checkpoint's state and passes on what choosing its weights found.
func (j *job) open(c *checkpoint.Checkpoint, path string) (*state, error) {
	s, err := readState(c, path)
	if err == nil {
		j.note(s.weights.Findings...)
		if j.IsStrict() { // The report lists them in any case.
			j.note(s.weights.Faults...)
		}
		j.Report.Inputs = append(j.Report.Inputs, s.input())
	}
	return s, err
}

// pick returns the chosen adapter's name, or "" if it has none or all are taken.
func (j *job) pick(s *state) (string, error) {
	const code, fix = "lora-adapter", "Pick one of them (--adapter)."
	j.Report.Adapters = s.adapters
	switch components := s.components(); {
	case slices.Contains(components, j.Adapter):
	case j.Adapter != "" && len(components) > 0:
		err := diag.Errorf(code, fix, "%s has no part for %q, only for %s", s.Name, j.Adapter, human.List(components, 10))
		return "", diag.Asking(err, diag.Ask(option.Adapter, components...))
	case j.Adapter != "" && len(s.adapters) > 0 && !slices.Contains(s.adapters, j.Adapter):
		j.Report.NeedsAdapter = true
		err := diag.Errorf(code, fix, "%s has no adapter called %q, only %s", s.Name, j.Adapter, human.List(s.adapters, 10))
		return "", diag.Asking(err, diag.Ask(option.Adapter, s.adapters...))
	case j.Adapter != "" && j.Adapter != "default" && len(s.adapters) == 0 && s.role != RoleNone:
		return "", diag.Errorf(code, "PEFT saves each further adapter in a folder of its name: give that folder.",
			"the tensors of %s carry no adapter name, so %q cannot be picked", s.Name, j.Adapter)
	case len(s.adapters) == 1:
		j.Report.Adapter = s.adapters[0]
	case len(s.adapters) > 1:
		j.Report.Adapter = j.Adapter
	}
	if j.Report.Adapter == "" && len(s.adapters) > 1 && !j.takesAll {
		j.Report.NeedsAdapter = true
		err := diag.Errorf(code, "Pick one (--adapter).", "%s holds %s: %s", s.Name, human.Count(len(s.adapters), "adapter"), human.List(s.adapters, 10))
		return "", diag.Asking(err, diag.Ask(option.Adapter, s.adapters...))
	}
	return j.Report.Adapter, nil
}

// openAdapter opens the adapter of a checkpoint that [job.pick] gives.
func (j *job) openAdapter(ctx context.Context, c *checkpoint.Checkpoint, path string) (*selection, error) {
	s, err := j.open(c, path)
	if err != nil {
		return nil, err
	}
	name, err := j.pick(s)
	if err != nil {
		return nil, err
	}
	return j.readAdapter(ctx, s, name)
}

// splitLeaf cuts a dotted name before its last step.
func splitLeaf(name string) (parent, leaf string) {
	dot := strings.LastIndexByte(name, '.')
	return name[:max(dot, 0)], name[dot+1:]
}

func join(parent, leaf string) string { return strings.TrimPrefix(parent+"."+leaf, ".") }

func inLayer(name string) bool { return tensor.PlaceOf(name).Exists() }

// about puts a tensor's name before an error.
func about(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", human.Clip(name, 200), err)
}

// readEach is a stage of a job, in which read is called for each of the tensors.
func readEach(ctx context.Context, stage string, all []tensor.Named, read func(ctx context.Context, i int) error) error {
	tensors, size := make([]*tensor.Tensor, len(all)), int64(0)
	for i, t := range all {
		tensors[i], size = t.Tensor, size+t.Size()
	}
	tensor.StartStage(ctx, stage, size)
	return tensor.Each(ctx, tensors, func(ctx context.Context, i int) error { return about(all[i].Name, read(ctx, i)) })
}

// A selection is the chosen adapter among a state's, or all of them if none was chosen.
type selection struct {
	*state
	name      string
	configs   map[string]adapter.Config
	config    adapter.Config // the only one, or that of the component
	ownBase   bool           // it goes into the model of its own state
	bound     bool           // to one model of a pipeline, the component
	component string
	lora      []entry
	foreign   nameList // those of its LoRA tensors whose meaning is unknown
	modules   []*module
	resized   nameList // the tensors of a full state whose vocabulary is not the base's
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
	for _, config := range a.configs {
		if config.Exists() && j.RSLoRA && !config.On("use_rslora") {
			err := diag.Errorf("bad-option", "Leave out --rslora, or the config.", "%s says that the adapter does not use rsLoRA", config.Source())
			return nil, diag.Asking(err, diag.Ask(option.RSLoRA))
		}
	}
	a.config = a.configs[""].WithAlpha(j.Alpha)
	a.lora = lists.Where(s.entries, func(e entry) bool { return e.Key.Part.IsLoRA() && a.owns(e.Key) })
	a.foreign = namesOf(lists.Where(a.lora, func(e entry) bool { return e.Key.Part == adapter.Foreign }))
	duplicates := a.gatherModules()
	a.sortModules()
	if err := j.scale(ctx, a); err != nil {
		return nil, err
	}
	j.noteIfAny(duplicates, diag.Faultf("lora-duplicate", "Save the adapter again from one model.",
		"Two tensors claim the same place in a module: %s.", duplicates))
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

// nonLoRATensors returns what an adapter holds besides its LoRA tensors. From a full
// state they are chosen as PEFT's save_pretrained chooses them.
func (a *selection) nonLoRATensors() (found []entry) {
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
		changed := e.Key.Part == adapter.Tokens || a.config.TrainsBias(e.Key.Name, adapted[module]) || slices.Contains(a.resized, e.Key.Name)
		if a.role != RoleFull || changed && !saved[e.Key.Name] && a.isInside(e.Key) {
			found = append(found, e)
		}
	}
	return found
}

// tensors returns all that belongs to the adapter.
func (a *selection) tensors() []entry { return slices.Concat(a.lora, a.nonLoRATensors()) }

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
	uncertain := a.modulesWith(func(m *module) bool { return m.alphaUncertain })
	j.noteIfAny(uncertain, diag.Warnf("lora-alpha-uncertain", "Put the keys in the order that the training script had them.",
		"Several keys of alpha_pattern match %s. The first was taken, as PEFT does on loading. "+
			"But PEFT sorts the keys on saving, so training may have used another.", uncertain).By(diag.NotChecked))
	assumed := diag.Infof("lora-alpha-assumed", "If the run had an alpha other than its rank, give that (--alpha).",
		"The file records no alpha, so the scale is 1, as when %s loads it.", a.dialect.Name).By(diag.NotChecked).Ask(option.Alpha)
	assumed.Severity = guess
	j.noteIfAny(a.modulesWith(func(m *module) bool { return m.alphaAssumed }), assumed)
	if j.strength() != 1 && (slices.ContainsFunc(a.modules, func(m *module) bool { return m.DoRA }) || len(a.nonLoRATensors()) > 0) {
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
		if m.fault == grouped {
			return diag.Errorf("lora-grouped", "Keep the adapter separate; PEFT cannot merge it either.", "%s is a grouped convolution", m.Name)
		}
		if m.owner != m.Name && a.dialect == adapter.PEFT {
			return diag.Errorf("lora-nested", "Use PEFT itself for this adapter.",
				"%s holds nested LoRA layers, as an nn.MultiheadAttention does, and PEFT's own arithmetic for those is irregular", m.owner)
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
