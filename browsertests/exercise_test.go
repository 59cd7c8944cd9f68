package browsertests

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"depickle/internal/chrome"
	"depickle/internal/fixture"
)

var exerciseSite = siteOf("./app/internal/browser/exercise")

// A command is for the exercise page, whose source lists the keys.
type command map[string]any

// An exercise is a tab that shows the exercise page.
type exercise struct {
	*page
	seen map[string]int
}

// A route is a place for the page, which decides where its outputs are staged.
type route struct {
	name, store string
	url         func(testing.TB, site) string
}

var (
	viaOPFS = route{"opfs", "opfs", func(tb testing.TB, s site) string { tb.Helper(); return s.serve(tb) }}
	viaHTTP = route{"plain-http", "indexeddb", func(tb testing.TB, s site) string {
		tb.Helper()
		return strings.Replace(s.serve(tb), "127.0.0.1", chrome.PlainHost, 1)
	}}
	viaDisk = route{"file", "indexeddb", func(tb testing.TB, s site) string { tb.Helper(); return "file://" + s.path(tb) }}
)

func eachRoute(t *testing.T, test func(*testing.T, route), routes ...route) {
	t.Helper()
	for _, r := range routes {
		t.Run(r.name, func(t *testing.T) { test(t, r) })
	}
}

func openExercise(tb testing.TB, url string, options ...chromedp.ContextOption) *exercise {
	tb.Helper()
	e := &exercise{page: newTab(tb, options...), seen: map[string]int{}}
	e.visit(url)
	return e
}

func commandScript(c command) string {
	text, _ := json.Marshal(c)
	return fmt.Sprintf(`(run => { run.dataset.arg = %q; run.click() })(document.getElementById("run"))`, text)
}

func (e *exercise) send(c command) { e.t.Helper(); e.run(commandScript(c)) }

// next waits for the next event of a type, and returns it as JSON.
func (e *exercise) next(event string) string {
	e.t.Helper()
	entry := fmt.Sprintf(`document.querySelectorAll("#log .%s")[%d]`, event, e.seen[event])
	e.seen[event]++
	if err := e.Wait(entry); err != nil {
		e.t.Fatalf("%v; the events were %s", err, e.text("#log"))
	}
	return eval[string](e.page, entry+".textContent")
}

// expect checks that the next event of a type holds some text.
func (e *exercise) expect(event, part string) {
	e.t.Helper()
	if got := e.next(event); !strings.Contains(got, part) {
		e.t.Fatalf("%s: got %s, want it to hold %s", event, got, part)
	}
}

// ask sends a command to the worker and checks how its reply starts.
func (e *exercise) ask(c command, want string) {
	e.t.Helper()
	e.send(c)
	if got := e.next("Replied"); !strings.HasPrefix(got, want) {
		e.t.Fatalf("%v: got %q, want %q", c, got, want)
	}
}

func (e *exercise) give(path string) {
	e.t.Helper()
	e.drop(path)
	e.next("Dropped")
}

// downloadCopies checks that the last job's outputs equal a file.
func (e *exercise) downloadCopies(count int, original string) {
	e.t.Helper()
	dir := e.t.TempDir()
	e.must(e.Download(dir, count, func() error { e.send(command{"do": "download"}); return nil }))
	for i := range count {
		sameFile(e.t, filepath.Join(dir, fmt.Sprint("copy-", i)), original)
	}
}

func sameFile(tb testing.TB, got, want string) {
	tb.Helper()
	if !bytes.Equal(fixture.Read(tb, got), fixture.Read(tb, want)) {
		tb.Errorf("%s differs from %s", got, want)
	}
}

// noise writes a file of a hole followed by random bytes.
func noise(tb testing.TB, hole, size int64) (path string) {
	tb.Helper()
	path = filepath.Join(tb.TempDir(), "noise")
	file, err := os.Create(path)
	if err == nil {
		defer file.Close()
		_, err = io.CopyN(io.NewOffsetWriter(file, hole), rand.NewChaCha8([32]byte{}), size)
	}
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// stagedAreas is JavaScript for the names of what the page has staged on its origin.
const stagedAreas = `(async () => {
	const root = await navigator.storage?.getDirectory().catch(() => null);
	const names = [...await Array.fromAsync(root?.keys() ?? []), ...(await indexedDB.databases()).map(d => d.name)];
	return names.filter(name => name.startsWith("depickle-") && name.includes("."));
})()`

func (p *page) waitStaged(count int) {
	p.t.Helper()
	p.wait(fmt.Sprintf("%s.then(areas => areas.length === %d)", stagedAreas, count))
}

// No test can work the real dialog, so the picker answers with a folder in OPFS, which has the same interface.
const (
	pickedFolder = `navigator.storage.getDirectory().then(root => root.getDirectoryHandle("picked", {create: true}))`
	stubPicker   = `void (window.showDirectoryPicker = () => ` + pickedFolder + `)`
)

// waitFolder waits until the picked folder holds just these names, in order.
func (p *page) waitFolder(names ...string) {
	p.t.Helper()
	p.wait(fmt.Sprintf(`%s.then(folder => Array.fromAsync(folder.keys())).then(names => names.sort().join() === %q)`, pickedFolder, strings.Join(names, ",")))
}

// fetchFolder copies the picked folder to the disk.
func (p *page) fetchFolder(count int) (dir string) {
	p.t.Helper()
	dir = p.t.TempDir()
	p.must(p.Download(dir, count, func() error {
		p.run(pickedFolder + `.then(async folder => {
			for await (const [name, handle] of folder) {
				const href = URL.createObjectURL(new Blob([await handle.getFile()], {type: "application/octet-stream"}));
				Object.assign(document.createElement("a"), {href, download: name}).click();
			}
		})`)
		return nil
	}))
	return dir
}

func (e *exercise) pickFolder() {
	e.t.Helper()
	e.run(stubPicker)
	e.send(command{"do": "pick"})
	e.expect("Picked", `"picked"`)
}
