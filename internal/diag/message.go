package diag

import (
	"fmt"
)

// This file lets a job declare the findings that it can make, apart from the code that looks for them.

// A Template is a finding whose message is still a format.
type Template Diagnostic

// At returns the finding about a path, which may be empty. The arguments fill in the message.
func (t Template) At(path string, args ...any) Diagnostic {
	t.Path, t.Message = path, fmt.Sprintf(t.Message, args...)
	return Diagnostic(t)
}

// WithFix returns the template with another remedy.
func (t Template) WithFix(fix string) Template {
	t.Fix = fix
	return t
}
