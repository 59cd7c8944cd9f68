package browsertests

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/fixture"
)

// inWorkersFirst makes the page's workers run a script ahead of their own.
func (p *page) inWorkersFirst(script string) {
	p.t.Helper()
	p.beforeLoad(`window.Blob = class extends Blob {
		constructor(parts, options) { super(options?.type === "text/javascript" ? [` + "`" + script + ";`" + `, ...parts] : parts, options) }
	}`)
}

const withoutStreams = `Blob.prototype.stream = () => { throw new TypeError("no BYOB reader") }`

func TestReadsWithoutBYOBReaders(t *testing.T) {
	t.Parallel()
	p := newTab(t)
	p.inWorkersFirst(withoutStreams)
	p.visit(viaOPFS.url(t))
	model := p.readsFilesOfAnySize()
	p.inWorker(`if (hasBYOB) throw new Error("the worker has BYOB readers")`)
	p.click(id("revise"))
	p.must(os.Remove(model.path))
	p.fails("convert", "changed")
}

func TestConvertsWhereTheWorkerCannotRead(t *testing.T) {
	t.Parallel()
	p, c := newTab(t), fixture.Load(t, hostingCase)
	p.inWorkersFirst(withoutStreams + `; Blob.prototype.arrayBuffer = () => Promise.reject(new DOMException("", "NotReadableError"))`)
	p.visit(viaOPFS.url(t))
	p.drop(c.Paths()...)
	p.convertDropped(c)
}

func TestMissingFeaturesAreNamed(t *testing.T) {
	t.Parallel()
	for script, want := range map[string]string{
		"delete window.WebAssembly":                               "lacks WebAssembly.",
		"WebAssembly.validate = () => false":                      "lacks WebAssembly.",
		"delete window.Worker; delete window.DecompressionStream": "lacks Web Workers, DecompressionStream.",
		"delete Blob.prototype.arrayBuffer":                       "lacks Blob.arrayBuffer.",
	} {
		t.Run(script, func(t *testing.T) {
			p := newTab(t)
			p.beforeLoad(script)
			p.must(p.Do(chromedp.Navigate(viaOPFS.url(t))))
			p.waitState("failed")
			p.waitText(id("error"), want)
			p.waitText(id("error"), "command line")
			p.screenshot("missing-feature")
		})
	}
}

func TestPageSurvivesWhatHostsDoToText(t *testing.T) {
	t.Parallel()
	html := string(fixture.Read(t, pagePath(t)))
	if isControl := func(r rune) bool { return r < ' ' && r != '\n' && r != '\t' }; strings.ContainsFunc(html, isControl) {
		t.Error("the page holds control characters")
	}
	crlf := filepath.Join(t.TempDir(), "crlf.html")
	if err := os.WriteFile(crlf, []byte("\uFEFF"+strings.ReplaceAll(html, "\n", "\r\n")), 0o666); err != nil {
		t.Fatal(err)
	}
	latin1 := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html; charset=iso-8859-1")
		_, _ = w.Write([]byte(html))
	}))
	t.Cleanup(latin1.Close)
	for name, url := range map[string]string{"a BOM and CRLF": "file://" + crlf, "another charset": latin1.URL} {
		t.Run(name, func(t *testing.T) {
			p := newTab(t)
			p.visit(url)
			p.click(id("sample-nanogpt-run"))
			p.waitState("ready")
		})
	}
}
