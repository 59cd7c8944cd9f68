package browsertests

import (
	"flag"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
)

// A browser serves one test after another, since it has one focus and one folder for downloads.
type browser struct {
	*driver.Chrome // nil until a test needs it
	dir            string
	// idle holds, for each route, tabs that show the first screen. Loading the page takes longer than most tests do.
	idle map[string][]*driver.Tab
}

var (
	// A test leaves a core idle while it waits for its browser, so several run at once.
	freeBrowsers = make(chan *browser, min(runtime.GOMAXPROCS(0), 4))
	lentBrowsers sync.Map // by the name of a top-level test
)

func TestMain(m *testing.M) {
	all := make([]browser, cap(freeBrowsers))
	for i := range all {
		freeBrowsers <- &all[i]
		defer all[i].close()
	}
	m.Run()
}

// browserOf returns the browser that a test has to itself, with its subtests.
func browserOf(tb testing.TB) *browser {
	tb.Helper()
	test, _, _ := strings.Cut(tb.Name(), "/")
	if lent, ok := lentBrowsers.Load(test); ok {
		return lent.(*browser)
	}
	b := <-freeBrowsers
	lentBrowsers.Store(test, b)
	tb.Cleanup(func() {
		lentBrowsers.Delete(test)
		freeBrowsers <- b
	})
	if b.Chrome == nil {
		if err := b.launch(); err != nil {
			tb.Fatal(err)
		}
	}
	return b
}

func (b *browser) launch() (err error) {
	var thrifty []chromedp.ExecAllocatorOption
	if flag.Lookup("test.bench").Value.String() == "" {
		// Compiling the program costs more than most tests do. So tabs share it, and only its hottest loops are optimised.
		thrifty = append(thrifty, chromedp.Flag("process-per-site", true), chromedp.Flag("js-flags", "--wasm-tiering-budget=500000000"))
	}
	b.close() // An earlier attempt has left its folder.
	if b.dir, err = os.MkdirTemp("", "depickle-test-"); err != nil {
		return err
	}
	b.idle = map[string][]*driver.Tab{}
	b.Chrome, err = driver.LaunchChrome(b.dir, thrifty...)
	return err
}

func (b *browser) close() {
	if b.Chrome != nil {
		b.Close()
	}
	_ = os.RemoveAll(b.dir)
}
