package browsertests

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
	"depickle/internal/testing/fixture"
)

// Each way to reach a server is an expression of url that settles when it has been tried.
var (
	fromAnywhere = map[string]string{
		"fetch":       `fetch(url, {method: "POST", body: "weights", mode: "no-cors"})`,
		"xhr":         `new Promise(done => { const r = new XMLHttpRequest(); r.open("GET", url); r.onloadend = done; r.send() })`,
		"websocket":   `new Promise(done => new WebSocket(url.replace("http", "ws")).onerror = done)`,
		"eventsource": `new Promise(done => new EventSource(url).onerror = done)`,
		"import":      `import(url)`,
		"font":        `new FontFace("f", "url(" + url + ")").load()`,
	}
	fromPage = map[string]string{
		"beacon": `navigator.sendBeacon(url, "weights")`,
		"image":  `load("img", {src: url})`,
		"script": `load("script", {src: url})`,
		"style":  `load("link", {rel: "stylesheet", href: url})`,
		"frame":  `load("iframe", {src: url})`,
		"audio":  `load("audio", {src: url})`,
		"form":   `load("iframe", {name: "sink"}).then(() => document.body.appendChild(Object.assign(document.createElement("form"), {action: url, target: "sink"})).submit())`,
	}
	fromWorker = map[string]string{"importScripts": `importScripts(url)`}
)

// requestsThatArrive tries every way from the page and from its worker, against a server of its own.
func requestsThatArrive(t *testing.T, html []byte, expectAll bool) (arrived, tried []string) {
	t.Helper()
	var mu sync.Mutex
	listener := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		arrived = append(arrived, r.URL.Path)
		w.WriteHeader(http.StatusNotFound)
	}))
	defer listener.Close()
	path := filepath.Join(t.TempDir(), "index.html")
	p := newTab(t)
	p.allowErrors(listener.Listener.Addr().String(), "Failed to load resource")
	p.must(os.WriteFile(path, html, 0o666))
	p.visit(serve(t, path))

	try := func(tab *driver.Tab, from string, ways map[string]string) {
		for name, way := range ways {
			tried = append(tried, "/"+from+"/"+name)
			_, err := driver.Eval[chromedp.Void](tab, fmt.Sprintf(`(async (url, load) => { try { await (%s) } catch {} })(%q,
				(tag, fields) => new Promise(done => document.body.append(Object.assign(document.createElement(tag), {onload: done, onerror: done}, fields))))`,
				way, listener.URL+tried[len(tried)-1]))
			p.must(err)
		}
	}
	worker := p.worker()
	try(p.Tab, "page", fromPage)
	try(p.Tab, "page", fromAnywhere)
	try(worker, "worker", fromAnywhere)
	try(worker, "worker", fromWorker)

	// A beacon and a form give no sign of being done.
	patience := time.Second
	if expectAll {
		patience = p.Timeout
	}
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	slices.Sort(tried)
	for ; ; time.Sleep(20 * time.Millisecond) {
		mu.Lock()
		seen := slices.Compact(slices.Sorted(slices.Values(arrived)))
		mu.Unlock()
		if ctx.Err() != nil || slices.Equal(seen, tried) {
			return seen, tried
		}
	}
}

func TestNoRequestLeavesThePageOrItsWorker(t *testing.T) {
	t.Parallel()
	html := fixture.Read(t, pagePath(t))
	if arrived, _ := requestsThatArrive(t, html, false); len(arrived) > 0 {
		t.Errorf("these got out: %v", arrived)
	}
	t.Run("control without the policy", func(t *testing.T) {
		bare := regexp.MustCompile(`<meta http-equiv="Content-Security-Policy"[^>]*>`).ReplaceAll(html, nil)
		if arrived, tried := requestsThatArrive(t, bare, true); !slices.Equal(arrived, tried) {
			t.Errorf("only %v of %v got out, so the test proves too little", arrived, tried)
		}
	})
}
