package browsertests

import (
	"encoding/binary"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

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
	const tensors, size = 40, 2<<20 + 12
	var entries []string
	for i := range tensors {
		entries = append(entries, fmt.Sprintf(`"t%02d":{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, i, size, i*size, (i+1)*size))
	}
	header := "{" + strings.Join(entries, ",") + "}"
	values, _ := io.ReadAll(io.LimitReader(rand.NewChaCha8([32]byte{}), tensors*size))
	input, out := filepath.Join(t.TempDir(), "large.safetensors"), t.TempDir()
	if err := os.WriteFile(input, slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), values), 0o666); err != nil {
		t.Fatal(err)
	}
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
	p.visit(r.url(t, product))
	p.give("ready", input)
	leader, helper := p.workerNamed("worker-1"), p.workerNamed("worker-2")
	p.must(helper.Wait("globalThis.host?.memory"))
	_, err := driver.Eval[chromedp.Void](leader, `{
		const open = host.openReader;
		host.openReader = (blob) => {
			const reader = open(blob);
			return {cancel: () => reader.cancel(), read: (...args) => new Promise(go => setTimeout(go, 50)).then(() => reader.read(...args))};
		};
	}`)
	p.must(err)
	return p, helper
}

func (p *page) workerNamed(name string) *driver.Tab {
	p.t.Helper()
	for deadline := time.Now().Add(p.Timeout); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
		targets, err := chromedp.Targets(p.Context)
		p.must(err)
		for _, target := range targets {
			if target.Type == "worker" && target.Title == name && target.ParentID == chromedp.FromContext(p.Context).Target.TargetID {
				return p.attach(target.TargetID)
			}
		}
	}
	p.t.Fatalf("the page has no %s", name)
	return nil
}

// onLargeRead runs a script in a worker whenever that starts to read tensors.
func (p *page) onLargeRead(worker *driver.Tab, script string) {
	p.t.Helper()
	_, err := driver.Eval[chromedp.Void](worker, `{
		const open = host.openReader;
		host.openReader = (blob) => { if (blob.size > 1 << 20) { `+script+` } return open(blob); };
	}`)
	p.must(err)
}

func TestAHelperWritesItsShareWhereverTheOutputGoes(t *testing.T) {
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
	input, _ := largeModel(t)
	p, helper := withHelper(t, viaOPFS, input)
	p.onLargeRead(helper, `setTimeout(() => { throw new RangeError("out of memory"); });`)
	p.click(id("convert"))
	p.waitText(id("error"), "ran out of memory")
	p.waitStaged(0)
}

func TestCancelEndsAHelperThatHearsNothing(t *testing.T) {
	input, want := largeModel(t)
	p, helper := withHelper(t, viaOPFS, input)
	p.onLargeRead(helper, `for (;;);`)
	p.click(id("convert"))
	p.waitStaged(1)
	p.run("window.before = [...workers]")
	p.click(id("cancel"))
	p.wait("before.length === 2 && !before.some(worker => workers.has(worker))")
	p.waitStaged(0)
	sameFile(t, filepath.Join(p.write("convert"), "model.safetensors"), want)
}
