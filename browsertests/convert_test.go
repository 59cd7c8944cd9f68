package browsertests

import (
	"testing"

	"depickle/internal/fixture"
)

// give drops files and waits until the page has opened them and come to rest in a state.
// The summary's key changes with every set that is opened.
func (p *page) give(state string, paths ...string) {
	p.t.Helper()
	const shown = `document.querySelector(".screen")?.dataset.key ?? ""`
	before := eval[string](p, shown)
	p.drop(paths...)
	p.wait("(" + shown + ") !== '" + before + "'")
	p.waitState(state)
}

// write runs a job that writes, and returns a folder with its downloads.
func (p *page) write(job string) (dir string) {
	p.t.Helper()
	p.click(id(job))
	p.wait(element(id("download")) + " || " + element(id("error")))
	p.waitState("verified")
	return p.downloadOutputs()
}

func TestConvertOneModelAfterAnother(t *testing.T) {
	p := open(t)
	for _, name := range []string{"gpt2/nano-gpt-compiled", "gpt2/karpathy-no-bias", "gpt2/hf-lm-head", "formats/bin-shards", "formats/lightning"} {
		c := fixture.Load(t, name)
		p.give("ready", c.Paths()...)
		c.CheckOutput(t, p.write("convert"))
	}
}
