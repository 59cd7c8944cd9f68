// Package progress carries a job's progress from the streaming loop to whoever
// started the job, through the context.
package progress

import (
	"context"
	"sync"
)

// An Update says how many bytes of the current stage are done.
type Update struct {
	Stage       string // "Writing", "Verifying", ...
	Done, Total int64
}

type key struct{}

type meter struct {
	sync.Mutex
	Update
	listen func(Update)
}

// With returns a context whose jobs report to listen, one call at a time and
// once per chunk, so listen has to be quick.
func With(ctx context.Context, listen func(Update)) context.Context {
	return context.WithValue(ctx, key{}, &meter{listen: listen})
}

// Muted returns a context for side reads that the stage's total does not count.
func Muted(ctx context.Context) context.Context { return context.WithValue(ctx, key{}, nil) }

// Start begins a stage of total bytes.
func Start(ctx context.Context, stage string, total int64) {
	report(ctx, func(u *Update) { *u = Update{Stage: stage, Total: total} })
}

// Add counts n more bytes as done.
func Add(ctx context.Context, n int64) {
	report(ctx, func(u *Update) { u.Done = min(u.Done+n, u.Total) })
}

func report(ctx context.Context, change func(*Update)) {
	m, ok := ctx.Value(key{}).(*meter)
	if !ok {
		return
	}
	m.Lock()
	defer m.Unlock()
	change(&m.Update)
	m.listen(m.Update)
}
