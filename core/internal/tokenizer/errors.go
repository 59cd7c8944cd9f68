package tokenizer

import (
	"errors"
	"fmt"

	"depickle/internal/diag"
)

// Limits on a tokenizer. docs/tokenizers.md lists them.
const (
	maxFileSize = 128 << 20
	maxTokens   = 1 << 21
	maxGrowth   = 1 << 12 // of a text, by one sequence of steps that each count as at least doubling it
)

// The codes of this package's errors.
const (
	codeNone        = "no-tokenizer"
	codeUnsupported = "unsupported-tokenizer"
	codeDamaged     = "damaged-tokenizer"
)

// ErrNone is in the chain of the error that says that no tokenizer was found.
var ErrNone = errors.New("no tokenizer")

type noneError struct{ error }

func (e noneError) Unwrap() []error { return []error{e.error, ErrNone} }

func none(fix, format string, args ...any) error {
	return noneError{diag.Errorf(codeNone, fix, format, args...)}
}

// unsupported names a feature that is not implemented.
func unsupported(format string, args ...any) error {
	return diag.Errorf(codeUnsupported, "Use the tokenizer with the library that made it.",
		"depickle does not implement %s", fmt.Sprintf(format, args...))
}

func damaged(format string, args ...any) error {
	return diag.Errorf(codeDamaged, "Get the file again from its source.", format, args...)
}

// inFile puts a file's name before an error, if there is one.
func inFile(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", name, err)
}
