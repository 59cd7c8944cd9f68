package worker

import (
	"context"
	"encoding/json"
	"runtime"
	"slices"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
)

// Starting a helper takes a fifth of a second, so smaller jobs have none.
var (
	leastSharedBytes int64 = 64 << 20
	leastScoredWork  int64 = 1 << 36 // bytes of the model times those of the text
)

// mostOpeningBytes bounds what opening may have allocated, since each helper holds the headers again.
const mostOpeningBytes = 192 << 20

func allocatedBytes() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.TotalAlloc
}

// A forwarded request has the sets that its query needs. Their files come with it, in this order.
type forwarded struct {
	Request
	Sets []forwardedSet
}

type forwardedSet struct{ ID, Files int }

// isWorthSharing includes the plan of a job that writes, so that the helpers are ready when the user starts it.
func isWorthSharing(r Request, in inputs) bool {
	var size int64
	for _, c := range []*checkpoint.Checkpoint{in.of, in.with} {
		if c != nil {
			size += c.Size()
		}
	}
	text := int64(len(r.Query.Text))
	for _, file := range in.files {
		text += file.Size
	}
	switch q := r.Query; {
	case r.AsFile:
		return false
	case q.Job == Score:
		return size >= leastScoredWork/max(text, 1) && text >= 256
	default:
		return size >= leastSharedBytes && (q.Job.Writes() || q.Scan || q.Job == Compare)
	}
}

// enlist forwards a request to the helpers if that pays, and returns the pool that this worker then leads.
func (w *Worker) enlist(r Request, in inputs, sink source.Sink) *core.Pool {
	if w.Forward == nil || !isWorthSharing(r, in) {
		return nil
	}
	f, opening := forwarded{Request: r}, uint64(0)
	var files []source.File
	for _, ref := range append([]Ref{r.Query.Of, r.Query.With}, r.Query.Series...) {
		if s := w.sets[ref.Set]; s != nil && !slices.ContainsFunc(f.Sets, func(f forwardedSet) bool { return f.ID == ref.Set }) {
			f.Sets, files = append(f.Sets, forwardedSet{ref.Set, len(s.members)}), append(files, s.files()...)
			opening += s.allocated
		}
	}
	if opening > mostOpeningBytes {
		return nil
	}
	return core.NewPool(0, w.Forward(marshal(f), files, sink))
}

// dismiss stops the helpers after their leader's job, unless they are only planning.
func (w *Worker) dismiss(pool *core.Pool, r Request, reply Reply) {
	if pool != nil && !r.onlyPlans() {
		core.Leave(pool, reply.Report)
		w.Forward(marshal(forwarded{Request: Request{Keep: r.Keep}}), nil, nil)
	}
}

func (r Request) onlyPlans() bool { return r.Query != nil && r.Query.Job.Writes() && !r.Write }

// A Helper is a further worker, which takes a share of the jobs that the first forwards to it.
type Helper struct {
	*Worker
	planning string // the key of the running query, if that is only planned
}

// NewHelper returns a helper that has nothing open.
func NewHelper() *Helper { return &Helper{Worker: New(nil)} }

// Handle takes the next request. The sink writes into the leader's files.
func (h *Helper) Handle(body []byte, files []source.File, sink source.Sink, pool *core.Pool) {
	var f forwarded
	if err := json.Unmarshal(body, &f); err != nil {
		panic(err) // The leader is the same program.
	}
	if f.Query == nil || f.Query.Key() != h.planning {
		h.Stop()
	}
	h.running.Wait()
	if h.forgetAllBut(f.Keep); f.Query == nil {
		return
	}
	h.open(f.Sets, files)
	if h.planning = ""; f.onlyPlans() {
		h.planning = f.Query.Key()
	}
	in := h.inputsOf(*f.Query, nil)
	in.pool, f.Query.Options.ForHelper = pool, true
	h.inBackground(func(ctx context.Context) { core.Leave(pool, h.answer(ctx, f.Request, in, sink).Report) })
}

func (h *Helper) open(sets []forwardedSet, files []source.File) {
	defer collectSeldom()()
	for _, s := range sets {
		members := make([]member, s.Files)
		for i := range members {
			members[i].File = files[i]
		}
		if files = files[s.Files:]; h.sets[s.ID] == nil {
			h.sets[s.ID] = newSet(context.Background(), members)
		}
	}
}
