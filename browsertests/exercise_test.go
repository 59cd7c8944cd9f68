package browsertests

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
	"depickle/internal/testing/fixture"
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
		return strings.Replace(s.serve(tb), "127.0.0.1", driver.PlainHost, 1)
	}}
	viaDisk = route{"file", "indexeddb", func(tb testing.TB, s site) string { tb.Helper(); return "file://" + s.path(tb) }}
)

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

// answerPicker makes the folder picker answer with a new folder on disk. No test
// can work the dialog, but a drop gives the same kind of handle.
func (p *page) answerPicker() (dir string) {
	p.t.Helper()
	dir = filepath.Join(p.t.TempDir(), "picked")
	p.must(os.Mkdir(dir, 0o777))
	p.run(`window.picked = null;
		addEventListener("drop", event => {
			event.preventDefault();
			event.stopPropagation();
			window.picked = event.dataTransfer.items[0].getAsFileSystemHandle();
			window.showDirectoryPicker = () => picked;
			dispatchEvent(new PointerEvent("pointermove"));
		}, {capture: true, once: true})`)
	p.drop(dir)
	p.wait("window.picked")
	return dir
}

// waitFolder waits until a folder holds just these names, in order.
func (p *page) waitFolder(dir string, want ...string) {
	p.t.Helper()
	for deadline := time.Now().Add(p.Timeout); ; time.Sleep(20 * time.Millisecond) {
		got, err := fs.Glob(os.DirFS(dir), "*")
		if p.must(err); slices.Equal(got, want) {
			return
		}
		if time.Now().After(deadline) {
			p.t.Fatalf("the folder holds %q, want %q", got, want)
		}
	}
}

func (e *exercise) pickFolder() (dir string) {
	e.t.Helper()
	dir = e.answerPicker()
	e.send(command{"do": "pick"})
	e.expect("Picked", `"picked"`)
	return dir
}
