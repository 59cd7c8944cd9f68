package browsertests

import (
	"archive/zip"
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	cdppage "github.com/chromedp/cdproto/page"
	"github.com/chromedp/cdproto/storage"
	"github.com/chromedp/chromedp"

	"depickle/internal/testing/fixture"
)

// JavaScript for the names of what the page has staged on its origin, in each store and in both.
const (
	inOPFS      = `(async () => Array.fromAsync((await navigator.storage?.getDirectory().catch(() => null))?.keys() ?? []))()`
	inIndexedDB = `indexedDB.databases().then(all => all.map(d => d.name))`
	isArea      = `name => name.startsWith("depickle-") && name.includes(".")`
	stagedAreas = `Promise.all([` + inOPFS + `, ` + inIndexedDB + `]).then(names => names.flat().filter(` + isArea + `))`
)

// stagesIn is JavaScript for whether all that is staged, and not nothing, is in this store. What is in memory does not show.
func stagesIn(store string) string {
	return fmt.Sprintf(`Promise.all([%s, %s]).then(([opfs, db]) => opfs.some(%s) === %t && db.some(%[3]s) === %[5]t)`,
		inOPFS, inIndexedDB, isArea, store == "opfs", store == "indexeddb")
}

// waitStaged waits until there are so many areas of this test's.
func (p *page) waitStaged(count int) {
	p.t.Helper()
	p.wait(fmt.Sprintf("%s.then(areas => areas.filter(name => !%q.split(' ').includes(name)).length === %d)", stagedAreas, strings.Join(p.stagedBefore, " "), count))
}

// answerPicker makes the folder picker answer with a new folder on disk. No test
// can work the dialog, but a drop gives the same kind of handle.
func (p *page) answerPicker() (dir string) {
	p.t.Helper()
	dir = filepath.Join(p.t.TempDir(), "picked")
	p.must(os.Mkdir(dir, 0o777))
	p.run(`window.picked = null;
		addEventListener("drop", event => {
			event.preventDefault();
			event.stopPropagation();
			window.picked = event.dataTransfer.items[0].getAsFileSystemHandle();
			window.showDirectoryPicker = () => picked;
			dispatchEvent(new PointerEvent("pointermove"));
		}, {capture: true, once: true})`)
	p.drop(dir)
	p.wait("window.picked")
	return dir
}

// waitFolder waits until a folder holds just these names, in order.
func (p *page) waitFolder(dir string, want ...string) {
	p.t.Helper()
	for deadline := time.Now().Add(p.Timeout); ; time.Sleep(20 * time.Millisecond) {
		got, err := fs.Glob(os.DirFS(dir), "*")
		if p.must(err); slices.Equal(got, want) {
			return
		}
		if time.Now().After(deadline) {
			p.t.Fatalf("the folder holds %q, want %q", got, want)
		}
	}
}

func sameFile(tb testing.TB, got, want string) {
	tb.Helper()
	if !bytes.Equal(fixture.Read(tb, got), fixture.Read(tb, want)) {
		tb.Errorf("%s differs from %s", got, want)
	}
}

// crash kills the tab's process, so that the page has no chance to tidy up.
func (p *page) crash() {
	ctx, cancel := context.WithTimeout(p.Context, time.Second)
	defer cancel()
	_, _ = chromedp.Call(ctx, cdppage.Crash, struct{}{}) // No answer comes.
	p.Close()
}

// bytesOnDisk adds up the storage of the browser's profile.
func (p *page) bytesOnDisk() (total int64) {
	for _, store := range []string{"File System", "IndexedDB", "WebStorage", "blob_storage"} {
		_ = filepath.Walk(filepath.Join(browserOf(p.t).dir, "profile", "Default", store), func(_ string, info fs.FileInfo, err error) error {
			if err == nil {
				total += info.Size()
			}
			return nil // Files come and go meanwhile.
		})
	}
	return total
}

func (p *page) limitQuotaOf(origin string, bytes float64) {
	p.t.Helper()
	_, err := chromedp.Call(p.Context, storage.OverrideQuotaForOrigin, storage.OverrideQuotaForOriginParams{Origin: origin, QuotaSize: &bytes})
	p.must(err)
}

// fails starts a job that has to end in an error with this text, and offer nothing.
func (p *page) fails(button, cause string) {
	p.t.Helper()
	p.run(`document.querySelector("#problem")?.remove()`) // That of the last try may say the same.
	p.click(id(button))
	p.waitText(id("error"), cause)
	p.waitState("failed")
	p.check("!" + element(id("download")))
}

// busyForEver keeps a worker from hearing anything.
const busyForEver = `for (;;);`

