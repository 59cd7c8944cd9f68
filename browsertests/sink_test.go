package browsertests

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/chromedp/cdproto/storage"
	"github.com/chromedp/chromedp"
)

const oddSize = 19<<20 + 12345 // more than two parts of a spool, and a multiple of nothing

func TestStagedOutputsAreDownloaded(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP, viaDisk} {
		t.Run(r.name, func(t *testing.T) {
			e, input := openExercise(t, r.url(t, exerciseSite)), noise(t, 0, oddSize)
			e.expect("Abilities", `"Store":"`+r.store)
			e.give(input)
			e.ask(command{"do": "copy", "outputs": 2, "chunk": 700_001}, "ok")
			e.expect("Saved", fmt.Sprintf(`"Name":"copy-1","Size":%d`, oddSize))
			e.send(command{"do": "cancel"}) // Saved outputs outlive their worker.
			e.downloadCopies(2, input)
			e.ask(command{"do": "scratch", "chunk": 50_001}, "ok")
			e.ask(command{"do": "discard"}, "ok")
			e.waitStaged(1)
		})
	}
}

func TestManyOutputsInOneClick(t *testing.T) {
	e, input := openExercise(t, exerciseSite.serve(t)), noise(t, 0, 1000)
	e.give(input)
	e.ask(command{"do": "copy", "outputs": 14}, "ok")
	e.downloadCopies(14, input)
}

func TestEmptyOutput(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			e, input := openExercise(t, r.url(t, exerciseSite)), noise(t, 0, 0)
			e.give(input)
			e.ask(command{"do": "copy"}, "ok")
			e.downloadCopies(1, input)
		})
	}
}

func TestWithoutStorageSmallOutputsStayInMemory(t *testing.T) {
	e := &exercise{page: newTab(t), seen: map[string]int{}}
	e.beforeLoad(`
		const deny = "Object.defineProperty(globalThis, 'indexedDB', {get() { throw new DOMException('denied', 'SecurityError') }});";
		Object.defineProperty(globalThis, "indexedDB", {get() { throw new DOMException("denied", "SecurityError") }});
		window.Blob = class extends Blob { // The worker's script is the only Blob of this type.
			constructor(parts, options) { super(options?.type === "text/javascript" ? [deny, ...parts] : parts, options) }
		}`)
	e.visit(viaHTTP.url(t, exerciseSite))
	e.expect("Abilities", `"Store":"memory"`)
	input := noise(t, 0, oddSize)
	e.give(input)
	e.ask(command{"do": "copy"}, "ok")
	e.downloadCopies(1, input)
	e.give(noise(t, 300<<20, 1))
	e.ask(command{"do": "copy"}, "too-large")
}

func TestPickedFolder(t *testing.T) {
	e, input := openExercise(t, exerciseSite.serve(t)), noise(t, 0, oddSize)
	e.give(input)
	dir := e.pickFolder()

	e.ask(command{"do": "discard", "toFolder": true, "outputs": 2}, "ok")
	e.waitFolder(dir)

	e.ask(command{"do": "stall", "toFolder": true, "outputs": 2}, "stalled")
	e.send(command{"do": "cancel"})
	e.waitFolder(dir)

	e.ask(command{"do": "copy", "toFolder": true, "outputs": 2, "chunk": 700_001}, "ok")
	e.expect("Saved", `"Folder":"picked"`)
	e.must(os.Remove(filepath.Join(dir, "copy-0")))
	e.give(noise(t, 0, 10))
	e.ask(command{"do": "copy", "toFolder": true, "outputs": 2}, "output-exists: picked/copy-1")
	e.send(command{"do": "cancel"})
	e.send(command{"do": "clear"})
	e.ask(command{"do": "read"}, "ok")
	e.waitFolder(dir, "copy-1")
	sameFile(t, filepath.Join(dir, "copy-1"), input)

	e.must(os.RemoveAll(dir))
	e.ask(command{"do": "copy", "toFolder": true}, "folder-gone")
}

func TestOffsetsPast4GiB(t *testing.T) {
	const from = 4<<30 - 3<<20
	input := noise(t, from, 6<<20)
	e := openExercise(t, exerciseSite.serve(t))
	e.give(input)
	e.ask(command{"do": "sample", "from": from}, sampleSum(t, input, from))
	e.ask(command{"do": "discard", "from": from}, "ok")

	e = openExercise(t, viaHTTP.url(t, exerciseSite))
	e.give(input)
	e.ask(command{"do": "scratch", "from": from}, "ok")
}

func (p *page) limitQuota(bytes float64) {
	p.t.Helper()
	p.limitQuotaOf(eval[string](p, "location.origin"), bytes)
}

func (p *page) limitQuotaOf(origin string, bytes float64) {
	p.t.Helper()
	_, err := chromedp.Call(p.Context, storage.OverrideQuotaForOrigin, storage.OverrideQuotaForOriginParams{Origin: origin, QuotaSize: &bytes})
	p.must(err)
}

func TestRunningOutOfSpace(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			e := openExercise(t, r.url(t, exerciseSite))
			e.limitQuota(12 << 20)
			e.give(noise(t, 0, oddSize))
			e.ask(command{"do": "copy"}, "no-space")
			e.ask(command{"do": "scratch"}, "no-space")
			e.waitStaged(0)
			if saved := e.count("#log .Saved"); saved != 0 {
				t.Errorf("%d jobs offered outputs", saved)
			}
		})
	}
}

// A private window that runs out of memory throws nothing: its writes return these counts.
func TestWrongWriteCounts(t *testing.T) {
	e := openExercise(t, exerciseSite.serve(t))
	e.give(noise(t, 0, 1000))
	for _, count := range []int64{4294967288, 499, 0} {
		e.inWorker(fmt.Sprintf("void (FileSystemSyncAccessHandle.prototype.write = () => %d)", count))
		e.ask(command{"do": "copy"}, "no-space")
	}
	e.waitStaged(0)
}

func TestPrivateWindow(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			e, input := openExercise(t, r.url(t, exerciseSite), chromedp.WithNewBrowserContext()), noise(t, 0, oddSize)
			e.give(input)
			e.ask(command{"do": "copy"}, "ok")
			e.downloadCopies(1, input)
			if r.store == "opfs" {
				e.give(noise(t, 200<<30, 1))
				e.ask(command{"do": "copy"}, "no-space")
			}
		})
	}
}
