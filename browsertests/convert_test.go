package browsertests

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/chromedp/cdproto/input"
	"github.com/chromedp/chromedp"

	"depickle/internal/testing/fixture"
)

// give drops files and waits until the page has opened them and come to rest in a state.
func (p *page) give(state string, paths ...string) {
	p.t.Helper()
	p.drop(paths...)
	p.waitState(state)
}

// giveCase drops the inputs of a case, which have to open.
func (p *page) giveCase(name string) fixture.Case {
	p.t.Helper()
	c := fixture.Load(p.t, name)
	p.give("ready", c.Paths()...)
	return c
}

// show goes to a job's screen and waits for its answer.
func (p *page) show(job string) {
	p.t.Helper()
	p.click(id("job-" + job))
	p.wait(element(id("job-"+job) + "[aria-current]"))
	p.wait(element(id("status")) + `.dataset.state !== "working"`)
}

// write runs a job that writes, and returns a folder with its downloads.
func (p *page) write(job string) (dir string) {
	p.t.Helper()
	p.click(id(job))
	p.wait(element(id("download")))
	p.waitState("verified")
	return p.downloadOutputs()
}

// report downloads the report of the visible screen.
func (p *page) report() json.RawMessage {
	p.t.Helper()
	names, err := filepath.Glob(filepath.Join(p.download(id("download-report"), 1), "*.json"))
	p.must(err)
	return fixture.Read(p.t, names[0])
}

func TestConvertOneModelAfterAnother(t *testing.T) {
	t.Parallel()
	p := open(t)
	for _, name := range []string{"gpt2/nano-gpt-compiled", "gpt2/karpathy-no-bias", "gpt2/hf-lm-head", "formats/bin-shards", "formats/lightning"} {
		p.giveCase(name).CheckOutput(t, p.write("convert"))
	}
	fixture.Holds(t, "report", p.report(), map[string]any{"job": "convert", "verification": map[string]any{"verified": true}})
}

// Listing a folder takes time, in which a script must not take the last answers for the new ones.
func TestADroppedFolderEndsTheStateBeforeAtOnce(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.run(`addEventListener("drop", () => { window.afterDrop = Array.from(
		document.querySelectorAll("[data-testid=status], [data-testid=download], [data-testid=ghost-verdict], [data-testid=convert]:enabled"),
		e => e.dataset.state ?? e.dataset.testid).join() })`)
	dropCase := func(name string) {
		t.Helper()
		p.giveCase(name)
		if got := eval[string](p, "afterDrop"); got != "working" {
			t.Errorf("right after the drop of %s, a script finds %q", name, got)
		}
	}
	dropCase("formats/bin-shards")
	p.write("convert")
	dropCase("ghost/warn")
	dropCase("ghost/pass")
	if got := p.text(id("ghost-verdict")); got != "PASS" {
		t.Errorf("the verdict is %s", got)
	}
}

// The press of the button ends the edit, whose answer must not move the button before the release.
func TestOneClickEndsAnEditAndConverts(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("gpt2/bare-state-dict")
	p.fill(id("n-head"), "7\t")
	p.waitState("failed")
	p.fill(id("n-head"), fmt.Sprint(c.Options["n_head"]))
	at := eval[[2]float64](p, `(box => [box.x + 20, box.y + 4])(`+element(id("convert"))+`.getBoundingClientRect())`)
	for _, kind := range []input.DispatchMouseEventType{"mousePressed", "mouseReleased"} {
		_, err := chromedp.Call(p.Context, input.DispatchMouseEvent, input.DispatchMouseEventParams{Type: kind, X: at[0], Y: at[1], Button: "left", ClickCount: 1})
		p.must(err)
		time.Sleep(300 * time.Millisecond) // A slow finger lets the worker answer in between.
	}
	p.waitState("verified")
}

func TestConvertAsksForTheHeadCount(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("gpt2/bare-state-dict")
	p.waitText(id("question"), "Attention heads")
	p.look("convert-question")
	p.fill(id("n-head"), "2")
	dir := p.write("convert")
	c.CheckOutput(t, dir)
	fixture.Holds(t, "config.json", json.RawMessage(fixture.Read(t, filepath.Join(dir, "config.json"))), map[string]int{"n_head": 2})
}

func TestConvertToAnotherDTypeInShards(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("edges/cast-bf16")
	p.pick(id("dtype"), "BF16")
	p.fill(id("max-shard-size"), "300B\t")
	p.waitText(id("plan"), "model-00002-of-00002.safetensors")
	p.click(id("convert"))
	dir := p.download(id("download-all"), 3)
	c.CheckOutput(t, dir)
	fixture.Read(t, filepath.Join(dir, "model.safetensors.index.json"))
}

