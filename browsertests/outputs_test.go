package browsertests

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"depickle/internal/testing/fixture"
)

const asksBeforeLeaving = `!dispatchEvent(new Event("beforeunload", {cancelable: true}))`

func checkpointCalled(name string) string { return id("checkpoint") + `[title="` + name + `"]` }

// goTo shows another open checkpoint.
func (p *page) goTo(name string) {
	p.t.Helper()
	p.click(checkpointCalled(name))
	p.wait(element(checkpointCalled(name) + "[aria-current]"))
	p.wait(element(id("status")) + `.dataset.state !== "working"`)
}

func (p *page) convertOnly() {
	p.t.Helper()
	p.click(id("convert"))
	p.waitState("verified")
}

func TestLeavingAsksUntilEveryFileIsDownloaded(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("gpt2/nano-gpt-plain")
	p.check("!(" + asksBeforeLeaving + ")")
	p.convertOnly()
	p.check(asksBeforeLeaving)
	p.download(id("download")+`[data-name="config.json"]`, 1)
	p.check(asksBeforeLeaving)
	p.downloadOutputs()
	p.waitText(".outcome", "Handed to the browser")
	p.check("!(" + asksBeforeLeaving + ")")
}

func TestAnOutputWaitsWhateverElseIsDone(t *testing.T) {
	t.Parallel()
	p := open(t)
	first := p.giveCase("gpt2/nano-gpt-plain")
	p.convertOnly()
	files := p.count(id("download"))
	second := p.giveCase("formats/bin-shards")
	second.CheckOutput(t, p.write("convert"))
	p.waitStaged(2)
	p.look("earlier-outputs")

	p.click(id("close-checkpoint"))
	p.wait(`document.querySelectorAll("[data-testid=checkpoint]").length === 1`)
	p.click(id("close-checkpoint"))
	p.waitState("empty")
	p.check(asksBeforeLeaving)
	p.look("earlier-outputs-welcome")
	first.CheckOutput(t, p.download(id("download-kept"), files))
	p.click(id("discard-kept"))
	p.waitStaged(1)
	p.click(id("discard-kept"))
	p.waitStaged(0)
	p.check("!" + element(id("waiting")))
}

func TestAStrayPictureChangesNothing(t *testing.T) {
	t.Parallel()
	picture := filepath.Join(t.TempDir(), "cat.png")
	p := open(t)
	p.must(os.WriteFile(picture, []byte("\x89PNG\r\n\x1a\n and a cat"), 0o666))
	c := p.giveCase("gpt2/nano-gpt-plain")
	p.convertOnly()
	p.give("verified", picture)
	p.waitText(id("notice"), "not opened")
	p.look("stray-picture")
	if open := p.count(id("checkpoint")); open != 1 {
		t.Errorf("%d checkpoints are open", open)
	}
	c.CheckOutput(t, p.downloadOutputs())
}

func TestASecondEnterDoesNotCancel(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", zeros(t, 1, 1))
	p.run(element(id("convert")) + ".focus()")
	commit := p.holdCommit(func() { p.press(kb.Enter) })
	p.wait(element(id("cancel")))
	p.press(kb.Enter)
	commit()
	p.waitState("verified")
}

func TestADoubleClickOpensASampleOnce(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.doubleClick(id("sample-nanogpt-run"))
	p.waitState("ready")
	if open := p.count(id("checkpoint")); open != 1 {
		t.Errorf("%d checkpoints are open", open)
	}
	// The second click may also come when another button has taken the place of the first.
	p.run(element(id("clear")) + `.dispatchEvent(new MouseEvent("click", {bubbles: true, detail: 2}))`)
	p.convertOnly()
}

