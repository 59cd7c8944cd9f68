//go:build firefox

package browsertests

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"depickle/internal/firefox"
	"depickle/internal/fixture"
)

// A fox is Firefox's one tab, which fails its test when a step fails.
type fox struct {
	*firefox.Browser
	t *testing.T
}

func launchFirefox(t *testing.T) *firefox.Browser {
	t.Helper()
	browser, err := firefox.Launch(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(browser.Close)
	return browser
}

func visitInFirefox(t *testing.T, browser *firefox.Browser, url string) fox {
	t.Helper()
	f := fox{browser, t}
	f.must(f.Navigate(url))
	f.waitState("empty")
	return f
}

func (f fox) must(err error) {
	f.t.Helper()
	if err != nil {
		var shown string
		_ = f.Eval("document.querySelector('#log')?.textContent ?? document.body.innerText.slice(0, 3000)", &shown)
		f.t.Fatalf("%v; the page shows:\n%s", err, shown)
	}
}

func (f fox) text(expression string) (text string) {
	f.t.Helper()
	f.must(f.Wait(expression))
	f.must(f.Eval(expression+".textContent", &text))
	return text
}

func (f fox) waitState(want string) {
	f.t.Helper()
	state, got := element(id("status"))+"?.dataset.state", ""
	f.must(f.Wait(fmt.Sprintf(`[%q, "failed"].includes(%s)`, want, state)))
	if f.must(f.Eval(state, &got)); got != want {
		f.must(fmt.Errorf("the state is %s, want %s", got, want))
	}
}

// give chooses files, and those in folders. No driver can drag into Firefox or work its folder dialog.
func (f fox) give(paths ...string) {
	f.t.Helper()
	var files []string
	for _, path := range paths {
		inside, _ := filepath.Glob(filepath.Join(path, "*"))
		if len(inside) == 0 {
			inside = []string{path}
		}
		files = append(files, inside...)
	}
	f.must(f.Choose(id("file-input"), files...))
	f.waitState("ready")
}

// collect waits for downloads to finish, and returns a folder with them.
func (f fox) collect(names ...string) (dir string) {
	f.t.Helper()
	dir = f.t.TempDir()
	for deadline := time.Now().Add(time.Minute); len(names) > 0; time.Sleep(50 * time.Millisecond) {
		path := filepath.Join(f.Downloads, names[0])
		unfinished, _ := filepath.Glob(filepath.Join(f.Downloads, "*.part"))
		if info, err := os.Stat(path); err == nil && info.Size() > 0 && len(unfinished) == 0 {
			f.must(os.Rename(path, filepath.Join(dir, names[0])))
			names = names[1:]
		} else if time.Now().After(deadline) {
			f.must(fmt.Errorf("%s was not downloaded", names[0]))
		}
	}
	return dir
}

// Firefox has OPFS for a page on disk too.
var firefoxRoutes = []route{viaOPFS, viaHTTP, {viaDisk.name, "opfs", viaDisk.url}}

func TestFirefoxStorage(t *testing.T) {
	browser, input := launchFirefox(t), noise(t, 0, oddSize)
	for _, r := range firefoxRoutes {
		t.Run(r.name, func(t *testing.T) {
			f := visitInFirefox(t, browser, r.url(t, exerciseSite))
			expect := func(event string, index int, want string) {
				t.Helper()
				if got := f.text(fmt.Sprintf(`document.querySelectorAll("#log .%s")[%d]`, event, index)); !strings.Contains(got, want) {
					t.Fatalf("%s: got %s, want %s", event, got, want)
				}
			}
			send := func(c command) { t.Helper(); f.must(f.Eval(commandScript(c), nil)) }
			expect("Abilities", 0, `"Store":"`+r.store)
			f.must(f.Choose("#files", input))
			expect("Dropped", 0, "noise")
			send(command{"do": "sample"})
			expect("Replied", 0, sampleSum(t, input, 0))
			send(command{"do": "scratch"})
			expect("Replied", 1, "ok")
			send(command{"do": "copy", "outputs": 2})
			expect("Replied", 2, "ok")
			send(command{"do": "stall"})
			expect("Replied", 3, "stalled")
			send(command{"do": "cancel"})
			f.must(f.Wait(stagedAreas + ".then(areas => areas.length === 1)"))
			send(command{"do": "download"})
			send(command{"do": "clear"})
			sameFile(t, filepath.Join(f.collect("copy-0", "copy-1"), "copy-1"), input)
			f.must(f.Wait(stagedAreas + ".then(areas => areas.length === 0)"))
			send(command{"do": "overflow"})
			expect("Crashed", 0, "recursion")
		})
	}
}

func TestFirefoxJobs(t *testing.T) {
	browser := launchFirefox(t)
	write := func(t *testing.T, r route, job string, c fixture.Case) {
		t.Helper()
		f := visitInFirefox(t, browser, r.url(t, product))
		f.give(c.Paths()...)
		f.must(f.Click(id(job)))
		f.waitState("verified")
		var names []string
		f.must(f.Eval(outputNames, &names))
		f.must(f.Click(id("download-all")))
		c.CheckOutput(t, f.collect(names...))
	}
	for _, r := range firefoxRoutes {
		t.Run(r.name, func(t *testing.T) {
			t.Run("convert", func(t *testing.T) { write(t, r, "convert", fixture.Load(t, "gpt2/nano-gpt-plain")) })
			t.Run("merge", func(t *testing.T) { write(t, r, "merge", fixture.Load(t, "lora/merge-plain")) })
			t.Run("gradient_ghost", func(t *testing.T) {
				c, f := fixture.Load(t, "ghost/warn"), visitInFirefox(t, browser, r.url(t, product))
				f.give(c.Paths()...)
				if got, want := f.text(element(id("ghost-verdict"))), c.Ghost["verdict"].(string); !strings.Contains(got, want) {
					t.Errorf("got the verdict %q, want %s", got, want)
				}
			})
		})
	}
}
