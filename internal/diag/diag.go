// Package diag holds what every report is made of: errors and findings that name
// their remedy, verdicts, and numbers that may be unknown.
package diag

import (
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Severity says how much a finding matters.
type Severity string

// The severities, from least to most serious.
const (
	Info    Severity = "info"
	Warning Severity = "warning"
	Error   Severity = "error"
)

// Basis says how a finding is known. The zero value is a fact read from the files.
type Basis string

// What a finding rests on when it is not a fact.
const (
	Heuristic  Basis = "heuristic"
	NotChecked Basis = "not-checked"
)

// A Diagnostic is a finding about a checkpoint and, as a pointer, an error that stops a job.
// Code is stable; the wording is not. Path and Message may quote a file, so they are text and never markup.
type Diagnostic struct {
	Severity Severity `json:"severity"`
	Code     string   `json:"code"`
	Path     string   `json:"path"`
	// Message is whole sentences in a finding. In an error it is a clause, so that callers can put a name before it.
	Message string `json:"message"`
	Fix     string `json:"fix"`
	Basis   Basis  `json:"basis,omitempty"`
	// Question is the option that Fix asks for, if it asks for one.
	Question *Question `json:"question,omitempty"`
	// Err is the error that this one restates.
	Err error `json:"-"`
}

// A Question is a remedy as a value, so that the page can offer its control without reading a sentence.
type Question struct {
	Option string `json:"option"` // the name of its flag, without the dashes
	// Choices are the values that make sense here, the likeliest first. A switch has
	// none, and neither has a number that could be any.
	Choices []string `json:"choices,omitempty"`
	// Next is a further question of the same remedy.
	Next *Question `json:"-"`
}

// Infof returns a finding that needs no action. The fix may be empty.
func Infof(code, fix, format string, args ...any) Diagnostic {
	return Diagnostic{Severity: Info, Code: code, Message: fmt.Sprintf(format, args...), Fix: fix}
}

// Warnf returns a finding that the user should look into.
func Warnf(code, fix, format string, args ...any) Diagnostic {
	return Diagnostic{Severity: Warning, Code: code, Message: fmt.Sprintf(format, args...), Fix: fix}
}

// Faultf returns a finding of the severity Error, after which the job goes on.
func Faultf(code, fix, format string, args ...any) Diagnostic {
	return Diagnostic{Severity: Error, Code: code, Message: fmt.Sprintf(format, args...), Fix: fix}
}

// At returns the finding as one about a tensor, key or file.
func (d Diagnostic) At(path string) Diagnostic {
	d.Path = path
	return d
}

// By returns the finding as one that rests on less than a fact.
func (d Diagnostic) By(basis Basis) Diagnostic {
	d.Basis = basis
	return d
}

// Ask returns the finding with the option that its fix asks for.
func (d Diagnostic) Ask(option string, choices ...string) Diagnostic {
	d.Question = Ask(option, choices...)
	return d
}

// Errorf returns an error whose cause is the formatted clause.
func Errorf(code, fix, format string, args ...any) error {
	return new(Faultf(code, fix, format, args...))
}

func (d *Diagnostic) Error() string { return strings.TrimSpace(d.Message + ". " + d.Fix) }

func (d *Diagnostic) Unwrap() error { return d.Err }

// Of returns the diagnostic in err's chain, with the names that callers put before its cause.
// An error that has none gets no code.
func Of(err error) Diagnostic {
	inner, ok := errors.AsType[*Diagnostic](err)
	if !ok {
		return Diagnostic{Severity: Error, Message: err.Error(), Err: err}
	}
	d := *inner
	before, _, _ := strings.Cut(err.Error(), inner.Error())
	d.Message, d.Err = before+d.Message, err
	return d
}

// CodeOf returns the code of the diagnostic in err's chain, or "".
func CodeOf(err error) string {
	if d, ok := errors.AsType[*Diagnostic](err); ok {
		return d.Code
	}
	return ""
}

// FromError turns an error about the thing at path into a finding.
func FromError(severity Severity, path string, err error) Diagnostic {
	d := Of(err)
	if d.Code == "" {
		d.Code = "error"
	} else {
		d.Message += "."
	}
	d.Severity, d.Path, d.Err = severity, path, nil
	d.Message = Sentence(strings.TrimPrefix(d.Message, path+": "))
	return d
}

// Sentence capitalises an error's text, unless it starts with a name, which has to stay as it is.
func Sentence(text string) string {
	if first, _, _ := strings.Cut(text, " "); slices.Contains(sentenceStarts, first) {
		return strings.ToUpper(text[:1]) + text[1:]
	}
	return text
}

var sentenceStarts = strings.Fields("a an cannot it its no only tensor that the there this two verification")

// Ask returns the question about one of package option's names.
func Ask(option string, choices ...string) *Question {
	return &Question{Option: option, Choices: choices}
}

// Asking returns err with the questions whose answers would remedy it.
func Asking(err error, questions ...*Question) error {
	d := Of(err)
	d.Question = nil
	for _, question := range slices.Backward(questions) {
		if question != nil {
			d.Question = &Question{Option: question.Option, Choices: question.Choices, Next: d.Question}
		}
	}
	return &d
}

// Questions lists what a job's error and findings ask, each option once.
func Questions(err error, findings []Diagnostic) (all []Question) {
	if d, ok := errors.AsType[*Diagnostic](err); ok {
		findings = slices.Concat([]Diagnostic{*d}, findings)
	}
	for _, f := range findings {
		for question := f.Question; question != nil; question = question.Next {
			if !slices.ContainsFunc(all, func(q Question) bool { return q.Option == question.Option }) {
				all = append(all, Question{Option: question.Option, Choices: question.Choices})
			}
		}
	}
	return all
}

// Unsupported tells the error of a sound tensor that depickle does not read from that of a damaged one.
func Unsupported(err error) bool {
	switch CodeOf(err) {
	case "sparse", "quantized", "meta", "nested", "tensor-subclass", "unknown-dtype", "unknown-tensor", "undecodable":
		return true
	}
	return false
}
