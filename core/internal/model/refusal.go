package model

import (
	"errors"
	"strings"

	"depickle/internal/diag"
	"depickle/internal/option"
)

// A strangerError refuses weights that only resemble a known model. What to do about that depends on the job.
type strangerError struct {
	error // for one who wants to export them
	toRun error
}

func (e *strangerError) Unwrap() error { return e.error }

// refuseOrPlain returns an error whose remedy, after any other, is to export the weights as they are.
func refuseOrPlain(code, otherFix, format string, args ...any) error {
	refusal := func(lastResort string) error {
		return diag.Errorf(code, strings.TrimSpace(otherFix+" If that is as it should be, "+lastResort), format, args...)
	}
	return &strangerError{
		error: diag.Asking(refusal("export it unchanged (--plain) and load it with the code that trained it."), diag.Ask(option.Plain)),
		toRun: refusal("run it with the code that trained it."),
	}
}

// WithoutExport gives a refusal that offers to export the weights as they are a remedy for one who wants to run them.
func WithoutExport(err error) error {
	if stranger, ok := errors.AsType[*strangerError](err); ok {
		return stranger.toRun
	}
	return err
}