func TestAScanOutlivesASwitchAndACancelledScan(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "lora/verify-nan/model.pt"))
	scanned := p.text("h1")
	p.show("inspect")
	p.click(id("scan"))
	p.waitText("#tensors", "NaN")

	p.give("ready", zeros(t, 64, 1<<26))
	p.show("inspect")
	p.click(id("scan"))
	p.waitText(id("progress"), "B/s")
	p.click(id("cancel"))
	p.waitState("ready")
	p.waitText(id("notice"), "Cancelled")
	p.waitText(id("overview"), "only headers have been read")
	p.waitText("#tensors", "layers.0.weight")
	p.check(element(id("scan")) + `.ariaDisabled === null`)

	p.run(`window.worked = false; window.watcher?.disconnect();
		(window.watcher = new MutationObserver(() => { window.worked ||= ` + element(id("status")) + `.dataset.state === "working" }))
		.observe(document.body, {attributes: true, subtree: true})`)
	p.goTo(scanned)
	p.waitText("#tensors", "NaN")
	p.waitText(id("findings"), "NaN")
	p.check("!window.worked")
}

// Chromium drops downloads beyond the tenth in a second.
func TestOneClickDownloadsManyFiles(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("gpt2/nano-gpt-plain")
	p.fill(id("max-shard-size"), "1B\t")
	p.waitText(id("plan"), "model.safetensors.index.json")
	p.convertOnly()
	files := p.count(id("download"))
	if files < 12 {
		t.Fatalf("there are only %d files", files)
	}
	c.CheckOutput(t, p.download(id("download-all"), files))
}

// A click proves no download: the browser or the user may refuse it.
func TestARefusedDownloadCanBeRepeatedAfterTheNextDrop(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("formats/nested")
	p.convertOnly()
	p.run(`HTMLAnchorElement.prototype.click = () => { delete HTMLAnchorElement.prototype.click }`)
	p.click(id("download-all"))
	p.wait(`!Object.hasOwn(HTMLAnchorElement.prototype, "click")`)
	p.giveCase("formats/tied")
	p.convertOnly()
	c.CheckOutput(t, p.download(id("download-kept"), 1))
}

func TestClearAsksWhileSomethingWasNeverDownloaded(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("formats/nested")
	p.convertOnly()
	p.click(id("clear"))
	p.waitText(id("clearing"), "1 output")
	p.look("clear-question")
	p.click(id("keep"))
	c.CheckOutput(t, p.downloadOutputs())
	p.click(id("clear"))
	p.waitState("empty")
}

func TestAnEarlierOutputKeepsItsVerdictAndOptions(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("failed", fixture.Path(t, "field/cut-in-the-weights/cut.pt"))
	p.click(id("accept-salvage"))
	p.waitFit("does-not-fit")
	p.pick(id("dtype"), "BF16")
	p.waitState("ready")
	p.convertOnly()
	headline := p.text(".outcome h2")
	p.giveCase("gpt2/nano-gpt-plain")
	p.waitText(id("kept-verdict")+":not(.good)", headline)
	p.waitText(id("waiting"), "Precision: bfloat16")
	p.waitText(id("waiting"), "Export what survives")
	p.look("earlier-verdict")
}

func TestADoubleClickDownloadsOnce(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("gpt2/nano-gpt-plain")
	p.convertOnly()
	p.run(`window.names = []; HTMLAnchorElement.prototype.click = function () { names.push(this.download) }`)
	defer p.run("void delete HTMLAnchorElement.prototype.click")
	p.doubleClick(id("download-all"))
	p.wait(fmt.Sprintf("new Set(names).size === %d", p.count(id("download"))))
	p.check("names.length === new Set(names).size")
}

func TestAFailedDownloadIsSaidBesideItsButton(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("formats/nested")
	p.convertOnly()
	p.run(`navigator.storage.getDirectory().then(async root => {
		for (const name of await Array.fromAsync(root.keys())) await root.removeEntry(name, {recursive: true}).catch(() => {});
	})`)
	p.click(id("download-all"))
	p.waitText(id("download-failed")+".bad", "no longer holds")
	p.check(inView(id("download-failed")), asksBeforeLeaving)
	p.look("download-failed")
}

func TestADropDuringAJobOpensAfterIt(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", zeros(t, 1, 1))
	p.holdCommit(func() { p.click(id("convert")) })
	p.wait(element(id("cancel")))
	c := fixture.Load(t, "formats/nested")
	p.drop(c.Paths()...)
	p.waitText(id("notice"), "model.pt will open when this job has ended")
	p.click(id("cancel"))
	p.goTo("model.pt")
	c.CheckOutput(t, p.write("convert"))
}
