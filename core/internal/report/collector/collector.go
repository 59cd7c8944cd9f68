// Package collector lets a tensor report something that it notices while it is
// streamed, far below the job that owns the report.
package collector

import (
	"context"
	"slices"
	"sync"

	"depickle/core/finding"
)

const maxPerCode = 20

type key struct{}

type collector struct {
	sync.Mutex
	findings []finding.Finding
	byCode   map[string]int
}

// Start returns a context that gathers findings, and a function that lists them.
func Start(ctx context.Context) (context.Context, func() []finding.Finding) {
	c := &collector{byCode: map[string]int{}}
	return context.WithValue(ctx, key{}, c), func() []finding.Finding {
		c.Lock()
		defer c.Unlock()
		return slices.Clone(c.findings)
	}
}

// Add notes a finding once, however often its tensor is read. Only the first few of a code are kept.
func Add(ctx context.Context, f finding.Finding) {
	c, ok := ctx.Value(key{}).(*collector)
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
