package worker

import (
	"time"

	"depickle/core"
)

const (
	// progressInterval keeps the page from rendering once per chunk.
	progressInterval = 250 * time.Millisecond
	// textInterval lets text look as if it streamed.
	textInterval = 80 * time.Millisecond

	// A model computes without ever waiting, so it makes way this often for a request to stop.
	modelYieldInterval = 40 * time.Millisecond
	// A leader makes way this often for its helpers, which wait for their next tasks.
	leaderYieldInterval = 4 * time.Millisecond
)

// Written is what a model has generated since the last [Progress].
type Written struct{ Text, Base string }

// A reporter tells the page how a query goes, and lets messages in meanwhile.
type reporter struct {
	worker        *Worker
	id            int           // of the request
	yieldInterval time.Duration // 0 where the query's reads make way often enough

	yielded, sent time.Time
	stage         string
	began         time.Time // the stage

	tokens, most int64 // that have been generated, and may be
	steps        int   // since the first of them
	unsent       Written
}

func (w *Worker) newReporter(r Request, pool *core.Pool) *reporter {
	p := &reporter{worker: w, id: r.ID, yielded: time.Now(), sent: time.Now()}
	if r.Query.Job.OpensModel() {
		p.yieldInterval = modelYieldInterval
	} else if pool.Size() > 1 {
		p.yieldInterval = leaderYieldInterval
	}
	return p
}

func (p *reporter) makeWay() {
	if p.yieldInterval > 0 && time.Since(p.yielded) >= p.yieldInterval {
		p.worker.Yield()
		p.yielded = time.Now()
	}
}

// report makes way, and sends the progress unless the last message is younger than the interval.
func (p *reporter) report(done core.Progress, interval time.Duration) {
	if p.makeWay(); time.Since(p.sent) < interval {
		return
	}
	progress := &Progress{Progress: done, Elapsed: time.Since(p.began)}
	if p.tokens > 0 {
		progress.Written, p.unsent = new(p.unsent), Written{}
	}
	p.sent = time.Now()
	p.worker.send(Reply{ID: p.id, Progress: progress}.encode())
}

func (p *reporter) advance(update core.Progress) {
	// A token is hundreds of quick steps, and in a browser the clock is dear.
	const stepsPerLook = 8
	if p.tokens > 0 {
		if p.steps++; p.steps%stepsPerLook == 0 {
			p.makeWay()
		}
		return
	}
	if update.Stage != p.stage || update.Done == 0 {
		p.stage, p.began = update.Stage, time.Now()
	}
	p.report(update, progressInterval)
}

func (p *reporter) write(text string, base bool) {
	if base {
		p.unsent.Base += text
	} else {
		p.unsent.Text += text
	}
	interval := textInterval
	if p.tokens == 0 { // Time counts from the first token on, and so does what is done.
		p.began, interval = time.Now(), 0
	}
	p.tokens++
	p.report(core.Progress{Stage: "Generating", Done: min(p.tokens-1, p.most), Total: p.most}, interval)
}