func TestConvertRankFiles(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := fixture.Load(t, "sharded/ranks")
	p.give("failed", c.Paths()[1])
	p.waitText(id("error"), "rank")
	p.give("ready", c.Paths()[0])
	c.CheckOutput(t, p.write("convert"))
	for _, name := range []string{"meshes/parallel", "sharded/dcp"} {
		p.giveCase(name).CheckOutput(t, p.write("convert"))
	}
}

func TestErrorThenAGoodFile(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("failed", fixture.Load(t, "refuse/lfs-pointer").Paths()...)
	p.waitText(id("error"), "LFS")
	p.screenshot("error")

	p.giveCase("refuse/flipped-byte")
	p.click(id("convert"))
	p.waitState("failed")
	p.waitStaged(0)
	p.check("!" + element(id("download")))

	p.giveCase("gpt2/nano-gpt-plain").CheckOutput(t, p.write("convert"))
}

func TestCancelKeepsNothing(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", zeros(t, 16, 1<<25))
	p.click(id("convert"))
	p.waitText(id("progress"), "B/s")
	p.audit("progress")
	p.screenshot("progress")
	p.click(id("cancel"))
	p.waitState("ready")
	p.waitStaged(0)
	p.check("!"+element(id("download")), `document.activeElement === `+element(id("convert")))
	p.giveCase("gpt2/nano-gpt-plain").CheckOutput(t, p.write("convert"))
}

func TestConvertAfterTheWorkerWasKilled(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("gpt2/nano-gpt-plain")
	p.give("ready", zeros(t, 16, 1<<25))
	p.click(id("convert"))
	p.waitText(id("progress"), "B/s")
	p.killWorker()
	p.waitText(id("error"), "worker stopped")
	p.waitState("failed")
	p.waitStaged(0)

	p.click(id("checkpoint"))
	p.waitText(id("summary"), "GPT-2")
	c.CheckOutput(t, p.write("convert"))
}

func TestRemoveFilesAndClear(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("formats/bin-shards")
	p.click(id("file-list") + " summary")
	p.click(id("remove-file") + `[data-name="pytorch_model-00002-of-00003.bin"]`)
	p.waitText(id("error"), "pytorch_model-00002-of-00003.bin")
	p.click(id("clear"))
	p.waitState("empty")
}

func TestShardsAreNotSavedBesideAModelThatWouldHideThem(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("edges/cast-bf16")
	dir := p.answerPicker()
	p.must(os.WriteFile(filepath.Join(dir, "model.safetensors"), []byte("old"), 0o666))
	p.fill(id("max-shard-size"), "300B\t")
	p.waitText(id("plan"), "model.safetensors.index.json")
	p.click(id("save-folder"))
	p.waitText(id("error"), "model.safetensors exists")
	p.waitFolder(dir, "model.safetensors")
}

func TestADownloadHoldsTheVerifiedBytesWhateverBecomesOfItsSource(t *testing.T) {
	t.Parallel()
	const elements = 1 << 20
	p, path := open(t), zeros(t, 2, elements)
	p.give("ready", path)
	p.convertOnly()

	before, err := os.Stat(path)
	p.must(err)
	edited := fixture.Read(t, path)
	edited[len(edited)-12345] = 1
	p.must(os.WriteFile(path, edited, 0o666))
	p.must(os.Chtimes(path, time.Time{}, before.ModTime()))

	stored, _ := fixture.Safetensors(t, filepath.Join(p.downloadOutputs(), "model.safetensors"))
	if !bytes.Equal(stored["layers.1.weight"].Data, make([]byte, 4*elements)) {
		t.Error("the download holds the edit")
	}
}

func TestAShortQuotaLeadsWithSavingToAFolder(t *testing.T) {
	t.Parallel()
	p := newTab(t)
	p.beforeLoad(`navigator.storage.estimate = async () => ({quota: 5000, usage: 0})`)
	p.visit(viaOPFS.url(t))
	c := p.giveCase("gpt2/nano-gpt-plain")
	p.waitText(id("too-large"), "Save to a folder")
	p.check("!" + element(id("convert")+".primary"))
	p.look("short-quota")
	dir := p.answerPicker()
	p.click(id("save-folder") + ".primary")
	p.waitState("verified")
	c.CheckOutput(t, dir)
}
