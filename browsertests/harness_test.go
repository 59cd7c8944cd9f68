package browsertests

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	cdppage "github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
)

// A page is a tab that fails its test when a step fails, and on any error in the
// console, which is where violations of the policy show too.
type page struct {
	*driver.Tab
	t testing.TB

	pool         string   // of idle tabs, if this one goes back there
	stagedBefore []string // by earlier tests, whose downloads keep it for a while

	mu      sync.Mutex
	errors  []string
	allowed []string
}

// A route is a place for the page, which decides where its outputs are staged.
type route struct {
	name, store string
	url         func(testing.TB) string
}

var (
	viaOPFS = route{"opfs", "opfs", func(tb testing.TB) string { tb.Helper(); return serve(tb, pagePath(tb)) }}
	viaHTTP = route{"plain-http", "indexeddb", func(tb testing.TB) string {
		tb.Helper()
		return strings.Replace(viaOPFS.url(tb), "127.0.0.1", driver.PlainHost, 1)
	}}
	viaDisk = route{"file", "indexeddb", func(tb testing.TB) string { tb.Helper(); return "file://" + pagePath(tb) }}
)

// open returns a tab on the first screen, with nothing open. It may have served an earlier test, so
// a test that changes the page's own scripts takes [openFresh]. The worker is always a new one.
func open(tb testing.TB) *page { tb.Helper(); return viaOPFS.open(tb) }

func (r route) open(tb testing.TB) (p *page) {
	tb.Helper()
	if idle := browserOf(tb).idle; len(idle[r.name]) > 0 {
		p, idle[r.name] = watch(tb, idle[r.name][0]), idle[r.name][1:]
		p.bringToFront()
	} else {
		p = newTab(tb)
		p.visit(r.url(tb)) // The page never asks its host again.
	}
	p.pool, p.stagedBefore = r.name, eval[[]string](p, stagedAreas)
	return p
}

// onRoutes runs a test in a tab of each route.
func onRoutes(t *testing.T, test func(*page), routes ...route) {
	t.Helper()
	for _, r := range routes {
		t.Run(r.name, func(t *testing.T) { test(r.open(t)) })
	}
}

func (p *page) bringToFront() {
	p.t.Helper()
	_, err := chromedp.Call(p.Context, cdppage.BringToFront, struct{}{})
	p.must(err)
}

// openFresh loads the page in a new tab, on an origin of its own.
func openFresh(tb testing.TB) *page {
	tb.Helper()
	p := newTab(tb)
	p.visit(viaOPFS.url(tb))
	return p
}

// reset brings the tab back to the first screen, as a user would.
func (p *page) reset() error {
	ctx, cancel := context.WithTimeout(p.Context, p.Timeout)
	defer cancel()
	_, err := chromedp.Call(ctx, emulation.ClearDeviceMetricsOverride, struct{}{})
	return cmp.Or(err, p.Wait(`(() => {
		["clear-anyway", "cancel", "clear"].map(id => document.querySelector("[data-testid=" + id + "]")).find(Boolean)?.click();
		return document.querySelector("[data-state=empty]") && !document.querySelector("[data-testid=clear]");
	})()`))
}

func newTab(tb testing.TB, options ...chromedp.ContextOption) *page {
	tb.Helper()
	tab, err := browserOf(tb).NewTab(options...)
	if err != nil {
		tb.Fatal(err)
	}
	return watch(tb, tab)
}

// watch gives a tab to a test until that ends.
func watch(tb testing.TB, tab *driver.Tab) *page {
	tb.Helper()
	p := &page{Tab: tab, t: tb}
	ctx, stop := context.WithCancel(tab.Context)
	go p.watchConsole(chromedp.Console(ctx))
	tb.Cleanup(stop)
	tb.Cleanup(p.finish)
	return p
}

func (p *page) watchConsole(messages func(func(chromedp.ConsoleMessage, error) bool)) {
	for message, err := range messages {
		if err != nil {
			return
		}
		if message.Type == "error" || message.IsException() {
			p.mu.Lock()
			p.errors = append(p.errors, message.String())
			p.mu.Unlock()
		}
	}
}

