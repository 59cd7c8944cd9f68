package diag

import (
	"context"
	"slices"
	"sync"
)

// This file lets a tensor report something that it notices while it is
// streamed, far below the job that owns the report.

const maxPerCode = 20

type collectorKey struct{}

type collector struct {
	sync.Mutex
	findings []Diagnostic
	byCode   map[string]int
}

// Collect returns a context that gathers findings, and a function that lists them.
func Collect(ctx context.Context) (context.Context, func() []Diagnostic) {
	c := &collector{byCode: map[string]int{}}
	return context.WithValue(ctx, collectorKey{}, c), func() []Diagnostic {
		c.Lock()
		defer c.Unlock()
		return slices.Clone(c.findings)
	}
}

// Raise notes a finding once, however often its tensor is read. Only the first few of a code are kept.
func Raise(ctx context.Context, f Diagnostic) {
	c, ok := ctx.Value(collectorKey{}).(*collector)
	if !ok {
		return
	}
	c.Lock()
	defer c.Unlock()
	if c.byCode[f.Code] < maxPerCode && !slices.Contains(c.findings, f) {
		c.findings = append(c.findings, f)
		c.byCode[f.Code]++
	}
}
