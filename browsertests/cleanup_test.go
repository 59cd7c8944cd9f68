package browsertests

import (
	"context"
	"io/fs"
	"path/filepath"
	"testing"
	"time"

	cdppage "github.com/chromedp/cdproto/page"
	"github.com/chromedp/chromedp"
)

// crash kills the tab's process, so that the page has no chance to tidy up.
func (p *page) crash() {
	ctx, cancel := context.WithTimeout(p.Context, time.Second)
	defer cancel()
	_, _ = chromedp.Call(ctx, cdppage.Crash, struct{}{}) // No answer comes.
	p.Close()
}

// bytesOnDisk adds up the shared profile's storage.
func bytesOnDisk() (total int64) {
	for _, store := range []string{"File System", "IndexedDB", "WebStorage", "blob_storage"} {
		_ = filepath.Walk(filepath.Join(workDir, "profile", "Default", store), func(_ string, info fs.FileInfo, err error) error {
			if err == nil {
				total += info.Size()
			}
			return nil // Files come and go meanwhile.
		})
	}
	return total
}

func TestClearGivesTheDiskBack(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			const size = 40 << 20
			e := openExercise(t, r.url(t, exerciseSite))
			e.give(noise(t, 0, size))
			e.ask(command{"do": "copy"}, "ok")
			e.waitStaged(1)
			full := bytesOnDisk()
			e.send(command{"do": "clear"})
			e.waitStaged(0)
			for deadline := time.Now().Add(e.Timeout); bytesOnDisk() > full-size*9/10; time.Sleep(50 * time.Millisecond) {
				if time.Now().After(deadline) {
					t.Fatalf("the profile went from %d only to %d bytes", full, bytesOnDisk())
				}
			}
			e.send(command{"do": "download"})
			e.expect("Failed", "output-gone")
		})
	}
}

func TestClearSparesADownload(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			e, input, dir := openExercise(t, r.url(t, exerciseSite)), noise(t, 0, oddSize), t.TempDir()
			e.give(input)
			e.ask(command{"do": "copy", "outputs": 3}, "ok")
			e.must(e.Download(dir, 3, func() error {
				e.run(commandScript(command{"do": "download"}) + ";" + commandScript(command{"do": "clear"}))
				return nil
			}))
			sameFile(t, filepath.Join(dir, "copy-2"), input)
			e.waitStaged(0)
			e.wait("localStorage.length === 0")
		})
	}
}

func TestCancelRemovesOnlyWhatIsUnfinished(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			e, input := openExercise(t, r.url(t, exerciseSite)), noise(t, 0, 1<<20)
			e.give(input)
			e.ask(command{"do": "copy"}, "ok")
			e.ask(command{"do": "stall"}, "stalled")
			e.waitStaged(2)
			e.send(command{"do": "cancel"})
			e.ask(command{"do": "read"}, "ok")
			e.waitStaged(1)
			e.downloadCopies(1, input)
		})
	}
}

func TestNextStartRemovesACrashedTabsCopiesButNoOthers(t *testing.T) {
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			url, input := r.url(t, exerciseSite), noise(t, 0, 1<<20)
			stage := func() *exercise {
				e := openExercise(t, url)
				e.give(input)
				e.ask(command{"do": "copy"}, "ok")
				return e
			}
			stage().crash()
			living := stage()
			living.waitStaged(1)
			own := eval[[]string](living.page, stagedAreas)[0]

			other := stage()
			other.waitStaged(2)
			other.send(command{"do": "clear"})
			other.waitStaged(1)
			if left := eval[[]string](living.page, stagedAreas)[0]; left != own {
				t.Errorf("%s is left, want %s", left, own)
			}
			living.downloadCopies(1, input)
			living.Close()
			other.waitStaged(0)
		})
	}
}
