package browsertests

import (
	"maps"
	"path/filepath"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

func (p *page) convertsTo(reference string) {
	p.t.Helper()
	got, _ := fixture.Safetensors(p.t, filepath.Join(p.write("convert"), "model.safetensors"))
	want, _ := fixture.Safetensors(p.t, fixture.Path(p.t, reference))
	if !maps.EqualFunc(got, want, func(a, b fixture.Stored) bool { return string(a.Data) == string(b.Data) }) {
		p.t.Errorf("the %d tensors are not those of %s", len(got), reference)
	}
}

func TestSalvageOfACutFile(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("failed", fixture.Path(t, "field/cut-in-the-weights/cut.pt"))
	p.waitText(id("error"), "Only 7 of")
	p.screenshot("salvage-offer")
	p.click(id("accept-salvage"))
	p.waitFit("does-not-fit")
	p.waitText(id("fit"), "w7")
	p.screenshot("salvage-plan")
	p.convertsTo("field/cut-in-the-weights/survivors.safetensors")
	if status := p.text(id("status")); !strings.Contains(status, "Not usable") {
		t.Errorf("the status of half a model is %q", status)
	}
}

func TestSalvageOfAWholeModel(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("failed", fixture.Path(t, "field/nanogpt-cut/ckpt.pt"))
	p.waitText(id("error"), "All its weights survive")
	p.click(id("accept-salvage"))
	p.waitFit("fits")
	p.write("convert")
	p.waitText(".outcome.good", "GPT2LMHeadModel")
}

func TestAnUnzippedCheckpointConverts(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "field/unpacked/archive"))
	p.convertsTo("field/unpacked/weights.safetensors")
}
