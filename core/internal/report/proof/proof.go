// Package proof records which independent checks have run while a tensor was verified,
// so that a report claims those and no others. A check may lie deep inside a derived tensor.
package proof

import (
	"context"
	"sync/atomic"
)

// A Kind is a way of deriving a tensor that has a check of its own.
type Kind uint

// The kinds, in the order in which a report lists them.
const (
	Joined Kind = iota
	Sliced
	Permuted
	Transposed
	Rounded
	Kinds // their number
)

// A Record holds the kinds of check that one tensor has been put to.
type Record struct{ ran [Kinds]atomic.Bool }

// Has reports whether a check of this kind has run.
func (r *Record) Has(kind Kind) bool { return r.ran[kind].Load() }

type key struct{}

// Into returns a context in which checks run, and are noted in the record.
func Into(ctx context.Context, record *Record) context.Context {
	return context.WithValue(ctx, key{}, record)
}

// Wanted reports whether a tensor is being verified. A costly check may wait for that.
func Wanted(ctx context.Context) bool { return ctx.Value(key{}) != nil }

// Note records that a check runs. One that fails ends the job, so no report is made of it.
func Note(ctx context.Context, kind Kind) {
	if record, ok := ctx.Value(key{}).(*Record); ok {
		record.ran[kind].Store(true)
	}
}
