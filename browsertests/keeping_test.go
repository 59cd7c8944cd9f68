package browsertests

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/chromedp/chromedp"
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
	p := openFresh(t)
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
	p.waitStaged(0)
	p.check("!" + element(id("waiting")))
}

func TestAStrayPictureChangesNothing(t *testing.T) {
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
	p := open(t)
	p.give("ready", zeros(t, 8, 1<<23))
	p.run(element(id("convert")) + ".focus()")
	p.press(kb.Enter)
	p.wait(element(id("cancel")))
	p.press(kb.Enter)
	p.waitState("verified")
}

func TestADoubleClickOpensASampleOnce(t *testing.T) {
	p := open(t)
	at := eval[[2]float64](p, `(sample => {
		sample.scrollIntoView({block: "center", behavior: "instant"});
		const box = sample.getBoundingClientRect();
		return [box.x + 20, box.y + 20];
	})(`+element(id("sample-nanogpt-run"))+`)`)
	p.must(p.Do(chromedp.MouseClickXY(at[0], at[1]), chromedp.MouseClickXY(at[0], at[1], chromedp.ClickCount(2))))
	p.waitState("ready")
	if open := p.count(id("checkpoint")); open != 1 {
		t.Errorf("%d checkpoints are open", open)
	}
	// The second click may also come when another button has taken the place of the first.
	p.run(element(id("clear")) + `.dispatchEvent(new MouseEvent("click", {bubbles: true, detail: 2}))`)
	p.convertOnly()
}

func TestAScanOutlivesASwitchAndACancelledScan(t *testing.T) {
	p := openFresh(t)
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

	p.run(`new MutationObserver(() => { window.worked ||= ` + element(id("status")) + `.dataset.state === "working" })
		.observe(document.body, {attributes: true, subtree: true})`)
	p.goTo(scanned)
	p.waitText("#tensors", "NaN")
	p.waitText(id("findings"), "NaN")
	p.check("!window.worked")
}

// Chromium drops downloads beyond the tenth in a second.
func TestOneClickDownloadsManyFiles(t *testing.T) {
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
