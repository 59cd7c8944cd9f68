package worker

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"sync"
	"time"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
)

// A Worker answers the page's requests.
type Worker struct {
	// Yield lets requests in that came during a computation, where they cannot come at any time.
	Yield func()
	// Forward gives a request to each [Helper], and returns all workers by rank. It is nil where there can be none.
	Forward func(body []byte, files []source.File, sink source.Sink) []core.Peer

	send func(body []byte)
	sets map[int]*set

	cancel  func() // of the running query
	running sync.WaitGroup

	// table is sorted and filtered once, and then read window by window.
	table  table
	opened openModel

	mu      sync.Mutex
	answers map[Job]answer // the latest of each job
}

type answer struct {
	query  Query
	report *core.Report
}

// New returns a worker that passes its replies to send, possibly from several goroutines.
func New(send func(body []byte)) *Worker {
	return &Worker{Yield: func() {}, send: send, sets: map[int]*set{}, cancel: func() {}, answers: map[Job]answer{}}
}

// Handle takes the next request. A query goes on in the background, so that the
// table and the tree answer during a scan.
func (w *Worker) Handle(body []byte, files []source.File, sink source.Sink) {
	var r Request
	if err := json.Unmarshal(body, &r); err != nil {
		panic(err) // The page is the same program.
	}
	w.forgetAllBut(r.Keep)
	reply := Reply{ID: r.ID}
	switch {
	case r.Query != nil:
		w.start(r, files, sink)
		return
	case r.Stop:
		w.Stop()
		return
	case r.Open != nil:
		w.Stop()
		reply.Set = w.open(context.Background(), *r.Open, files)
	case r.Rows != nil:
		reply.Rows = w.rows(*r.Rows, r.Faults)
	case r.Browse != nil:
		list, total := core.Browse(w.checkpoint(r.Browse.Of), r.Browse.Path, r.Browse.Offset, r.Browse.Limit)
		reply.Branches = &Branches{list, total}
	}
	w.send(reply.encode())
}

// Stop ends the running query and waits for it.
func (w *Worker) Stop() {
	w.cancel()
	w.running.Wait()
}

func (w *Worker) inBackground(query func(context.Context)) {
	var ctx context.Context
	ctx, w.cancel = context.WithCancel(context.Background())
	w.running.Go(func() { query(ctx) })
}

func (w *Worker) forgetAllBut(keep []int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	closed := func(id int) bool { return id != 0 && !slices.Contains(keep, id) }
	maps.DeleteFunc(w.sets, func(id int, _ *set) bool { return closed(id) })
	maps.DeleteFunc(w.answers, func(_ Job, a answer) bool { return closed(a.query.Of.Set) || closed(a.query.With.Set) })
}

// checkpoint returns nil for the zero Ref.
func (w *Worker) checkpoint(ref Ref) *checkpoint.Checkpoint {
	s := w.sets[ref.Set]
	if s == nil {
		return nil
	}
	return s.at(ref.Index)
}

// inputs are what a query works on. They are looked up before it starts, since later requests change the sets.
type inputs struct {
	of, with *checkpoint.Checkpoint
	series   []*set // that of each Ref
	files    []source.File
	pool     *core.Pool
	progress *reporter // nil in a helper, which never generates
}

func (w *Worker) inputsOf(q Query, files []source.File) inputs {
	in := inputs{of: w.checkpoint(q.Of), with: w.checkpoint(q.With), files: files}
	for _, ref := range q.Series {
		in.series = append(in.series, w.sets[ref.Set])
	}
	return in
}

func (w *Worker) start(r Request, files []source.File, sink source.Sink) {
	w.Stop()
	in := w.inputsOf(*r.Query, files)
	in.pool = w.enlist(r, in, sink)
	in.progress = w.newReporter(r, in.pool)
	w.inBackground(func(ctx context.Context) {
		began := time.Now()
		reply := w.answer(core.WithProgress(ctx, in.progress.advance), r, in, sink)
		w.dismiss(in.pool, r, reply)
		reply.ID, reply.Took = r.ID, time.Since(began)
		w.send(reply.encode())
	})
}

func (w *Worker) answer(ctx context.Context, r Request, in inputs, sink source.Sink) Reply {
	q := *r.Query
	if q.Job == Preview {
		return preview(ctx, in.of, q.Tensor)
	}
	if q.Job == Runs {
		return Reply{Runs: findRuns(ctx, q.Series, in.series)}
	}
	known := w.recall(q.Job)
	reply := Reply{Report: known.report}
	switch isKnown := known.report != nil && known.query.Key() == q.Key(); {
	case q.Job.OpensModel() && (!isKnown || !r.AsFile):
		reply = w.tryModel(ctx, q, in)
	case !isKnown:
		w.opened = openModel{}
		reply.Report = run(ctx, q, in)
	}
	report := reply.Report
	if ctx.Err() == nil {
		w.remember(answer{q, report})
	}
	switch {
	case r.Write:
		w.remember(answer{query: q}) // A plan is carried out once.
		return Reply{Report: core.WriteWith(ctx, report, sink, in.pool)}
	case r.AsFile:
		if r.OfRun != nil {
			report = new(*report)
			report.Check, report.Ranking = r.OfRun.Check, r.OfRun.Ranking
		}
		return Reply{File: ReportFile(report)}
	}
	reply.Report, reply.Faults = abridge(report), faultsOf(q, report)
	return reply
}

func (w *Worker) recall(job Job) answer {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.answers[job]
}

func (w *Worker) remember(a answer) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.answers[a.query.Job] = a
}

// Rehearse runs the commonest jobs on a small checkpoint, in a worker of its own.
// Browsers compile a wasm function when it is first called, and optimise it once it
// is hot. Unrehearsed, that takes longer than opening the user's first file.
func Rehearse(ctx context.Context, file source.File) []Reply {
	w := New(nil)
	replies := []Reply{{Set: w.open(ctx, Open{Set: 1, Files: []int{1}}, []source.File{file})}}
	for _, job := range []Job{Convert, Health} {
		report := run(ctx, Query{Job: job}, inputs{of: w.checkpoint(Ref{Set: 1})})
		replies = append(replies, Reply{Report: report})
	}
	for i, reply := range replies {
		replies[i], _ = DecodeReply(reply.encode()) // The page shares its compiled code with the worker.
	}
	return replies
}
