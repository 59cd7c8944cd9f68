// Package loan lets an output borrow the bytes that do not change from its source, instead of holding a copy.
// It is what storages, plans and the page's sink know of each other beyond the public API.
package loan

import (
	"io"

	"depickle/core/source"
)

// A Loan is a run of an output's bytes that stays in a source file.
type Loan struct {
	At, Size int64 // in the output
	From     io.ReaderAt
	Offset   int64 // in From
}

// A Sink can put files together from loans and from what is written between them.
type Sink interface {
	source.Sink
	// Borrows reports whether the sink takes loans from this file.
	Borrows(file io.ReaderAt) bool
	// CreateAround is Create for a file of which only the rest will be written. The loans are in order and do not overlap.
	CreateAround(name string, size int64, loans []Loan) (source.Output, error)
}

// A Lender is a tensor's storage that may lie in a file as it is.
type Lender interface {
	// File returns nil if the bytes are compressed.
	File() io.ReaderAt
	// Start returns where they begin in the file, which may cost a read.
	Start() (int64, error)
}

// A Stretch is a run of a lender's bytes.
type Stretch struct {
	Lender
	Offset, Size int64
}

// The packages that own these types set the functions, and so need not export them.
var (
	// Stretches returns what a *tensor.Tensor consists of, in order, or nil if it is computed or reordered. It reads nothing.
	Stretches func(tensor any) []Stretch
	// Total returns how many of an *export.Plan's bytes the sink would borrow. It reads nothing.
	Total func(plan any, sink source.Sink) int64
)
