//go:build firefox

package browsertests

import (
	"archive/zip"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"depickle/internal/testing/driver"
	"depickle/internal/testing/fixture"
)

func launchFirefox(t *testing.T) *driver.Firefox {
	t.Helper()
	browser, err := driver.LaunchFirefox(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(browser.Close)
	return browser
}

// collect waits for downloads to finish, and returns a folder with them.
func collect(t *testing.T, browser *driver.Firefox, names ...string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	for deadline := time.Now().Add(time.Minute); len(names) > 0; time.Sleep(50 * time.Millisecond) {
		path := filepath.Join(browser.Downloads, names[0])
		unfinished, _ := filepath.Glob(filepath.Join(browser.Downloads, "*.part"))
		if info, err := os.Stat(path); err == nil && info.Size() > 0 && len(unfinished) == 0 {
			if err := os.Rename(path, filepath.Join(dir, names[0])); err != nil {
				t.Fatal(err)
			}
			names = names[1:]
		} else if time.Now().After(deadline) {
			t.Fatalf("%s was not downloaded", names[0])
		}
	}
	return dir
}

// Firefox has OPFS for a page on disk too.
var firefoxRoutes = []route{viaOPFS, viaHTTP, {viaDisk.name, "opfs", viaDisk.url}}

func TestFirefoxStorage(t *testing.T) {
	browser, stored, deflated := launchFirefox(t), scattered(t, zip.Store, 19), scattered(t, zip.Deflate, 14)
	staged := func(count int) string {
		return fmt.Sprintf("%s.then(areas => areas.length === %d)", stagedAreas, count)
	}
	for _, r := range firefoxRoutes {
		t.Run(r.name, func(t *testing.T) {
			d := drive(t, browser, r.url(t))
			d.cancelAfter(stored, staged(2))
			d.wait(staged(1))
			d.wait(stagesIn(r.store))
			d.must(d.Eval("void ("+element(id("download-kept"))+".click(), "+element(id("clear"))+".click())", nil))
			stored.isIn(t, collect(t, browser, "model.safetensors"))
			d.wait(staged(0))

			d.convert(deflated.path)
			d.wait(staged(2)) // with its scratch space
			d.must(d.Click(id("download-all")))
			deflated.isIn(t, collect(t, browser, "model.safetensors"))
			d.diesOf("(function deeper() { deeper() })()", stored.path, "recursion")
		})
	}
}

func TestFirefoxJobs(t *testing.T) {
	browser := launchFirefox(t)
	write := func(t *testing.T, r route, job string, c fixture.Case) {
		t.Helper()
		d := drive(t, browser, r.url(t))
		names := d.write(job, c)
		d.must(d.Click(id("download-all")))
		c.CheckOutput(t, collect(t, browser, names...))
	}
	for _, r := range firefoxRoutes {
		t.Run(r.name, func(t *testing.T) {
			t.Run("convert", func(t *testing.T) { write(t, r, "convert", fixture.Load(t, "gpt2/nano-gpt-plain")) })
			t.Run("merge", func(t *testing.T) { write(t, r, "merge", fixture.Load(t, "lora/merge-plain")) })
			t.Run("gradient_ghost", func(t *testing.T) { drive(t, browser, r.url(t)).judge(fixture.Load(t, "ghost/warn")) })
			t.Run("try", func(t *testing.T) {
				drive(t, browser, r.url(t)).tryAdapter(fixture.Load(t, "forward/lora-on-bf16"))
			})
		})
	}
}
