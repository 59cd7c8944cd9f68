//go:build firefox

package browsertests

import (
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
	browser, input := launchFirefox(t), noise(t, 0, oddSize)
	for _, r := range firefoxRoutes {
		t.Run(r.name, func(t *testing.T) {
			d := drive(t, browser, r.url(t, exerciseSite))
			d.exerciseStore(r.store, input)
			d.wait(stagedAreas + ".then(areas => areas.length === 1)")
			d.send(command{"do": "download"})
			d.send(command{"do": "clear"})
			sameFile(t, filepath.Join(collect(t, browser, "copy-0", "copy-1"), "copy-1"), input)
			d.wait(stagedAreas + ".then(areas => areas.length === 0)")
			d.send(command{"do": "overflow"})
			d.expect("Crashed", 0, "recursion")
		})
	}
}

func TestFirefoxJobs(t *testing.T) {
	browser := launchFirefox(t)
	write := func(t *testing.T, r route, job string, c fixture.Case) {
		t.Helper()
		d := drive(t, browser, r.url(t, product))
		names := d.write(job, c)
		d.must(d.Click(id("download-all")))
		c.CheckOutput(t, collect(t, browser, names...))
	}
	for _, r := range firefoxRoutes {
		t.Run(r.name, func(t *testing.T) {
			t.Run("convert", func(t *testing.T) { write(t, r, "convert", fixture.Load(t, "gpt2/nano-gpt-plain")) })
			t.Run("merge", func(t *testing.T) { write(t, r, "merge", fixture.Load(t, "lora/merge-plain")) })
			t.Run("gradient_ghost", func(t *testing.T) { drive(t, browser, r.url(t, product)).judge(fixture.Load(t, "ghost/warn")) })
			t.Run("try", func(t *testing.T) {
				drive(t, browser, r.url(t, product)).tryAdapter(fixture.Load(t, "forward/lora-on-bf16"))
			})
		})
	}
}
