package browsertests

import (
	"fmt"
	"testing"
	"time"

	"github.com/chromedp/cdproto/target"
	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
)

// worker attaches to the page's first worker, which can then evaluate JavaScript as a tab does.
func (p *page) worker() *driver.Tab { p.t.Helper(); return p.workerNamed("depickle") }

// workers attaches to that and to its helpers.
func (p *page) workers() (all []*driver.Tab) {
	p.t.Helper()
	for _, worker := range p.workersNamed("depickle") {
		all = append(all, p.attach(worker))
	}
	return all
}

func (p *page) workerNamed(name string) *driver.Tab {
	p.t.Helper()
	return p.attach(p.workersNamed(name)[0])
}

func (p *page) workersNamed(name string) (found []target.ID) {
	p.t.Helper()
	for deadline := time.Now().Add(p.Timeout); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		targets, err := chromedp.Targets(p.Context)
		p.must(err)
		for _, t := range targets {
			if t.Type == "worker" && t.Title == name && t.ParentID == chromedp.FromContext(p.Context).Target.TargetID {
				found = append(found, t.TargetID)
			}
		}
		if len(found) > 0 {
			return found
		}
	}
	p.t.Fatalf("the page has no worker %s", name)
	return nil
}

func (p *page) attach(worker target.ID) *driver.Tab {
	p.t.Helper()
	ctx, cancel := chromedp.NewContext(p.Context, chromedp.WithTargetID(worker), chromedp.WithDetachOnCancel())
	p.t.Cleanup(cancel)
	p.must(chromedp.Do(ctx))
	return &driver.Tab{Context: ctx, Timeout: p.Timeout, Close: cancel}
}

// runIn runs a script in a worker, waiting for it if it gives a promise.
func (p *page) runIn(worker *driver.Tab, script string) {
	p.t.Helper()
	_, err := driver.Eval[chromedp.Void](worker, script)
	p.must(err)
}

func (p *page) inWorker(script string) { p.t.Helper(); p.runIn(p.worker(), script) }

// onLargeRead runs a script in a worker whenever that starts to read tensors.
func (p *page) onLargeRead(worker *driver.Tab, script string) {
	p.t.Helper()
	p.runIn(worker, `{
		const open = host.openReader;
		host.openReader = (blob) => { if (blob.size > 1 << 20) { `+script+` } return open(blob); };
	}`)
}

// holdCommit starts a job that writes, and returns when that is about to commit. Only its last look at the source uses readBlob.
func (p *page) holdCommit(start func()) (goOn func()) {
	p.t.Helper()
	worker := p.worker()
	p.runIn(worker, `{
		const read = host.readBlob;
		host.readBlob = blob => new Promise(resolve => globalThis.goOn = resolve).then(() => (host.readBlob = read)(blob));
	}`)
	start()
	p.must(worker.Wait("globalThis.goOn"))
	return func() { p.runIn(worker, "goOn()") }
}

// killWorker ends the worker behind the page's back, once it has started.
func (p *page) killWorker() {
	p.t.Helper()
	p.inWorker(`(async () => {
		while (!(await navigator.locks.query()).held.some(lock => lock.name === host.name));
		setTimeout(close, 50);
	})()`)
}

func TestAWorkerThatWasKilledWhileIdleIsReplaced(t *testing.T) {
	t.Parallel()
	p, model := open(t), noisy(t, 1, 10)
	p.give("ready", model.path)
	name, err := driver.Eval[string](p.worker(), "host.name")
	p.must(err)
	p.killWorker()
	p.run(fmt.Sprintf("navigator.locks.request(%q, () => {})", name)) // The page has asked for it first.
	model.isIn(t, p.write("convert"))
}

// goImports has a worker keep what Go imports, and start without memory to spare.
const goImports = `{
	const {instantiate} = WebAssembly;
	WebAssembly.instantiate = (module, imports) => (globalThis.gojs ??= imports.gojs, instantiate(module, imports));
	globalThis.grow = WebAssembly.Memory.prototype.grow;
	WebAssembly.Memory.prototype.grow = () => {};
}`

func TestAWorkersDeathIsExplained(t *testing.T) {
	t.Parallel()
	p, model := newTab(t), noisy(t, 1, 2<<20)
	p.inWorkersFirst(goImports)
	p.visit(viaOPFS.url(t))
	p.give("ready", model.path)
	for script, cause := range map[string]string{
		`gojs["runtime.wasmExit"](0)`:        "exit status",
		`(function deeper() { deeper() })()`: "stack",
	} {
		p.onLargeRead(p.worker(), "setTimeout(() => "+script+");")
		p.fails("convert", cause)
		p.give("ready", model.path)
	}

	// Go then finds that its memory cannot grow.
	p.inWorker(`grow.call(host.memory, 65536 - host.memory.buffer.byteLength / 65536); gojs["runtime.resetMemoryDataView"](0)`)
	p.give("failed", zeros(t, 100_000, 1))
	p.waitText(id("error"), "ran out of memory")
	p.give("ready", model.path)
	model.isIn(t, p.write("convert"))
}
