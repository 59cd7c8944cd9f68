// Package core runs depickle's jobs. The page and the command line call these
// functions and render the [Report] that each returns.
//
// List files with [source.Open], open them with [checkpoint.Open], and pass the
// checkpoint to a job. Nothing in a file is executed, and memory does not grow with
// the model. Jobs that write come in two steps: a Plan function says what would be
// written, and [Write] writes and verifies it.
package core

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/compare"
	"depickle/core/internal/export"
	"depickle/core/internal/ghost"
	"depickle/core/internal/lora"
	"depickle/core/internal/resume"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A Status is how a job ended. It is also the command line's exit status.
type Status int

// The statuses.
const (
	Done     Status = 0
	AnswerNo Status = 1 // the check ran, and the answer is no
	Failed   Status = 2 // the job could not be done; Report.Error says why
)

// A Report is the outcome of any job. Each fills in its own sections.
type Report struct {
	Schema    int               `json:"schema"`
	Job       string            `json:"job"`
	Status    Status            `json:"status"`
	Error     string            `json:"error,omitempty"`      // the cause and what to do
	ErrorCode string            `json:"error_code,omitempty"` // stable, unlike the wording
	Findings  []diag.Diagnostic `json:"findings"`             // the most serious first
	// Questions are the options that the remedies of the error and the findings ask for.
	Questions []diag.Question `json:"questions,omitempty"`

	Summary  *Summary      `json:"summary,omitempty"`
	Settings []Setting     `json:"settings,omitempty"`
	Tensors  []TensorInfo  `json:"tensors,omitzero"`
	Globals  []diag.Global `json:"globals,omitzero"`

	// Fit says whether the model is whole: the one that was inspected, or the one that the plan writes.
	Fit          *diag.Fit      `json:"fit,omitempty"`
	Plan         *export.Plan   `json:"plan,omitempty"`
	Verification *export.Result `json:"verification,omitempty"`

	Ghost   *ghost.Report   `json:"ghost,omitempty"`
	Resume  *resume.Report  `json:"resume,omitempty"`
	Compare *compare.Report `json:"compare,omitempty"`
	LoRA    *lora.Report    `json:"lora,omitempty"`

	// Runs lists the checkpoints that a job on a run's folder chose from.
	Runs    []*Run       `json:"runs,omitempty"`
	Check   *CheckReport `json:"check,omitempty"`
	Ranking *Ranking     `json:"ranking,omitempty"`

	Model *ModelFacts `json:"model,omitempty"`
	Run   *Generation `json:"run,omitempty"`
	Score *Score      `json:"score,omitempty"`

	inputs []*checkpoint.Checkpoint
	cause  error // what Error spells
	// afterWrite completes the report with what only writing shows.
	afterWrite func(*Report)
}

// Failure returns the report of a job that could not start.
func Failure(job string, err error) *Report {
	return run(context.Background(), job, nil, func(context.Context, *Report) error { return err })
}

// Progress says how many bytes of a job's current stage are done.
type Progress = tensor.Progress

// WithProgress returns a context whose jobs report to listen. It is called once
// per chunk, one call at a time, and has to be quick.
func WithProgress(ctx context.Context, listen func(Progress)) context.Context {
	return tensor.WithProgress(ctx, listen)
}

// run gives every job the same frame: the findings of its inputs, and an error in place of a panic.
func run(ctx context.Context, job string, inputs []*checkpoint.Checkpoint, do func(context.Context, *Report) error) *Report {
	inputs = lists.Where(inputs, func(c *checkpoint.Checkpoint) bool { return c != nil })
	r := &Report{Schema: 1, Job: job, Findings: findingsOf(inputs), inputs: inputs}
	err := withoutPanic(func() error { return do(ctx, r) })
	r.fail(err)
	r.Findings = sortFindings(append(r.Findings, findingsOf(r.inputs)...)) // Reading their tensors may have added some.
	r.Questions = diag.Questions(err, r.Findings)
	return r
}

func findingsOf(inputs []*checkpoint.Checkpoint) (findings []diag.Diagnostic) {
	for _, c := range inputs {
		findings = append(findings, c.Findings()...)
	}
	return findings
}

func withoutPanic(do func() error) (err error) {
	defer func() {
		if recovered := recover(); recovered != nil {
			err = diag.Errorf("internal", "That is a fault in depickle. Please report it.", "the job stopped unexpectedly: %v", recovered)
		}
	}()
	return do()
}

func (r *Report) fail(err error) {
	if errors.Is(err, context.Canceled) {
		err = diag.Errorf("cancelled", "Nothing was kept.", "the job was cancelled")
	}
	if err != nil {
		r.Status, r.Error, r.ErrorCode, r.cause = Failed, diag.Sentence(err.Error()), diag.CodeOf(err), err
	}
}

// sortFindings puts the most serious findings first and drops repeats. A diverged model
// has a finding for every tensor, so only so many of one code are kept.
func sortFindings(findings []diag.Diagnostic) []diag.Diagnostic {
	const perCode = 200
	order := []diag.Severity{diag.Error, diag.Warning, diag.Info}
	kept, seen, counts := []diag.Diagnostic{}, map[diag.Diagnostic]bool{}, map[string]int{}
	var overflows []int
	for _, f := range findings {
		wording := f
		wording.Question = nil
		if seen[wording] {
			continue
		}
		seen[wording] = true
		if counts[f.Code]++; counts[f.Code] == perCode+1 {
			overflows = append(overflows, len(kept))
		}
		if counts[f.Code] <= perCode+1 {
			kept = append(kept, f)
		}
	}
	for _, i := range overflows {
		if f := &kept[i]; counts[f.Code] > perCode+1 {
			f.Path, f.Message = "", fmt.Sprintf("%s more findings of this kind are not listed.", human.Int(counts[f.Code]-perCode))
		}
	}
	slices.SortStableFunc(kept, func(a, b diag.Diagnostic) int {
		return slices.Index(order, a.Severity) - slices.Index(order, b.Severity)
	})
	return kept
}
