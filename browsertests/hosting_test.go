package browsertests

import (
	"bytes"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"sync"
	"testing"

	cdppage "github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"

	"depickle/internal/testing/fixture"
)

const hostingCase = "gpt2/nano-gpt-plain"

// convertDropped finishes a conversion and checks the downloads against PyTorch's hashes.
func (p *page) convertDropped(c fixture.Case) {
	p.t.Helper()
	p.waitState("ready")
	p.click(id("convert"))
	p.waitState("verified")
	c.CheckOutput(p.t, p.downloadOutputs())
}

func TestPageIsAtMost8MB(t *testing.T) {
	t.Parallel()
	if size := len(fixture.Read(t, pagePath(t))); size > 8_000_000 {
		t.Errorf("the page has %d bytes", size)
	}
}

func TestConvertsWhereverItIsPut(t *testing.T) {
	t.Parallel()
	viaSubPath := route{"sub-path", "opfs", func(tb testing.TB) string {
		tb.Helper()
		const path = "/tools/ml/v2/convert.html"
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.URL.Path != path {
				tb.Errorf("the page asked for %s", r.URL)
			}
			http.ServeFile(w, r, pagePath(tb))
		}))
		tb.Cleanup(server.Close)
		return server.URL + path
	}}
	for _, r := range []route{viaSubPath, viaHTTP, viaDisk} {
		t.Run(r.name, func(t *testing.T) {
			p, c := r.open(t), fixture.Load(t, hostingCase)
			if r.name == viaSubPath.name {
				p.pool = "" // No other test wants this tab.
			}
			p.drop(c.Paths()...)
			p.convertDropped(c)
			p.waitStaged(1)
			p.click(id("clear"))
			p.waitStaged(0)
		})
	}
}

func TestOfflineCopyWorksAndHoldsNothingOfTheSession(t *testing.T) {
	t.Parallel()
	p, c := openFresh(t), fixture.Load(t, hostingCase)
	p.drop(p.writeFile(t.TempDir(), "noise", []byte("0123456789")))
	p.waitState("failed")
	saved := filepath.Join(p.download(id("save-offline"), 1), "depickle.html")
	_, body, _ := bytes.Cut(fixture.Read(t, saved), []byte("<body"))
	if screen, _, _ := bytes.Cut(body, []byte("<script")); bytes.Contains(screen, []byte("noise")) {
		t.Error("the copy names the file that was open")
	}
	p.visit("file://" + saved)
	p.drop(c.Paths()...)
	p.convertDropped(c)
}

// openSlowly shows the page as far as its program, which arrives when release is called.
func openSlowly(t *testing.T) (p *page, release func()) {
	t.Helper()
	html, released := fixture.Read(t, pagePath(t)), make(chan struct{})
	cut := bytes.Index(html, []byte(`id="program">`)) + 1000
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(html[:cut])
		_ = http.NewResponseController(w).Flush()
		<-released
		_, _ = w.Write(html[cut:])
	}))
	release = sync.OnceFunc(func() { close(released) })
	t.Cleanup(server.Close)
	t.Cleanup(release)
	p = newTab(t)
	_, err := chromedp.Call(p.Context, cdppage.Navigate, cdppage.NavigateParams{URL: server.URL})
	p.must(err)
	p.waitState("loading")
	p.wait(element(id("drop-zone")) + ".checkVisibility() && new Promise(requestAnimationFrame)")
	return p, release
}

func TestFilesGivenBeforeTheProgramStartsAreKept(t *testing.T) {
	t.Parallel()
	c := fixture.Load(t, hostingCase)
	for name, give := range map[string]func(*page){
		"dropped": func(p *page) { p.drop(c.Paths()...) },
		"chosen":  func(p *page) { p.choose(id("file-input"), c.Paths()...) },
	} {
		t.Run(name, func(t *testing.T) {
			p, release := openSlowly(t)
			give(p)
			p.waitState("loading")
			release()
			p.convertDropped(c)
		})
	}
}

func TestSaveToAFolder(t *testing.T) {
	t.Parallel()
	p, c := open(t), fixture.Load(t, hostingCase)
	dir := p.answerPicker()
	p.drop(c.Paths()...)
	p.waitState("ready")
	p.click(id("save-folder"))
	p.waitState("verified")
	p.waitFolder(dir, "config.json", "generation_config.json", "model.safetensors")
	c.CheckOutput(t, dir)
	p.waitStaged(0)
}
