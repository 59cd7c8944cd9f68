package browsertests

import (
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"depickle/internal/testing/driver"
)

// workDir holds the built pages and the shared browser's profile.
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
func siteOf(program string) site {
	return sync.OnceValues(func() (string, error) {
		// go test reuses a result until a file that the test itself looked at changes.
		for _, dir := range []string{"app", "cmd/wasm", "core", "internal", "web", program} {
			if err := filepath.Walk(filepath.Join("..", dir), func(_ string, _ fs.FileInfo, err error) error { return err }); err != nil {
				return "", err
			}
		}
		path := filepath.Join(workDir, filepath.Base(program), "index.html")
		build := exec.Command("go", "run", "./web", "-program", program, "-o", path)
		build.Dir = ".."
		if output, err := build.CombinedOutput(); err != nil {
			return "", fmt.Errorf("building the page: %w\n%s", err, output)
		}
		return path, nil
	})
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
