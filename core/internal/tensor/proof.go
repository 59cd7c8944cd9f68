package tensor

import (
	"context"
	"sync/atomic"
)

// This file records which independent checks have run while a tensor was verified,
// so that a report claims those and no others. A check may lie deep inside a derived tensor.

// A ProofKind is a way of deriving a tensor that has a check of its own.
type ProofKind uint

// The kinds, in the order in which a report lists them.
const (
	ProofJoined ProofKind = iota
	ProofSliced
	ProofPermuted
	ProofTransposed
	ProofRounded
	ProofKinds // their number
)

// A Proofs holds the kinds of check that one tensor has been put to.
type Proofs struct{ ran [ProofKinds]atomic.Bool }

// Has reports whether a check of this kind has run.
func (r *Proofs) Has(kind ProofKind) bool { return r.ran[kind].Load() }

type proofKey struct{}

// WithProofs returns a context in which checks run, and are noted in the record.
func WithProofs(ctx context.Context, record *Proofs) context.Context {
	return context.WithValue(ctx, proofKey{}, record)
}

// ProofWanted reports whether a tensor is being verified. A costly check may wait for that.
func ProofWanted(ctx context.Context) bool { return ctx.Value(proofKey{}) != nil }

// NoteProof records that a check runs. One that fails ends the job, so no report is made of it.
func NoteProof(ctx context.Context, kind ProofKind) {
	if record, ok := ctx.Value(proofKey{}).(*Proofs); ok {
		record.ran[kind].Store(true)
	}
}
