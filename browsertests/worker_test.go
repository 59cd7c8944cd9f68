package browsertests

import (
	"strings"
	"testing"
	"time"

	"github.com/chromedp/cdproto/target"
	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
)

// worker attaches to the page's worker, which can then evaluate JavaScript as a tab does.
func (p *page) worker() *driver.Tab {
	p.t.Helper()
	prefix := "blob:" + eval[string](p, "location.origin")
	for deadline := time.Now().Add(p.Timeout); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		targets, err := chromedp.Targets(p.Context)
		p.must(err)
		for _, target := range targets {
			if target.Type == "worker" && strings.HasPrefix(target.URL, prefix) {
				return p.attach(target.TargetID)
			}
		}
	}
	p.t.Fatal("the page has no worker")
	return nil
}

func (p *page) attach(worker target.ID) *driver.Tab {
	p.t.Helper()
	ctx, cancel := chromedp.NewContext(p.Context, chromedp.WithTargetID(worker), chromedp.WithDetachOnCancel())
	p.t.Cleanup(cancel)
	p.must(chromedp.Do(ctx))
	return &driver.Tab{Context: ctx, Timeout: p.Timeout, Close: cancel}
}

// inWorker runs a script in the worker, waiting for it if it gives a promise.
func (p *page) inWorker(script string) {
	p.t.Helper()
	_, err := driver.Eval[chromedp.Void](p.worker(), script)
	p.must(err)
}

// killWorker ends the worker behind the page's back, once it has started.
func (p *page) killWorker() {
	p.t.Helper()
	p.inWorker(`(async () => {
		while (!(await navigator.locks.query()).held.some(lock => lock.name === host.name));
		setTimeout(close, 50);
	})()`)
}

func TestKilledWorkerIsAnEvent(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	e.give(noise(t, 0, 10))
	e.killWorker()
	e.expect("Crashed", "worker-died")
	e.ask(command{"do": "copy"}, "ok")
}

func TestWorkerDeathIsAnEvent(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	e.give(noise(t, 0, 1000))
	for how, want := range map[string]string{"exit": "exit status 3", "overflow": "stack", "hoard": "out-of-memory"} {
		e.send(command{"do": how})
		e.expect("Crashed", want)
		e.ask(command{"do": "read"}, "ok")
	}
}
