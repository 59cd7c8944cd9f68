//go:build webkit

package browsertests

import (
	"archive/zip"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"depickle/internal/testing/driver"
	"depickle/internal/testing/fixture"
)

func launchWebKit(t *testing.T) *driver.WebKit {
	t.Helper()
	browser, err := driver.LaunchWebKit(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(browser.Close)
	return browser
}

// offered calls start, and returns a folder with the files that the page then hands to the browser.
// They are caught at the link, because the driver cannot answer the dialog that would save them.
func (d driven) offered(count int, start func()) (dir string) {
	d.t.Helper()
	d.must(d.Eval(`(() => {
		let latest;
		URL.createObjectURL = blob => (latest = blob, "blob:caught");
		const files = [];
		window.caught = new Promise(resolve => HTMLAnchorElement.prototype.click = async function () {
			const name = this.download, bytes = new Uint8Array(await latest.arrayBuffer());
			if (files.push([name, bytes.toBase64()]) === window.expected) resolve(Object.fromEntries(files));
		});
	})()`, nil))
	d.must(d.Eval(fmt.Sprint("window.expected = ", count), nil))
	start()
	var files map[string][]byte
	d.must(d.Eval("window.caught", &files))
	dir = d.t.TempDir()
	for name, data := range files {
		d.must(os.WriteFile(filepath.Join(dir, name), data, 0o666))
	}
	return dir
}

// The driver's sessions are private ones, which have no storage for files. A page on disk reads for its worker.
var webkitRoutes = []route{{"localhost", "memory", viaOPFS.url}, {viaDisk.name, "memory", viaDisk.url}}

func TestWebKitStorage(t *testing.T) {
	browser := launchWebKit(t)
	for _, r := range webkitRoutes {
		t.Run(r.name, func(t *testing.T) {
			d, stored, deflated := drive(t, browser, r.url(t)), scattered(t, zip.Store, 19), scattered(t, zip.Deflate, 14)
			d.cancelAfter(stored, "true")
			stored.isIn(t, d.offered(1, func() { d.must(d.Click(id("download-kept"))) }))

			d = drive(t, browser, r.url(t))
			d.give(stored.path)
			d.diesOf("data.body.fill(0)", stored.path, "worker stopped") // Go cannot read that, and exits.
			d.give(stored.path)
			d.must(os.Remove(stored.path))
			d.must(d.Click(id("convert")))
			d.wait(element(id("error")) + `?.textContent.includes("changed")`)

			d.convert(deflated.path)
			deflated.isIn(t, d.offered(1, func() { d.must(d.Click(id("download-all"))) }))
		})
	}
}

// Even a scan of 100 MB adds some hundred for a while, so the file has to be large for growth to show.
func TestWebKitReadsInBoundedMemory(t *testing.T) {
	const size = 3_000_000_000
	for _, r := range webkitRoutes {
		t.Run(r.name, func(t *testing.T) {
			browser := launchWebKit(t)
			d := drive(t, browser, r.url(t))
			scan := func(size int) {
				d.give(zeros(t, 1, size/4))
				d.must(d.Click(id("job-inspect")))
				d.must(d.Click(id("scan")))
				d.wait(`document.body.textContent.includes("read in full")`)
			}
			scan(100_000_000) // The first also starts the helpers, and has the program compiled.
			stop := driver.WatchProcesses(browser.PID())
			scan(size)
			added := stop()
			t.Logf("%d MiB added", added>>20)
			if added > size/4 {
				t.Error("memory grows with the file")
			}
		})
	}
}

func TestWebKitJobs(t *testing.T) {
	browser := launchWebKit(t)
	for _, r := range webkitRoutes {
		name, url := r.name, r.url(t)
		for job, example := range map[string]string{"convert": "gpt2/nano-gpt-plain", "merge": "lora/merge-plain"} {
			t.Run(name+"/"+job, func(t *testing.T) {
				d, c := drive(t, browser, url), fixture.Load(t, example)
				names := d.write(job, c)
				c.CheckOutput(t, d.offered(len(names), func() { d.must(d.Click(id("download-all"))) }))
			})
		}
		t.Run(name+"/gradient_ghost", func(t *testing.T) { drive(t, browser, url).judge(fixture.Load(t, "ghost/warn")) })
		t.Run(name+"/compare", func(t *testing.T) {
			d := drive(t, browser, url)
			d.give(fixture.Load(t, "compare/small-differences").Paths()...)
			d.wait(element("[data-verdict=different]"))
		})
		t.Run(name+"/sample", func(t *testing.T) {
			d := drive(t, browser, url)
			d.must(d.Click(id("sample-trained-adapter")))
			d.wait(element(id("loss-curve")))
			if dir := os.Getenv("SCREENSHOTS"); dir != "" {
				picture, err := browser.Screenshot()
				d.must(err)
				d.must(os.WriteFile(filepath.Join(dir, "webkit.png"), picture, 0o666))
			}
			d.must(d.Click(id("job-inspect")))
			d.must(d.Click(id("scan")))
			d.wait(`document.body.textContent.includes("read in full")`)
		})
	}
}
