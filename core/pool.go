package core

import (
	"context"
	"slices"

	"depickle/core/internal/tensor"
)

// A Pool lets the page's workers, which have no memory in common, do one job together. Each opens the same files
// and calls the job with its own Pool, and then [Leave]. Only the report of the first counts. Other programs
// need none, since every job uses the threads that it has.
type Pool = tensor.Pool

// A Peer carries messages to and from another worker.
type Peer = tensor.Peer

// NewPool returns the pool of one of the workers, which are listed by rank.
func NewPool(rank int, peers []Peer) *Pool { return tensor.NewPool(rank, peers) }

// Leave tells the other workers that this one has ended its job, and with what error.
func Leave(pool *Pool, r *Report) { pool.Leave(r.cause) }

// collectFindings adds what the helpers have noticed in the tensors that only they have read.
func (r *Report) collectFindings(ctx context.Context, pool *Pool) error {
	if pool == nil {
		return nil
	}
	others, err := tensor.Collect(ctx, pool, findingsOf(r.inputs))
	r.Findings = append(r.Findings, slices.Concat(others...)...)
	return err
}
