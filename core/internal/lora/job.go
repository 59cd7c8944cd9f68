package lora

import (
	"math"
	"slices"

	"depickle/core/internal/export"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Result is what a job found. It comes back even with an error.
type Result struct {
	Report   *Report
	Findings []diag.Diagnostic
	// Plan is what Extract, Load or Merge would write. It is nil unless the report is OK.
	Plan *export.Plan
}

// A job collects its result on the way.
type job struct {
	Options
	Result
}

func run(options Options, do func(*job) error) (Result, error) {
	j := &job{Options: options, Result: Result{Report: &Report{Adapters: []string{}, Bad: map[string]string{}, Modules: []Module{}}}}
	err := options.validate()
	if err == nil {
		err = do(j)
	}
	fault := j.fault()
	j.Report.OK = err == nil && fault == nil
	if !j.Report.OK {
		j.Plan = nil
	}
	if fault != nil && j.Report.Summary == "" {
		j.Report.Summary = "The adapter is faulty, so nothing is written."
	}
	return j.Result, err
}

func (o Options) validate() error {
	const code, mostStrength = "bad-option", 1e6
	switch {
	case o.Alpha != nil && !diag.Number(*o.Alpha).Finite():
		return diag.Errorf(code, "Give the lora_alpha of the training run, such as 16.", "alpha cannot be %v", *o.Alpha)
	case o.Strength != nil && !(math.Abs(*o.Strength) <= mostStrength):
		return diag.Errorf(code, "Give a number near 1, such as 0.8.", "the strength cannot be %v", *o.Strength)
	case !slices.Contains([]Names{"", NamesKeep, NamesPEFT}, o.Names):
		return diag.Errorf(code, "Choose keep or peft.", "%q is no way of naming", o.Names)
	case !slices.Contains([]Layout{"", LayoutLinear, LayoutConv1D}, o.Layout):
		return diag.Errorf(code, "Choose linear or conv1d.", "%q is no layout", o.Layout)
	case o.DType != "" && !castable(o.DType):
		return diag.Errorf("bad-dtype", "Choose f32, f16 or bf16.", "tensors cannot be written as %s", o.DType)
	case o.Iteration != nil && *o.Iteration < 0:
		return diag.Errorf(code, "Give a number from 0 up.", "the iteration cannot be %d", *o.Iteration)
	case o.Iteration != nil && o.Names == NamesPEFT:
		return diag.Errorf(code, "Leave out the iteration, or keep the names.", "PEFT reads only adapter_model.safetensors, so the name cannot hold an iteration")
	}
	return nil
}

// fault returns the first finding that makes the answer no.
func (j *job) fault() *diag.Diagnostic {
	if i := slices.IndexFunc(j.Findings, func(f diag.Diagnostic) bool { return f.Severity == diag.Error }); i >= 0 {
		return &j.Findings[i]
	}
	return nil
}

func (j *job) note(r diag.Template, args ...any) {
	j.Findings = append(j.Findings, r.At("", args...))
}

// asking returns a template whose remedy asks for an option.
func asking(t diag.Template, name string, choices ...string) diag.Template {
	t.Question = diag.Ask(name, choices...)
	return t
}

// noteAll makes one finding for all the names that a remark applies to.
func (j *job) noteAll(r diag.Template, names []string) {
	if len(names) > 0 {
		j.note(r, human.List(names, 3))
	}
}
