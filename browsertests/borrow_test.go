package browsertests

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"

	"depickle/internal/testing/fixture"
)

// A lender is a state dict on disk with tensors that are large enough for an output to borrow, among small ones.
type lender struct {
	path    string
	tensors map[string][]byte
}

var lentSizes = map[string]int{"a": 8, "b": 1 << 20, "c": 4000, "d": 300_004, "e": 12, "z": 16 << 20}

func lentFile(tb testing.TB, seed byte, sizes map[string]int) (file []byte, tensors map[string][]byte) {
	tb.Helper()
	var opcodes strings.Builder
	tensors, random := map[string][]byte{}, rand.NewChaCha8([32]byte{seed})
	for name, size := range sizes {
		data := make([]byte, size)
		_, _ = random.Read(data)
		for i := 3; i < size; i += 4 {
			data[i] &= 0x3f // No NaN.
		}
		tensors[name] = data
		count := "J" + string(binary.LittleEndian.AppendUint32(nil, uint32(size/4)))
		opcodes.WriteString(fixture.Text(name) + strings.ReplaceAll(fixture.Vector(name, 255), "K\xff", count))
	}
	return fixture.TorchZip(tb, "}("+opcodes.String()+"u", tensors), tensors
}

func newLender(tb testing.TB, sizes map[string]int) lender {
	tb.Helper()
	file, tensors := lentFile(tb, 0, sizes)
	l := lender{filepath.Join(tb.TempDir(), "weights.pt"), tensors}
	if err := os.WriteFile(l.path, file, 0o666); err != nil {
		tb.Fatal(err)
	}
	return l
}

func (l lender) checkOutput(tb testing.TB, dir string) {
	tb.Helper()
	stored, _ := fixture.Safetensors(tb, filepath.Join(dir, "*.safetensors"))
	for name, want := range l.tensors {
		if !bytes.Equal(stored[name].Data, want) {
			tb.Fatalf("%s differs from its source", name)
		}
	}
}

// rewrite puts other values into the file, at the same size.
func (l lender) rewrite(tb testing.TB) error {
	tb.Helper()
	other, _ := lentFile(tb, 1, lentSizes)
	return os.WriteFile(l.path, other, 0o666)
}

func (l lender) rewriteKeepingTheTime(tb testing.TB) error {
	tb.Helper()
	info, err := os.Stat(l.path)
	if err != nil {
		return err
	}
	return errors.Join(l.rewrite(tb), os.Chtimes(l.path, time.Time{}, info.ModTime()))
}

func TestUnchangedTensorsNeedNoQuota(t *testing.T) {
	l := newLender(t, lentSizes)
	for _, r := range []route{viaOPFS, viaHTTP, viaDisk, {name: "private", url: viaOPFS.url}} {
		t.Run(r.name, func(t *testing.T) {
			var options []chromedp.ContextOption
			if r.name == "private" {
				options = append(options, chromedp.WithNewBrowserContext())
			}
			p := newTab(t, options...)
			p.beforeLoad(`if (navigator.storage) navigator.storage.estimate = async () => ({quota: 4 << 20, usage: 0})`)
			p.visit(r.url(t, product))
			if r.name == viaOPFS.name || r.name == viaHTTP.name {
				p.limitQuota(4 << 20)
			}
			p.give("ready", l.path)
			p.check("!" + element(id("too-large")))
			p.convertOnly()
			p.waitText(id("needs-source"), "Leave the source where it is")
			p.waitText(id("verification"), "3 unchanged tensors")
			p.waitText(id("verification"), "6 tensors read back and found to have the CRC-32")
			l.checkOutput(t, p.downloadOutputs())
		})
	}
}

func TestACastStillNeedsQuota(t *testing.T) {
	p := newTab(t)
	p.beforeLoad(`navigator.storage.estimate = async () => ({quota: 4 << 20, usage: 0})`)
	p.visit(product.serve(t))
	p.give("ready", newLender(t, lentSizes).path)
	p.look("borrowing-plan")
	p.pick(id("dtype"), "BF16")
	p.waitText(id("too-large"), "of storage")
}

func TestABorrowingOutputOutlivesItsWorkerAndItsCheckpoint(t *testing.T) {
	sizes := map[string]int{}
	for i := range 150 { // More loans than one stream covers.
		sizes[fmt.Sprint(i, ".weight")], sizes[fmt.Sprint(i, ".bias")] = 128<<10, 16
	}
	p, l := open(t), newLender(t, sizes)
	p.give("ready", l.path)
	p.convertOnly()
	p.click(id("close-checkpoint"))
	p.waitState("empty")
	p.giveCase("gpt2/nano-gpt-plain")
	p.killWorker()
	p.wait(`navigator.locks.query().then(({held}) => !held.some(lock => lock.name.endsWith(".1")))`)
	p.waitText(id("waiting"), "Leave the source where it is")
	l.checkOutput(t, p.download(id("download-kept"), 1))
}

func TestAChangedSourceIsNotDownloaded(t *testing.T) {
	for name, change := range map[string]func(lender) error{
		"removed":       func(l lender) error { return os.Remove(l.path) },
		"same size":     func(l lender) error { return l.rewrite(t) },
		"same time too": func(l lender) error { return l.rewriteKeepingTheTime(t) },
	} {
		t.Run(name, func(t *testing.T) {
			p, l := open(t), newLender(t, lentSizes)
			p.give("ready", l.path)
			p.convertOnly()
			p.run(`URL.createObjectURL = () => { throw new Error("a download was started") }`)
			p.must(change(l))
			p.click(id("download-all"))
			p.waitText(id("notice"), "was not downloaded: it is taken from its source, which has changed")
			if name == "removed" {
				p.look("borrowing-source-gone")
			}
		})
	}
}

// The page looks at the source before it hands over the Blob. After that it is up to the browser.
func TestTheBrowserFailsADownloadWhoseSourceChanges(t *testing.T) {
	for name, give := range map[string]func(*page, lender){
		"dropped":     func(p *page, l lender) { p.drop(l.path) },
		"in a folder": func(p *page, l lender) { p.drop(filepath.Dir(l.path)) },
		"chosen":      func(p *page, l lender) { p.choose("input[type=file]:not([webkitdirectory])", l.path) },
	} {
		t.Run(name, func(t *testing.T) {
			p, l := open(t), newLender(t, lentSizes)
			give(p, l)
			p.waitState("ready")
			p.convertOnly()
			p.run(`{ const create = URL.createObjectURL; URL.createObjectURL = blob => create(window.offered = blob) }`)
			l.checkOutput(t, p.downloadOutputs())

			// This reader stands in the last tensor when one of its bytes changes.
			p.run(`(async () => {
				window.reader = offered.stream().getReader();
				for (let read = 0; read < 3 << 20;) read += (await reader.read()).value.length;
			})()`)
			file, err := os.OpenFile(l.path, os.O_WRONLY, 0)
			p.must(err)
			_, err = file.WriteAt([]byte("changed"), 17<<20)
			p.must(errors.Join(err, file.Close()))
			p.check(`(async () => { while (!(await reader.read()).done); })().then(() => false, () => true)`)

			dir := t.TempDir()
			err = p.Download(dir, 1, func() error {
				p.run(`Object.assign(document.createElement("a"), {href: URL.createObjectURL(offered), download: "late"}).click()`)
				return nil
			})
			if left, _ := os.ReadDir(dir); err == nil || !strings.Contains(err.Error(), "failed") || len(left) > 0 {
				t.Errorf("the download gave %v, and left %v", err, left)
			}
		})
	}
}
