package nn

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
)

// cores is capped because memory serves no more than this, and each core needs buffers of its own.
func cores() int { return min(runtime.GOMAXPROCS(0), 16) }

// scratch is memory for the length of one task.
type scratch struct {
	bytes []byte
	grids buffers
}

var scratches = sync.Pool{New: func() any { return new(scratch) }}

// A pool shares out tasks over the cores. One token is a hundred rounds of tasks, each over in less time than
// it takes to wake a thread. So workers keep looking for the next round for a while, and only then end.
type pool struct {
	round   atomic.Pointer[round]
	workers atomic.Int64
}

const idleLooks = 2000

type round struct {
	ctx         context.Context
	task        func(task int, room *scratch) error
	tasks       int64
	taken, done atomic.Int64
	err         atomic.Pointer[error]
}

// do returns when every task has ended. After an error or a cancellation, no further one starts.
func (p *pool) do(ctx context.Context, tasks int, task func(task int, room *scratch) error) error {
	r := &round{ctx: ctx, task: task, tasks: int64(tasks)}
	if tasks > 1 {
		p.round.Store(r)
		defer p.round.Store(nil)
		for range int64(min(tasks, cores())) - 1 - p.workers.Load() {
			p.workers.Add(1)
			go p.spin()
		}
	}
	r.work()
	for r.done.Load() < r.tasks {
		runtime.Gosched()
	}
	if err := r.err.Load(); err != nil {
		return *err
	}
	return nil
}

func (p *pool) spin() {
	defer p.workers.Add(-1)
	for idle := 0; idle < idleLooks; idle++ {
		if r := p.round.Load(); r != nil && r.taken.Load() < r.tasks {
			r.work()
			idle = 0
		}
		runtime.Gosched()
	}
}

func (r *round) work() {
	room := scratches.Get().(*scratch)
	defer scratches.Put(room)
	for task := r.taken.Add(1) - 1; task < r.tasks; task = r.taken.Add(1) - 1 {
		if err := r.attempt(int(task), room); err != nil {
			r.err.CompareAndSwap(nil, new(err))
		}
		r.done.Add(1)
	}
}

// attempt turns a panic into an error, since no job's frame is there to catch a worker's.
func (r *round) attempt(task int, room *scratch) (err error) {
	defer func() {
		if recovered := recover(); recovered != nil {
			err = fmt.Errorf("the forward pass stopped unexpectedly: %v. That is a fault in depickle. Please report it", recovered)
		}
	}()
	if r.err.Load() != nil || r.ctx.Err() != nil {
		return r.ctx.Err()
	}
	room.grids.release(0)
	return r.task(task, room)
}
