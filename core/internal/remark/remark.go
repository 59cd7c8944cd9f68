// Package remark lets a job declare the findings that it can make, apart from the code that looks for them.
package remark

import (
	"fmt"

	"depickle/core/finding"
)

// A Kind is a finding whose message is still a format.
type Kind finding.Finding

// At returns the finding about a path, which may be empty. The arguments fill in the message.
func (k Kind) At(path string, args ...any) finding.Finding {
	k.Path, k.Message = path, fmt.Sprintf(k.Message, args...)
	return finding.Finding(k)
}

// WithFix returns the kind with another remedy.
func (k Kind) WithFix(fix string) Kind {
	k.Fix = fix
	return k
}
