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
	"math"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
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

// pick returns the chosen adapter's name, or "" if there is no choice yet or no name.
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
	return j.Report.Adapter, nil
}

// pickOne also refuses to go on while there are several adapters and no choice.
func (j *job) pickOne(s *state) (string, error) {
	if name, err := j.pick(s); err != nil || name != "" || len(s.adapters) < 2 {
		return name, err
	}
	j.Report.NeedsAdapter = true
	err := diag.Errorf("lora-adapter", "Pick one (--adapter).",
		"%s holds %s: %s", s.Name, human.Count(len(s.adapters), "adapter"), human.List(s.adapters, 10))
	return "", diag.Asking(err, diag.Ask(option.Adapter, s.adapters...))
}

// openOne opens a checkpoint's only adapter, or the chosen one.
func (j *job) openOne(ctx context.Context, c *checkpoint.Checkpoint, path string) (*selection, error) {
	s, err := j.open(c, path)
	if err != nil {
		return nil, err
	}
	name, err := j.pickOne(s)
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
