package tensor

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// together runs a job on so many workers, and returns the leader's error.
func together(workers int, job func(*Pool) error) error {
	var running sync.WaitGroup
	errs := make([]error, workers)
	for rank, peers := range fixture.Peers(workers) {
		running.Go(func() {
			pool := NewPool(rank, peers)
			errs[rank] = job(pool)
			pool.Leave(errs[rank])
		})
	}
	running.Wait()
	return errs[0]
}

func tasks(count int) []*Tensor { return slices.Repeat([]*Tensor{Zeros(U8, Shape{1000})}, count) }

// untilHelped holds up the leader's tasks until a helper has one.
func untilHelped() func(*Pool) {
	helped := make(chan struct{})
	help := sync.OnceFunc(func() { close(helped) })
	return func(p *Pool) {
		if !p.Leads() {
			help()
		}
		<-helped
	}
}

func TestShareDoesEachTaskOnceAndTellsEveryWorker(t *testing.T) {
	all, wait := tasks(100), untilHelped()
	var done [100]atomic.Int64
	var progress Progress
	err := together(4, func(p *Pool) error {
		ctx := t.Context()
		if p.Leads() {
			ctx = WithProgress(ctx, func(now Progress) { progress = now })
			StartStage(ctx, "Reading", 1<<30)
		}
		results, err := Share(ctx, p, all, func(ctx context.Context, i int) (int, error) {
			wait(p)
			done[i].Add(1)
			_, _, err := all[i].CountNonFinite(ctx)
			AddProgress(ctx, 7)
			return i, err
		})
		for i, result := range results {
			if result != i || done[i].Load() != 1 {
				t.Errorf("worker %d has %v of task %d, which was done %d times", p.Rank(), result, i, done[i].Load())
			}
		}
		return err
	})
	if err != nil || progress.Done != 100*1007 {
		t.Errorf("got %v and a progress of %d", err, progress.Done)
	}
}

func TestTheLeaderNeedsNoHelperThatIsLateOrHasOtherTasks(t *testing.T) {
	count := func(p *Pool, all []*Tensor) error {
		for range 2 {
			if _, err := Share(t.Context(), p, all, func(context.Context, int) (bool, error) {
				if !p.Leads() {
					t.Errorf("worker %d got a task", p.Rank())
				}
				return true, nil
			}); err != nil {
				return err
			}
		}
		_, err := Collect(t.Context(), p, 1)
		return err
	}
	finished := make(chan struct{})
	err := together(3, func(p *Pool) error {
		switch p.Rank() {
		case 0:
			defer close(finished)
		case 1:
			<-finished
		case 2:
			return count(p, tasks(1001))
		}
		return count(p, tasks(1000))
	})
	if err != nil {
		t.Error(err)
	}
}

func TestAHelperThatFailsOrLeavesEndsTheJob(t *testing.T) {
	for code, fail := range map[string]func(*Pool) error{
		"bad-checksum":     func(*Pool) error { return diag.Errorf("bad-checksum", "Get it again.", "it is damaged") },
		"workers-disagree": func(p *Pool) error { p.Leave(nil); return nil },
	} {
		wait := untilHelped()
		err := together(2, func(p *Pool) error {
			_, err := Share(t.Context(), p, tasks(8), func(context.Context, int) (bool, error) {
				if wait(p); p.Leads() {
					return true, nil
				}
				return true, fail(p)
			})
			return err
		})
		if diag.CodeOf(err) != code {
			t.Errorf("got %v, want %s", err, code)
		}
	}
}

func TestHashedStretchesJoinAndOverlapsCancel(t *testing.T) {
	got := Hashed{[]int64{0, 10, 40, 50}, 0b011}.plus(Hashed{[]int64{10, 20, 45, 60}, 0b110})
	if !slices.Equal(got.Edges, []int64{0, 20, 40, 45, 50, 60}) || got.Sum != 0b101 {
		t.Errorf("got %v", got)
	}
}
