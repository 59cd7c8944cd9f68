package browsertests

import (
	"path/filepath"
	"testing"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/testing/driver"
	"depickle/internal/testing/fixture"
)

// largeModel returns a file for which the page starts helpers, and what one process converts it to.
func largeModel(t *testing.T) (input, converted string) {
	t.Helper()
	input, out := noisy(t, 33, 2<<20+12).path, t.TempDir()
	c, err := checkpoint.Open(t.Context(), fixture.Files(t, input))
	if err != nil {
		t.Fatal(err)
	}
	if r := core.Write(t.Context(), core.PlanConvert(t.Context(), c, convert.Options{}), source.Dir(out)); r.Status != core.Done {
		t.Fatal(r.Error)
	}
	return input, filepath.Join(out, "model.safetensors")
}

// withHelper opens the input on two cores, and returns the helper once that has planned the job too.
// The leader then reads slowly, so that the helper is sure to get tasks.
func withHelper(t *testing.T, r route, input string) (*page, *driver.Tab) {
	t.Helper()
	p := newTab(t)
	p.beforeLoad(`Object.defineProperty(navigator, "hardwareConcurrency", {value: 2});
		window.workers = new Set();
		window.Worker = class extends Worker {
			constructor(...args) { super(args[0], {name: "worker-" + (window.started = (window.started ?? 0) + 1)}); workers.add(this); }
			terminate() { workers.delete(this); super.terminate(); }
		}`)
	p.visit(r.url(t))
	p.give("ready", input)
	leader, helper := p.workerNamed("worker-1"), p.workerNamed("worker-2")
	p.must(helper.Wait("globalThis.host?.memory"))
	p.runIn(leader, `{
		const open = host.openReader;
		host.openReader = (blob) => {
			const reader = open(blob);
			return {cancel: () => reader.cancel(), read: (...args) => new Promise(go => setTimeout(go, 50)).then(() => reader.read(...args))};
		};
	}`)
	return p, helper
}

func TestAHelperWritesItsShareWhereverTheOutputGoes(t *testing.T) {
	t.Parallel()
	input, want := largeModel(t)
	toFolder := route{name: "folder", url: viaOPFS.url}
	for _, r := range []route{viaOPFS, viaDisk, toFolder} {
		t.Run(r.name, func(t *testing.T) {
			p, helper := withHelper(t, r, input)
			p.onLargeRead(helper, "globalThis.helped = true;")
			var dir string
			if r.name == toFolder.name {
				dir = p.answerPicker()
				p.click(id("save-folder"))
				p.waitState("verified")
			} else {
				dir = p.write("convert")
			}
			sameFile(t, filepath.Join(dir, "model.safetensors"), want)
			if helped, err := driver.Eval[bool](helper, "Boolean(globalThis.helped)"); !helped {
				t.Errorf("the helper read no tensor (%v)", err)
			}
		})
	}
}

func TestAHelperThatDiesEndsTheJob(t *testing.T) {
	t.Parallel()
	input, _ := largeModel(t)
	p, helper := withHelper(t, viaOPFS, input)
	p.onLargeRead(helper, `setTimeout(() => { throw new RangeError("out of memory"); });`)
	p.click(id("convert"))
	p.waitText(id("error"), "ran out of memory")
	p.waitStaged(0)
}

func TestCancelEndsAHelperThatHearsNothing(t *testing.T) {
	t.Parallel()
	input, want := largeModel(t)
	p, helper := withHelper(t, viaOPFS, input)
	p.onLargeRead(helper, busyForEver)
	p.click(id("convert"))
	p.waitStaged(1)
	p.run("window.before = [...workers]")
	p.click(id("cancel"))
	p.wait("before.length === 2 && !before.some(worker => workers.has(worker))")
	p.waitStaged(0)
	sameFile(t, filepath.Join(p.write("convert"), "model.safetensors"), want)
}
