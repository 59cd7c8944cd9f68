package worker

import (
	"context"

	"depickle/core"
	"depickle/core/source"
)

// Rehearse runs the commonest jobs on a small checkpoint, in a worker of its own.
// Browsers compile a wasm function when it is first called, and optimise it once it
// is hot. Unrehearsed, that takes longer than opening the user's first file.
func Rehearse(ctx context.Context, file source.File) []Reply {
	w := New(nil)
	replies := []Reply{{Set: w.open(ctx, Open{Set: 1, Files: []int{1}}, []source.File{file})}}
	for _, job := range []Job{Convert, Health} {
		report := run(ctx, Query{Job: job, Ghost: core.GhostDefaults()}, w.checkpoint(Ref{Set: 1}), nil)
		replies = append(replies, Reply{Report: report})
	}
	for i, reply := range replies {
		replies[i], _ = DecodeReply(reply.encode()) // The page shares its compiled code with the worker.
	}
	return replies
}
