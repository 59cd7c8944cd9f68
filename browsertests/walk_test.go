package browsertests

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/chromedp/chromedp/kb"

	"depickle/internal/testing/fixture"
)

// look checks that the screen fits a phone, and keeps pictures of it if asked to.
func (p *page) look(name string) {
	p.t.Helper()
	p.wait(element(id("status")) + `.dataset.state !== "working"`)
	p.emulate(360, 740, "light")
	if width := eval[int](p, "document.documentElement.scrollWidth"); width > 360 {
		p.t.Errorf("%s is %d px wide in a window of 360", name, width)
	}
	p.screenshot(name + "-narrow")
	if os.Getenv("AXE") != "" || os.Getenv("SCREENSHOTS") != "" {
		p.emulate(1280, 800, "dark")
		p.audit(name)
		p.screenshot(name + "-dark")
	}
	p.emulate(1280, 800, "light")
	p.audit(name)
	p.screenshot(name)
}

// answersAtOnce checks that a verdict and the next action show without scrolling, on a laptop and on a phone.
func (p *page) answersAtOnce(selectors ...string) {
	p.t.Helper()
	for _, size := range [][2]int64{{390, 800}, {1280, 800}} {
		p.emulate(size[0], size[1], "light")
		p.run("scrollTo(0, 0)")
		for _, selector := range selectors {
			if !eval[bool](p, inView(selector)) {
				p.t.Errorf("%s is below the fold at %v", selector, size)
			}
		}
	}
}

// audit runs axe-core on the screen, if $AXE is the path of its axe.min.js.
func (p *page) audit(name string) {
	p.t.Helper()
	if os.Getenv("AXE") == "" {
		return
	}
	if !eval[bool](p, `"axe" in window`) {
		p.run(string(fixture.Read(p.t, os.Getenv("AXE"))) + "; undefined")
	}
	for _, violation := range eval[[]string](p, `axe.run({preload: false}).then(r => r.violations.map(v => v.id + ": " + v.nodes[0].html + " " + v.nodes[0].failureSummary))`) {
		p.t.Errorf("%s: %s", name, violation)
	}
}

func TestWalkPublishAModelByKeyboard(t *testing.T) {
	t.Parallel()
	p := openFresh(t)
	p.look("welcome")
	tabTo := func(testID string) {
		t.Helper()
		for range 20 {
			if p.press(kb.Tab); eval[string](p, `document.activeElement.dataset.testid ?? ""`) == testID {
				return
			}
		}
		t.Fatalf("the Tab key does not reach %s", testID)
	}
	tabTo("sample-nanogpt-run")
	p.press(kb.Enter)
	p.waitState("ready")
	p.waitText(id("status"), "GPT-2")
	p.look("convert")
	tabTo("convert")
	p.press(kb.Enter)
	p.waitState("verified")
	p.waitText(id("snippet"), "from_pretrained")
	p.look("verified")
	tabTo("download-all")
	dir := t.TempDir()
	p.must(p.Download(dir, p.count(id("download")), func() error { p.press(kb.Enter); return nil }))
	if tensors, _ := fixture.Safetensors(t, filepath.Join(dir, "model.safetensors")); tensors["transformer.wte.weight"].DType != "F32" {
		t.Error("the download lacks the embedding")
	}
	p.run(`addEventListener("copy", event => { window.copied = event.clipboardData.getData("text/plain") })`)
	tabTo("copy-snippet")
	p.press(kb.Enter)
	p.wait("window.copied?.trim() === " + element(id("snippet")) + ".textContent")
}

func TestWalkAnUntrustedFileWithALongName(t *testing.T) {
	t.Parallel()
	path := filepath.Join(t.TempDir(), strings.Repeat("n", 195)+".ckpt")
	p := open(t)
	p.must(os.WriteFile(path, fixture.Read(t, fixture.Path(t, "page/untrusted/last.ckpt")), 0o666))
	p.give("ready", path)
	p.look("untrusted")
	p.show("inspect")
	p.click(atPath("branch", "state_dict"))
	p.click(atPath("branch", "state_dict.encoder.weight"))
	p.wait(element(id("histogram")))
	p.look("inspect")
	p.show("convert")
	p.write("convert")
	p.waitText(".outcome", "NaN")
	p.look("verified-with-warning")
}

func TestWalkJudgeAnAdapter(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.click(id("sample-trained-adapter"))
	p.waitState("ready")
	p.wait(element(id("ghost-verdict")))
	p.waitText(id("loss-curve"), "at step 300")
	p.look("health")
	p.show("check")
	p.wait(element(id("lora-verdict") + ".good"))
	p.look("check")
	p.answersAtOnce(id("lora-verdict"))
}

func TestWalkMergeIntoAShardedBase(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.click(id("sample-base-and-adapter"))
	p.waitState("ready")
	p.waitText(id("match"), "30 of 30")
	p.look("merge")
	p.answersAtOnce(id("forecast"), id("merge"))
	p.write("merge")
	p.look("merged")
	p.answersAtOnce(".outcome h2", id("download-all"))
}

func TestWalkWhyAResumedRunDiverged(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("compare/fresh-optimizer")
	p.waitText(id("findings"), "optimizer")
	p.look("compare")
	p.show("resume")
	p.look("resume")
}

func TestWalkAFolderOfManyCheckpoints(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "compare/fresh-optimizer"))
	p.waitText(id("notice"), "3 checkpoints")
	p.look("choice")
	p.click(id("checkpoint") + `[title="fresh-optimizer/before"]`)
	p.waitText("h1", "before")
}

func TestWalkScreensThatAskOrRefuse(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("adapters/extract-several")
	p.show("extract")
	p.look("extract-question")
	p.giveCase("lora/load-missing")
	p.look("load")
	p.give("failed", fixture.Load(t, "refuse/truncated-zip").Paths()...)
	p.look("refused")
}
