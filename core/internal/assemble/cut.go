package assemble

import (
	"errors"
	"fmt"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// A cutError is that of a file that is cut short after its list of tensors, so that some of them may survive.
type cutError struct {
	error
	file string
}

func (e cutError) Unwrap() error { return e.error }

// IsCut reports whether the only fault of a part with this error is that it has lost tensors. Its tree is whole.
func IsCut(err error) bool {
	_, isCut := errors.AsType[cutError](err)
	return isCut
}

// RestateCut replaces the cause of a part's error that [IsCut] knows.
func (p *Part) RestateCut(cause error) {
	cut, _ := errors.AsType[cutError](p.Err)
	p.Err = fmt.Errorf("%s: %w", cut.file, cutError{cause, cut.file})
}

// IsLost reports whether a tensor's bytes are not in the file: it ends before them, or its writer
// was interrupted and closed the archive without them.
func IsLost(t *tensor.Tensor) bool {
	code := diag.CodeOf(t.Err())
	return code == "lost" || code == "missing-storage"
}