func (p *page) finish() {
	if p.t.Failed() && p.Context.Err() == nil {
		text, _ := driver.Eval[string](p.Tab, "document.body.innerText.slice(0, 3000)")
		p.t.Logf("the page shows:\n%s", text)
	}
	if p.pool == "" || p.t.Failed() {
		p.Close()
	} else if err := p.reset(); err != nil {
		p.t.Errorf("the page does not return to its first screen: %v", err)
		p.Close()
	} else {
		idle := browserOf(p.t).idle
		idle[p.pool] = append(idle[p.pool], p.Tab)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, message := range p.errors {
		if !slices.ContainsFunc(p.allowed, func(part string) bool { return strings.Contains(message, part) }) {
			p.t.Errorf("console: %s", message)
		}
	}
}

// allowErrors lets console errors pass that hold one of these texts.
func (p *page) allowErrors(parts ...string) { p.allowed = append(p.allowed, parts...) }

func (p *page) must(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

// id returns the CSS selector for a data-testid.
func id(testID string) string { return "[data-testid=" + testID + "]" }

func element(selector string) string { return fmt.Sprintf("document.querySelector(%q)", selector) }

// eval returns the value of a JavaScript expression, waiting for it if it is a promise.
func eval[T any](p *page, expression string) T {
	p.t.Helper()
	value, err := driver.Eval[T](p.Tab, expression)
	p.must(err)
	return value
}

func (p *page) run(script string) { p.t.Helper(); eval[chromedp.Void](p, script) }

// beforeLoad runs a script ahead of the page's own, on each later visit.
func (p *page) beforeLoad(script string) {
	p.t.Helper()
	_, err := chromedp.Call(p.Context, cdppage.AddScriptToEvaluateOnNewDocument, cdppage.AddScriptToEvaluateOnNewDocumentParams{Source: script})
	p.must(err)
}

func (p *page) visit(url string) {
	p.t.Helper()
	p.must(p.Do(chromedp.Navigate(url)))
	p.waitState("empty")
}

func (p *page) drop(paths ...string) { p.t.Helper(); p.must(p.Drop(paths...)) }

// wait looks from inside the page, which is quicker and cheaper than asking again and again.
func (p *page) wait(expression string) {
	p.t.Helper()
	p.must(p.Wait(`(async () => {
		for (let tries = 0; tries < 200; tries++, await new Promise(go => setTimeout(go, 5 + tries / 4))) if (await (` + expression + `)) return true;
	})()`))
}

// click first unfolds what hides the element, as a user would.
func (p *page) click(selector string) {
	p.t.Helper()
	p.wait(fmt.Sprintf(`(e => e && (e.matches("summary") || !e.closest("details") || (e.closest("details").open = true)))(%s)`, element(selector)))
	p.must(p.Click(selector))
}

// choose gives files or a folder to an <input type=file>, as its dialog would.
func (p *page) choose(selector string, paths ...string) {
	p.t.Helper()
	p.must(p.Do(chromedp.SetUploadFiles(chromedp.CSS(selector), paths)))
}

// press sends keys to whatever has the focus. Package chromedp/kb names the special ones.
func (p *page) press(keys string) { p.t.Helper(); p.must(p.Do(chromedp.KeyEvent(keys))) }

// fill types over the text of a field.
func (p *page) fill(selector, text string) {
	p.t.Helper()
	p.click(selector)
	p.run(element(selector) + ".select()")
	p.press("\b" + text)
}

// pick chooses an option of a <select> by its value.
func (p *page) pick(selector, value string) {
	p.t.Helper()
	p.wait(element(selector))
	p.run(fmt.Sprintf(`(select => {
		select.value = %q;
		for (const type of ["input", "change"]) select.dispatchEvent(new Event(type, {bubbles: true}));
	})(%s)`, value, element(selector)))
}

// waitState waits for a data-state of the status element. An unexpected "failed" ends the test.
func (p *page) waitState(want string) {
	p.t.Helper()
	state := element(id("status")) + "?.dataset.state"
	p.wait(fmt.Sprintf(`[%q, "failed"].includes(%s)`, want, state))
	if got := eval[string](p, state); got == "failed" && want != "failed" {
		p.t.Fatalf("the state is failed, want %s", want)
	}
}

// text waits for an element and returns its text.
func (p *page) text(selector string) string {
	p.t.Helper()
	p.wait(element(selector))
	return eval[string](p, element(selector)+".textContent")
}

// waitText waits until an element holds some text.
func (p *page) waitText(selector, part string) {
	p.t.Helper()
	p.wait(fmt.Sprintf("%s?.textContent.includes(%q)", element(selector), part))
}

func (p *page) count(selector string) int {
	p.t.Helper()
	return eval[int](p, fmt.Sprintf("document.querySelectorAll(%q).length", selector))
}

func (p *page) check(claims ...string) {
	p.t.Helper()
	for _, claim := range claims {
		if !eval[bool](p, claim) {
			p.t.Errorf("not so: %s", claim)
		}
	}
}

// download clicks an element and returns a folder with the count files that this gave.
func (p *page) download(selector string, count int) (dir string) {
	p.t.Helper()
	dir = p.t.TempDir()
	p.must(p.Download(dir, count, func() error { return p.Click(selector) }))
	return dir
}

const outputNames = `Array.from(document.querySelectorAll("[data-testid=download]"), e => e.dataset.name)`

// downloadOutputs clicks the download of each output file and returns a folder with them all.
func (p *page) downloadOutputs() (dir string) {
	p.t.Helper()
	dir = p.t.TempDir()
	for _, name := range eval[[]string](p, outputNames) {
		p.must(p.Download(dir, 1, func() error { return p.Click(fmt.Sprintf("%s[data-name=%q]", id("download"), name)) }))
	}
	return dir
}

// emulate sets the window's size and the colour scheme, "light" or "dark".
func (p *page) emulate(width, height int64, scheme string) {
	p.t.Helper()
	p.must(p.Do(chromedp.EmulateViewport(width, height)))
	_, err := chromedp.Call(p.Context, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: scheme}},
	})
	p.must(err)
	// A click before the new size is drawn would miss.
	p.wait(fmt.Sprintf("innerWidth === %d && new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))", width))
}

