package worker

import (
	"time"

	"depickle/core"
)

const (
	// A model computes without ever waiting, so it makes way this often for a request to stop.
	yieldInterval = 40 * time.Millisecond
	// textInterval lets text look as if it streamed.
	textInterval = 80 * time.Millisecond
)

// Written is what a model has generated since the last [Progress].
type Written struct{ Text, Base string }

// A reporter tells the page how a model's work goes, and lets the page's requests in.
type reporter struct {
	send  func(*Progress)
	yield func()

	yielded, sent time.Time
	stage         string
	began         time.Time // the stage

	tokens, most int64 // that have been generated, and may be
	steps        int   // since the first of them
	firstToken   time.Time
	unsent       Written
}

func (w *Worker) newReporter(id int) *reporter {
	now := time.Now()
	send := func(p *Progress) { w.send(Reply{ID: id, Progress: p}.encode()) }
	return &reporter{send: send, yield: w.Yield, yielded: now, sent: now}
}

func (p *reporter) makeWay() {
	if time.Since(p.yielded) >= yieldInterval {
		p.yield()
		p.yielded = time.Now()
	}
}

// isDue makes way, and reports whether it is time for another message.
func (p *reporter) isDue(interval time.Duration) bool {
	if p.makeWay(); time.Since(p.sent) < interval {
		return false
	}
	p.sent = time.Now()
	return true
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
	if p.isDue(progressInterval) {
		p.send(&Progress{Progress: update, Elapsed: time.Since(p.began)})
	}
}

func (p *reporter) expect(tokens int, withBase bool) {
	p.most = int64(tokens)
	if withBase {
		p.most *= 2
	}
}

func (p *reporter) write(text string, base bool) {
	if base {
		p.unsent.Base += text
	} else {
		p.unsent.Text += text
	}
	interval := textInterval
	if p.tokens == 0 {
		p.firstToken, interval = time.Now(), 0
	}
	// Time counts from the first token on, and so does what is done.
	done := core.Progress{Stage: "Generating", Done: min(p.tokens, p.most), Total: p.most}
	p.tokens++
	if p.isDue(interval) {
		p.send(&Progress{Progress: done, Elapsed: time.Since(p.firstToken), Written: new(p.unsent)})
		p.unsent = Written{}
	}
}
