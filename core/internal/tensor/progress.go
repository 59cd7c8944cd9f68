package tensor

import (
	"context"
	"sync"
)

// This file carries a job's progress from the streaming loop to whoever
// started the job, through the context.

// An Progress says how many bytes of the current stage are done.
type Progress struct {
	Stage       string // "Writing", "Verifying", ...
	Done, Total int64
}

type progressKey struct{}

type meter struct {
	sync.Mutex
	Progress
	listen func(Progress)
}

// WithProgress returns a context whose jobs report to listen, one call at a time and
// once per chunk, so listen has to be quick.
func WithProgress(ctx context.Context, listen func(Progress)) context.Context {
	return context.WithValue(ctx, progressKey{}, &meter{listen: listen})
}

// WithoutProgress returns a context for side reads that the stage's total does not count.
func WithoutProgress(ctx context.Context) context.Context {
	return context.WithValue(ctx, progressKey{}, nil)
}

// StartStage begins a stage of total bytes.
func StartStage(ctx context.Context, stage string, total int64) {
	reportProgress(ctx, func(u *Progress) { *u = Progress{Stage: stage, Total: total} })
}

// AddProgress counts n more bytes as done.
func AddProgress(ctx context.Context, n int64) {
	reportProgress(ctx, func(u *Progress) { u.Done = min(u.Done+n, u.Total) })
}

func reportProgress(ctx context.Context, change func(*Progress)) {
	m, ok := ctx.Value(progressKey{}).(*meter)
	if !ok {
		return
	}
	m.Lock()
	defer m.Unlock()
	change(&m.Progress)
	m.listen(m.Progress)
}

// AsStage returns a context whose stages are all reported under one name.
func AsStage(ctx context.Context, stage string) context.Context {
	return WithProgress(ctx, func(inner Progress) {
		reportProgress(ctx, func(u *Progress) { *u = Progress{Stage: stage, Done: inner.Done, Total: inner.Total} })
	})
}
