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

func TestTheResultSaysWhatItProved(t *testing.T) {
	for _, test := range []struct {
		verdict, input, headline, says string
		loads                          bool
	}{
		{"fits", "field/compiled-blocks/base", "Verified: a whole LlamaForCausalLM", "The model is whole", true},
		{"not-checked", "field/peft-state/state.pt", "An exact copy, not checked for wholeness", "No config.json", false},
		{"does-not-fit", "field/frozen-left-out/model", "An exact copy that will not load as LlamaForCausalLM",
			"model.embed_tokens.weight", false},
	} {
		t.Run(test.verdict, func(t *testing.T) {
			p := open(t)
			p.give("ready", fixture.Path(t, test.input))
			p.show("convert")
			p.waitFit(test.verdict)
			p.screenshot("fit-plan-" + test.verdict)
			p.write("convert")
			p.waitFit(test.verdict)
			p.waitText(id("fit"), test.says)
			if got := p.text(".outcome h2"); got != test.headline {
				t.Errorf("the headline is %q, want %q", got, test.headline)
			}
			if lines := p.text(id("snippet")); strings.Contains(lines, "from_pretrained") != test.loads {
				t.Errorf("the loading lines are %q", lines)
			}
			p.screenshot("fit-" + test.verdict)
			p.emulate(390, 800, "dark")
			p.screenshot("fit-narrow-dark-" + test.verdict)
		})
	}
}

func TestAWrappedModelOffersTheFolderThatLoads(t *testing.T) {
	p := open(t)
	p.give("ready", fixture.Path(t, "field/wrapped-by-lightning/model"))
	p.show("inspect")
	p.waitFit("does-not-fit")
	p.screenshot("fit-inspect")
	p.show("convert")
	p.pick(id("to"), "transformers")
	p.waitFit("fits")
	stored, _ := fixture.Safetensors(t, p.write("convert")+"/model.safetensors")
	if _, ok := stored["transformer.wte.weight"]; !ok {
		t.Error("the wrapper's prefix is still there")
	}
}