func TestOutputsAndScratchSpaceInEachStore(t *testing.T) {
	t.Parallel()
	stored, deflated := scattered(t, zip.Store, 19), scattered(t, zip.Deflate, 14)
	for _, r := range []route{viaOPFS, viaHTTP, viaDisk} {
		t.Run(r.name, func(t *testing.T) {
			p := r.open(t)
			p.give("ready", stored.path)
			p.fill(id("max-shard-size"), "10MB\t")
			p.waitText(id("plan"), "model-00002-of")
			stored.isIn(t, p.write("convert"))
			p.check(stagesIn(r.store))

			p.give("ready", deflated.path)
			deflated.isIn(t, p.write("convert"))
			p.waitStaged(3) // The scratch space stays for as long as its file is open.

			p.give("ready", fixture.Load(t, "refuse/flipped-byte").Paths()...)
			p.fails("convert", "checksum")
			p.waitStaged(3)
		})
	}
}

func TestEmptyOutput(t *testing.T) {
	t.Parallel()
	onRoutes(t, func(p *page) {
		dir := p.copyOf("forward/trained-llama/model")
		p.writeFile(dir, "chat_template.jinja", nil)
		p.give("ready", dir)
		if got := fixture.Read(p.t, filepath.Join(p.write("convert"), "chat_template.jinja")); len(got) > 0 {
			p.t.Errorf("it holds %q", got)
		}
	}, viaOPFS, viaHTTP)
}

func TestClearGivesTheDiskBack(t *testing.T) {
	t.Parallel()
	const size = 40 << 20
	model := noisy(t, 1, size)
	onRoutes(t, func(p *page) {
		p.give("ready", model.path)
		p.convertOnly()
		p.waitStaged(1)
		full := p.bytesOnDisk()
		p.click(id("clear"))
		p.click(id("clear-anyway"))
		p.waitStaged(0)
		for deadline := time.Now().Add(p.Timeout); p.bytesOnDisk() > full-size*9/10; time.Sleep(50 * time.Millisecond) {
			if time.Now().After(deadline) {
				p.t.Fatalf("the profile went from %d only to %d bytes", full, p.bytesOnDisk())
			}
		}
	}, viaOPFS, viaHTTP)
}

func TestClearSparesADownload(t *testing.T) {
	t.Parallel()
	model := noisy(t, 3, 4<<20)
	onRoutes(t, func(p *page) {
		p.give("ready", model.path)
		p.fill(id("max-shard-size"), "5MB\t")
		p.waitText(id("plan"), "model-00003-of")
		p.convertOnly()
		dir := p.t.TempDir()
		p.must(p.Download(dir, p.count(id("download")), func() error {
			p.run(element(id("download-all")) + ".click(); " + element(id("clear")) + ".click()")
			return nil
		}))
		model.isIn(p.t, dir)
		p.waitStaged(0)
		p.wait("localStorage.length === 0")
	}, viaOPFS, viaHTTP)
}

func TestCancelRemovesOnlyWhatIsUnfinished(t *testing.T) {
	t.Parallel()
	model := noisy(t, 1, 2<<20)
	onRoutes(t, func(p *page) {
		p.give("ready", model.path)
		p.convertOnly()
		p.give("ready", model.path)
		p.onLargeRead(p.worker(), busyForEver)
		p.click(id("convert"))
		p.waitStaged(2)
		p.click(id("cancel"))
		p.waitState("ready")
		p.waitStaged(1)
		model.isIn(p.t, p.download(id("download-kept"), 1)) // It has outlived its worker.
	}, viaOPFS, viaHTTP)
}

func TestNextStartRemovesACrashedTabsCopiesButNoOthers(t *testing.T) {
	t.Parallel()
	model := noisy(t, 1, 1000)
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			// A crash takes all tabs of its site with it. Only one name is insecure, so there the idle ones go first.
			url := strings.Replace(r.url(t), "127.0.0.1", "localhost", 1)
			if r.name == viaHTTP.name {
				idle := browserOf(t).idle
				for _, tab := range idle[r.name] {
					tab.Close()
				}
				delete(idle, r.name)
			}
			stage := func() *page {
				p := newTab(t)
				p.visit(url)
				p.give("ready", model.path)
				p.convertOnly()
				return p
			}
			stage().crash()
			living := stage()
			living.waitStaged(1)
			own := eval[[]string](living, stagedAreas)[0]

			other := stage()
			other.waitStaged(2)
			other.click(id("clear"))
			other.click(id("clear-anyway"))
			other.waitStaged(1)
			if left := eval[[]string](living, stagedAreas)[0]; left != own {
				t.Errorf("%s is left, want %s", left, own)
			}
			living.bringToFront()
			model.isIn(t, living.downloadOutputs())
			living.Close()
			other.waitStaged(0)
		})
	}
}

func TestWithoutStorageSmallOutputsStayInMemory(t *testing.T) {
	t.Parallel()
	const deny = `Object.defineProperty(globalThis, "indexedDB", {get() { throw new DOMException("denied", "SecurityError") }})`
	p, model := newTab(t), noisy(t, 1, oddSize)
	p.beforeLoad(deny)
	p.inWorkersFirst(deny)
	p.visit(viaHTTP.url(t))
	p.give("ready", model.path)
	model.isIn(t, p.write("convert"))
	p.give("ready", zeros(t, 1, 75<<20))
	p.fails("convert", "in memory")
}

