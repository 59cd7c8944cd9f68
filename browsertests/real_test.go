//go:build real

package browsertests

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"depickle/internal/testing/fixture"
)

func TestRealGPT2SavedByNanoGPT(t *testing.T) {
	const prompt, tokens = "The capital of France is", "24"
	original, saved := fixture.Download(t, "openai-community/gpt2"), filepath.Join(t.TempDir(), "ckpt.pt")
	fixture.Python(t, nil, "nanogpt.py", "save", original, saved)

	p := openFresh(t)
	p.Timeout = 5 * time.Minute
	p.give("ready", saved)
	p.waitFit("fits")
	converted := p.write("convert")
	var got struct {
		Original, Converted string
		Difference          float64
	}
	fixture.Python(t, &got, "nanogpt.py", "compare", original, converted, prompt, tokens)
	if got.Original == "" || got.Converted != got.Original || got.Difference > 1e-4 {
		t.Errorf("in transformers it writes %q, want %q; the logits differ by %g", got.Converted, got.Original, got.Difference)
	}

	p.try()
	p.fill(id("prompt"), prompt)
	p.fill(id("temperature"), "0")
	p.fill(id("tokens"), tokens)
	if text := p.runModel("generate", "generated"); strings.TrimSpace(text) != strings.TrimSpace(got.Original) {
		t.Errorf("in the page it writes %q, want %q", text, got.Original)
	}
}
