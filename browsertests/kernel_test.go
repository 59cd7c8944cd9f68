package browsertests

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/driver"
)

func TestKernelsUnderWasm(t *testing.T) {
	t.Parallel()
	tab := openKernelTests(t)
	for _, module := range []string{"simd.wasm", "fused.wasm"} {
		t.Run("with "+module, func(t *testing.T) {
			if output := runKernelTests(t, tab, module, "-test.v"); !strings.Contains(output, "with vector routines") {
				t.Errorf("the SIMD module was not used:\n%s", output)
			}
		})
	}
	t.Run("without", func(t *testing.T) {
		if output := runKernelTests(t, tab, "simd/bytes.wat", "-test.v"); strings.Contains(output, "with vector routines") {
			t.Errorf("the SIMD module was used:\n%s", output)
		}
	})
}

// BenchmarkKernelsUnderWasm prints the kernel package's own benchmarks, as run in the browser.
func BenchmarkKernelsUnderWasm(b *testing.B) {
	fmt.Print(runKernelTests(b, openKernelTests(b), "fused.wasm", "-test.run=^$", "-test.bench=."))
}

// openKernelTests builds the kernel package's tests for wasm, and opens a tab that can run them.
func openKernelTests(tb testing.TB) *driver.Tab {
	tb.Helper()
	must := func(err error) {
		tb.Helper()
		if err != nil {
			tb.Fatal(err)
		}
	}
	// Listing the sources tells go test's cache that the result depends on them.
	_, err := os.ReadDir("../core/internal/kernel")
	must(err)
	dir := tb.TempDir()
	// With -trimpath, the standard library is the one that was compiled for the page.
	build := exec.Command("go", "test", "-c", "-trimpath", "-o", filepath.Join(dir, "tests.wasm"), "../core/internal/kernel")
	build.Env = append(os.Environ(), "GOOS=js", "GOARCH=wasm")
	if output, err := build.CombinedOutput(); err != nil {
		tb.Fatalf("building the tests: %v\n%s", err, output)
	}
	goRoot, err := exec.Command("go", "env", "GOROOT").Output()
	must(err)

	mux := http.NewServeMux()
	for prefix, folder := range map[string]string{"/tests/": dir, "/web/": "../web", "/go/": strings.TrimSpace(string(goRoot)) + "/lib/wasm"} {
		mux.Handle(prefix, http.StripPrefix(prefix, http.FileServer(http.Dir(folder))))
	}
	mux.HandleFunc("/", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, `<!doctype html><script src="go/wasm_exec.js"></script><script src="web/simd.js"></script>`)
	})
	server := httptest.NewServer(mux)
	tb.Cleanup(server.Close)

	tab, err := browserOf(tb).NewTab()
	must(err)
	tb.Cleanup(tab.Close)
	tab.Timeout = 5 * time.Minute
	must(tab.Do(chromedp.Navigate(server.URL)))
	return tab
}

// runKernelTests returns the output of a run that passed. To a browser
// without SIMD the module is invalid, so giving its source instead imitates one.
func runKernelTests(tb testing.TB, tab *driver.Tab, module string, args ...string) string {
	tb.Helper()
	argv, _ := json.Marshal(append([]string{"tests"}, args...))
	output, err := driver.Eval[string](tab, fmt.Sprintf(`(async (argv, name) => {
		let output = "";
		fs.writeSync = (fd, bytes) => (output += new TextDecoder().decode(bytes), bytes.length);
		const go = Object.assign(new Go(), {argv, exit: code => output += "exit status " + code});
		const program = await WebAssembly.compileStreaming(fetch("tests/tests.wasm"));
		const module = await (await fetch("web/" + name)).arrayBuffer();
		await go.run(await instantiateWithSIMD(program, go.importObject, module));
		return output;
	})(%s, %q)`, argv, module))
	if err != nil || !strings.HasSuffix(output, "PASS\nexit status 0") {
		tb.Fatalf("the kernels' tests failed (%v):\n%s", err, output)
	}
	return output
}
