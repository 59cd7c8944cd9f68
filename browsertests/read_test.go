package browsertests

import (
	"archive/zip"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"depickle/internal/testing/fixture"
)

// readsFilesOfAnySize converts a tiny file, one that ends a byte after a block, and one that is read all over.
func (p *page) readsFilesOfAnySize() (last forged) {
	p.t.Helper()
	header := len(fixture.Read(p.t, noisy(p.t, 1, 60_000).path)) - 60_000
	for _, last = range []forged{noisy(p.t, 1, 1), noisy(p.t, 1, 65537-header), scattered(p.t, zip.Store, 19)} {
		p.give("ready", last.path)
		last.isIn(p.t, p.write("convert"))
	}
	return last
}

func TestReadsOfAnySizeAndOrder(t *testing.T) {
	t.Parallel()
	open(t).readsFilesOfAnySize()
}

func touch(path string) error { return os.Chtimes(path, time.Time{}, time.Now().Add(time.Hour)) }

func TestFileChangedAfterTheDrop(t *testing.T) {
	t.Parallel()
	for name, change := range map[string]func(string) error{"rewritten": touch, "removed": os.Remove} {
		t.Run(name, func(t *testing.T) {
			p, input := open(t), noisy(t, 1, 1000).path
			p.give("ready", input)
			p.must(change(input))
			p.fails("convert", "changed")
			p.waitStaged(0)
		})
	}
}

// A stream that is open notices no change, so the file gets one more look before the commit.
func TestFileChangedDuringTheJob(t *testing.T) {
	t.Parallel()
	p, input := open(t), noisy(t, 1, 1000).path
	p.give("ready", input)
	commit := p.holdCommit(func() { p.click(id("convert")) })
	p.must(touch(input))
	commit()
	p.waitText(id("error"), "changed")
	p.waitStaged(0)
}

// A folder has to give the same names in the page as on the command line.
func TestFoldersAreListedAsOnDisk(t *testing.T) {
	t.Parallel()
	run, single := filepath.Join(t.TempDir(), "run é"), noisy(t, 1, 1).path
	names := []string{".metadata", ".git/config", "a/.cache/x", "a/b/c.pt", "a.pt", "z.json"}
	for i := range 130 { // Chromium lists 100 entries at a time.
		names = append(names, fmt.Sprint("many/", i))
	}
	for _, name := range names {
		path := filepath.Join(run, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, []byte(name), 0o666)); err != nil {
			t.Fatal(err)
		}
	}
	onRoutes(t, func(p *page) {
		p.drop(p.t.TempDir())
		p.waitText(id("error"), "no file in that folder")

		p.run(`window.opened = [];
			window.postToWorker = Worker.prototype.postMessage;
			Worker.prototype.postMessage = function (message, ...rest) {
				if (message.files?.length) opened.push(message.files.map(f => f.name + " " + f.blob.size));
				postToWorker.call(this, message, ...rest);
			}; undefined`)
		defer p.run("void (Worker.prototype.postMessage = postToWorker)")
		check := func(paths ...string) {
			p.t.Helper()
			var want []string
			for _, f := range fixture.Files(p.t, paths...) {
				want = append(want, fmt.Sprint(f.Name, " ", f.Size))
			}
			p.wait("opened.length > 0")
			if diff := cmp.Diff(want, eval[[]string](p, "opened.shift()")); diff != "" {
				p.t.Errorf("(-want +got):\n%s", diff)
			}
		}
		p.drop(run, single)
		check(run, single)
		p.choose(id("folder-input"), run)
		check(run)
		for range 2 {
			p.choose(id("file-input"), single)
			check(single)
		}
	}, viaOPFS, viaHTTP, viaDisk)
}
