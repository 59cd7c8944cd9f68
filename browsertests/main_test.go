package browsertests

import (
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"depickle/internal/testing/driver"
)

// workDir holds the shared browser's profile.
var workDir string

var closeBrowser = func() {}

func TestMain(m *testing.M) {
	var err error
	if workDir, err = os.MkdirTemp("", "depickle-test-"); err != nil {
		panic(err)
	}
	defer os.RemoveAll(workDir)
	defer func() { closeBrowser() }()
	m.Run()
}

// sharedBrowser serves all tests. Each has its own port, and so its own storage.
var sharedBrowser = sync.OnceValues(func() (*driver.Chrome, error) {
	browser, err := driver.LaunchChrome(workDir)
	if err == nil {
		closeBrowser = browser.Close
	}
	return browser, err
})

// A site builds a page once and returns its path.
type site func() (string, error)

var product = siteOf("./cmd/wasm")

// siteOf returns the page that runs a Go package, given from the top of the checkout.
// The page stays in .cache, and is built again only when a source is newer.
func siteOf(program string) site {
	return sync.OnceValues(func() (string, error) {
		path, err := filepath.Abs(filepath.Join("..", ".cache", "pages", filepath.Base(program), "index.html"))
		if err != nil {
			return "", err
		}
		changed, err := lastChange("app", "cmd/wasm", "core", "internal", "web", "go.mod")
		if built, missing := os.Stat(path); err != nil || missing == nil && built.ModTime().After(changed) {
			return path, err
		}
		began, build := time.Now(), exec.Command("go", "run", "./web", "-program", program, "-o", path)
		build.Dir = ".."
		if output, err := build.CombinedOutput(); err != nil {
			return "", fmt.Errorf("building the page: %w\n%s", err, output)
		}
		return path, os.Chtimes(path, began, began) // An edit during the build has to count.
	})
}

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

func (s site) path(tb testing.TB) string {
	tb.Helper()
	path, err := s()
	if err != nil {
		tb.Fatal(err)
	}
	return path
}

// serve returns the address of a plain static host for the page, on an origin of its own.
func (s site) serve(tb testing.TB) string {
	tb.Helper()
	server := httptest.NewServer(http.FileServer(http.Dir(filepath.Dir(s.path(tb)))))
	tb.Cleanup(server.Close)
	return server.URL + "/"
}
