// Package finding holds what every report is made of: remarks about a
// checkpoint, errors that name their remedy, and numbers that may be unknown.
package finding

import (
	"encoding/json"
	"errors"
	"fmt"
	"math"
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

// A Finding is one remark about a checkpoint. Code is stable; the wording is not.
// Path and Message may quote the file, so they are text and never markup.
type Finding struct {
	Severity Severity `json:"severity"`
	Code     string   `json:"code"`
	Path     string   `json:"path"`
	Message  string   `json:"message"`
	Fix      string   `json:"fix"`
	Basis    Basis    `json:"basis,omitempty"`
	// Question is the option that Fix asks for, if it asks for one.
	Question *Question `json:"question,omitempty"`
}

// A Problem is an error that stops a job and says what to do about it.
type Problem struct {
	Code  string // stable, for programs
	Cause string // a clause without a full stop, so that callers can put a name before it
	Fix   string // whole sentences
}

// Problemf returns a Problem whose cause is the formatted text.
func Problemf(code, fix, format string, args ...any) error {
	return &Problem{Code: code, Cause: fmt.Sprintf(format, args...), Fix: fix}
}

func (p *Problem) Error() string { return p.Cause + ". " + p.Fix }

// A Number is a float that JSON spells as null when it is not finite.
// Null reads back as NaN.
type Number float64

// Finite reports whether n is neither NaN nor infinite.
func (n Number) Finite() bool { return !math.IsNaN(float64(n)) && !math.IsInf(float64(n), 0) }

// MarshalJSON implements [json.Marshaler].
func (n Number) MarshalJSON() ([]byte, error) {
	if !n.Finite() {
		return []byte("null"), nil
	}
	return json.Marshal(float64(n))
}

// UnmarshalJSON implements [json.Unmarshaler].
func (n *Number) UnmarshalJSON(data []byte) error {
	*n = Number(math.NaN())
	return json.Unmarshal(data, (*float64)(n))
}

// CodeOf returns the code of the [Problem] in err's chain, or "".
func CodeOf(err error) string {
	if problem, ok := errors.AsType[*Problem](err); ok {
		return problem.Code
	}
	return ""
}

// FromError turns an error about the thing at path into a finding.
func FromError(severity Severity, path string, err error) Finding {
	f := Finding{Severity: severity, Code: "error", Path: path, Message: err.Error()}
	if problem, ok := errors.AsType[*Problem](err); ok {
		f.Code, f.Fix = problem.Code, problem.Fix
		f.Message = strings.TrimSuffix(f.Message, " "+problem.Fix)
	}
	f.Message = Sentence(strings.TrimPrefix(f.Message, path+": "))
	return f
}

// Sentence capitalises an error's text, unless it starts with a name, which has to stay as it is.
func Sentence(text string) string {
	if first, _, _ := strings.Cut(text, " "); slices.Contains(strings.Fields("a an cannot it its no only tensor that the there this two verification"), first) {
		return strings.ToUpper(text[:1]) + text[1:]
	}
	return text
}
