// Package ask attaches questions to errors and findings, so that the page can offer
// a remedy's control without reading its sentence.
package ask

import (
	"errors"
	"slices"

	"depickle/core/finding"
)

// For returns the question about one of package option's names.
func For(option string, choices ...string) *finding.Question {
	return &finding.Question{Option: option, Choices: choices}
}

type questionError struct {
	error
	questions []*finding.Question
}

func (e *questionError) Unwrap() error { return e.error }

// With returns err with the questions whose answers would remedy it.
func With(err error, questions ...*finding.Question) error {
	return &questionError{err, questions}
}

// All lists what a job's error and findings ask, each option once.
func All(err error, findings []finding.Finding) (all []finding.Question) {
	var questions []*finding.Question
	if asking, ok := errors.AsType[*questionError](err); ok {
		questions = slices.Clone(asking.questions)
	}
	for _, f := range findings {
		questions = append(questions, f.Question)
	}
	for _, question := range questions {
		if question != nil && !slices.ContainsFunc(all, func(q finding.Question) bool { return q.Option == question.Option }) {
			all = append(all, *question)
		}
	}
	return all
}