func TestPickedFolder(t *testing.T) {
	t.Parallel()
	p, model := open(t), noisy(t, 2, oddSize/2)
	dir := p.answerPicker()
	p.giveCase("refuse/flipped-byte")
	p.fails("save-folder", "checksum")
	p.waitFolder(dir)

	p.give("ready", model.path)
	p.onLargeRead(p.worker(), busyForEver)
	p.click(id("save-folder"))
	p.waitFolder(dir, "model.safetensors", "model.safetensors.crswap")
	p.click(id("cancel"))
	p.waitFolder(dir)

	p.click(id("save-folder"))
	p.waitText(id("saved"), "picked")
	p.give("ready", noisy(t, 1, 10).path)
	p.fails("save-folder", "picked/model.safetensors exists")
	p.click(id("clear"))
	p.waitState("empty")
	p.give("ready", model.path)
	p.waitFolder(dir, "model.safetensors")
	model.isIn(t, dir)

	p.must(os.RemoveAll(dir))
	p.fails("save-folder", "deleted or moved")
}

// The tensors are written in the order of the source, and lie in that of their names. So the first write is the furthest.
func TestOffsetsPast4GiB(t *testing.T) {
	t.Parallel()
	const hole = 4 << 30
	p, path := open(t), filepath.Join(t.TempDir(), "hollow.safetensors")
	writeHollow(t, path, []string{bytesEntry("z", 0, 4), bytesEntry("a", 4, hole), bytesEntry("b", 4+hole, 4)}, hole+8)
	writeAtEnd(t, path, []byte{7, 8, 9, 10})
	p.give("ready", path)
	p.show("inspect")
	p.click(atPath("branch", "b"))
	p.waitText(id("first-values"), "7, 8, 9, 10")

	p.show("convert")
	workers := p.workers()
	for _, worker := range workers {
		p.runIn(worker, `{
			const write = FileSystemSyncAccessHandle.prototype.write;
			FileSystemSyncAccessHandle.prototype.write = function (bytes, {at}) {
				if (bytes.length === 4) new BroadcastChannel("writes").postMessage([at, this.getSize()]);
				return write.call(this, bytes, {at});
			};
		}`)
	}
	p.run(`void (window.furthest = new Promise(resolve => (window.writes = new BroadcastChannel("writes")).onmessage = ({data}) => resolve(data)))`)
	p.click(id("convert"))
	if got := eval[[2]int64](p, "furthest"); got[0] < hole || got[0]+4 != got[1] {
		t.Errorf("the last 4 bytes go to %d in a file of %d", got[0], got[1])
	}
	p.click(id("cancel"))
	p.waitStaged(0)
}

// claimRoom keeps the page from refusing beforehand what will not fit.
const claimRoom = `if (navigator.storage) navigator.storage.estimate = async () => ({quota: 2 ** 40, usage: 0})`

func TestFullStorageIsNeverVerified(t *testing.T) {
	t.Parallel()
	for quota, models := range map[float64][]forged{
		5000:     {noisy(t, 1, 100_000)},
		12 << 20: {noisy(t, 1, oddSize), scattered(t, zip.Deflate, 10)}, // The second lacks room only for its scratch space.
	} {
		for _, r := range []route{viaOPFS, viaHTTP} {
			t.Run(fmt.Sprint(r.name, "/", int(quota)), func(t *testing.T) {
				p, url := newTab(t), r.url(t)
				// IndexedDB remembers the room that it first found, so the limit comes before the page.
				p.limitQuotaOf(strings.TrimSuffix(url, "/"), quota)
				p.beforeLoad(claimRoom)
				p.visit(url)
				for _, model := range models {
					p.give("ready", model.path)
					p.fails("convert", "space")
					p.waitStaged(0)
				}
			})
		}
	}
}

// A private window that runs out of memory throws nothing: its writes return these counts.
func TestWrongWriteCounts(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", noisy(t, 1, 1000).path)
	for _, count := range []int64{4294967288, 499, 0} {
		p.inWorker(fmt.Sprintf("void (FileSystemSyncAccessHandle.prototype.write = () => %d)", count))
		p.fails("convert", "no space")
	}
	p.waitStaged(0)
}

func TestPrivateWindow(t *testing.T) {
	t.Parallel()
	model := noisy(t, 1, oddSize)
	for _, r := range []route{viaOPFS, viaHTTP} {
		t.Run(r.name, func(t *testing.T) {
			p := newTab(t, chromedp.WithNewBrowserContext())
			p.beforeLoad(claimRoom)
			p.visit(r.url(t))
			p.give("ready", model.path)
			model.isIn(t, p.write("convert"))
			if r.store == "opfs" {
				p.give("ready", zeros(t, 50, 1<<30))
				p.fails("convert", "space")
			}
		})
	}
}