// screenshot writes the whole page to $SCREENSHOTS/name.png, if that is set.
func (p *page) screenshot(name string) {
	p.t.Helper()
	dir := os.Getenv("SCREENSHOTS")
	if dir == "" {
		return
	}
	picture, err := chromedp.Run(p.Context, chromedp.FullScreenshot(100))
	p.must(err)
	p.must(os.MkdirAll(dir, 0o777))
	p.must(os.WriteFile(filepath.Join(dir, name+".png"), picture, 0o666))
}

func (p *page) doubleClick(selector string) {
	p.t.Helper()
	at := eval[[2]float64](p, `(element => {
		element.scrollIntoView({block: "center", behavior: "instant"});
		const box = element.getBoundingClientRect();
		return [box.x + 20, box.y + 20];
	})(`+element(selector)+`)`)
	p.must(p.Do(chromedp.MouseClickXY(at[0], at[1]), chromedp.MouseClickXY(at[0], at[1], chromedp.ClickCount(2))))
}

// inView is JavaScript for whether an element can be seen whole, without scrolling.
func inView(selector string) string {
	return `(e => {
		const box = e.getBoundingClientRect();
		return [box.top + 4, box.bottom - 4].every(y => e.contains(document.elementFromPoint(box.x + box.width / 2, y)));
	})(` + element(selector) + `)`
}

// buildPage returns the path of the page, which stays in .cache, and is built again only when a source is newer.
var buildPage = sync.OnceValues(func() (string, error) {
	path, err := filepath.Abs(filepath.Join("..", ".cache", "page", "index.html"))
	if err != nil {
		return "", err
	}
	changed, err := lastChange("app", "cmd/wasm", "core", "internal", "web", "go.mod")
	if built, missing := os.Stat(path); err != nil || missing == nil && built.ModTime().After(changed) {
		return path, err
	}
	began, build := time.Now(), exec.Command("go", "run", "./web", "-o", path)
	build.Dir = ".."
	if output, err := build.CombinedOutput(); err != nil {
		return "", fmt.Errorf("building the page: %w\n%s", err, output)
	}
	return path, os.Chtimes(path, began, began) // An edit during the build has to count.
})

// lastChange returns the time of the newest source. Looking at them also tells go test that its result depends on them.
func lastChange(roots ...string) (latest time.Time, err error) {
	for _, root := range roots {
		err = errors.Join(err, filepath.Walk(filepath.Join("..", root), func(path string, info fs.FileInfo, err error) error {
			if err == nil && !strings.HasSuffix(path, "_test.go") && info.ModTime().After(latest) {
				latest = info.ModTime()
			}
			return err
		}))
	}
	return latest, err
}

func pagePath(tb testing.TB) string {
	tb.Helper()
	path, err := buildPage()
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// serve returns the address of a plain static host for the page, on an origin of its own.
func serve(tb testing.TB, path string) string {
	tb.Helper()
	server := httptest.NewServer(http.FileServer(http.Dir(filepath.Dir(path))))
	tb.Cleanup(server.Close)
	return server.URL + "/"
}
