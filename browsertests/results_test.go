package browsertests

import (
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

func (p *page) waitFit(verdict string) {
	p.t.Helper()
	p.wait(element(id("fit") + "[data-verdict=" + verdict + "]"))
}

// writeAnyway makes the second choice that a faulty model takes.
func (p *page) writeAnyway(job string) (dir string) {
	p.t.Helper()
	p.click(id("accept-write-anyway"))
	p.wait("!" + element(id("error")))
	p.waitState("ready")
	return p.write(job)
}

func TestAResultHasOneOfThreeGrades(t *testing.T) {
	t.Parallel()
	for _, test := range []struct {
		name, input, verdict, tone, headline, python string
	}{
		{"whole", "field/compiled-blocks/base", "fits", "good", "Ready to use", "from_pretrained"},
		{"unknown", "formats/nested/model.pt", "not-checked", "neutral", "Correct, but not checked as a model", "load_file"},
		{"nan", "page/untrusted/last.ckpt", "not-checked", "caution", "Not usable: an exact copy that holds NaN or Inf", ""},
	} {
		t.Run(test.name, func(t *testing.T) {
			p := open(t)
			p.give("ready", fixture.Path(t, test.input))
			p.waitFit(test.verdict)
			p.look("plan-" + test.name)
			p.write("convert")
			p.waitFit(test.verdict)
			if got := p.text(".outcome." + test.tone + " h2"); got != test.headline {
				t.Errorf("the headline is %q, want %q", got, test.headline)
			}
			if lines := eval[string](p, element(id("snippet"))+`?.textContent ?? ""`); !strings.Contains(lines, test.python) || (lines == "") != (test.python == "") {
				t.Errorf("the loading lines are %q", lines)
			}
			p.look("result-" + test.name)
		})
	}
}

func TestWhatDoesNotFitIsWrittenOnlyAtASecondChoice(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("failed", fixture.Path(t, "field/frozen-left-out/model"))
	p.waitFit("does-not-fit")
	p.waitText(id("error"), "model.embed_tokens.weight")
	p.look("plan-refused")
	p.click(id("convert"))
	p.waitState("failed")
	p.writeAnyway("convert")
	p.waitText(".outcome.caution h2", "will not load as LlamaForCausalLM")
	p.check("!" + element(id("snippet")))
	p.look("result-misfit")
}

func TestACastThatOverflowsIsRefusedOnceItShows(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("edges/cast-f16")
	p.pick(id("dtype"), "F16")
	p.click(id("convert"))
	p.waitText(id("error"), "Inf")
	c.CheckOutput(t, p.writeAnyway("convert"))
	p.waitText(".outcome.caution h2", "Inf")
}

func TestASharedPrefixGoesWithOneClickOrByTyping(t *testing.T) {
	t.Parallel()
	p := open(t)
	state := "}(" + fixture.Text("net.fc.weight") + fixture.Vector("0", 2) + fixture.Text("net.out.weight") + fixture.Vector("1", 2) + "u"
	p.give("ready", p.writeFile(t.TempDir(), "model.pt", fixture.TorchZip(t, state, map[string][]byte{"0": []byte("000?000?"), "1": []byte("111?111?")})))
	p.look("shared-prefix")
	holds := func(name string) {
		t.Helper()
		if stored, _ := fixture.Safetensors(t, p.write("convert")+"/model.safetensors"); stored[name].Data == nil {
			t.Errorf("there is no %s in %v", name, stored)
		}
	}
	p.click(id("accept-rename-names"))
	holds("fc.weight")
	p.click(id("revise"))
	p.fill(id("rename-names"), "net.fc=body")
	holds("body.weight")
}

func TestAWrappedModelBecomesTheFolderThatLoads(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "field/wrapped-by-lightning/model"))
	p.show("inspect")
	p.waitFit("does-not-fit")
	p.screenshot("fit-inspect")
	p.show("convert")
	p.waitFit("fits")
	stored, _ := fixture.Safetensors(t, p.write("convert")+"/model.safetensors")
	if _, ok := stored["transformer.wte.weight"]; !ok {
		t.Error("the wrapper's prefix is still there")
	}
}

func TestOnlyAUsableAdapterIsGreen(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("lora/extract")
	p.show("extract")
	p.pick(id("names"), "keep")
	p.write("extract")
	p.waitText(".outcome.caution h2", "PEFT")
	p.check("!" + element(id("snippet")))

	p.giveCase("lora/load-complete")
	p.write("load")
	p.check("!" + element(".outcome.caution"))
}
