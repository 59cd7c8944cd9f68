package browsertests

import (
	"testing"

	"depickle/internal/testing/fixture"
)

func TestHealthFollowsItsThresholds(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("ghost/warn")
	if got := eval[string](p, element(id("ghost-verdict"))+".textContent"); got != c.Ghost["verdict"] {
		t.Errorf("the verdict is %s, want %s", got, c.Ghost["verdict"])
	}
	p.waitText(id("layer-bars"), "▼")
	p.screenshot("health-warn")
	fixture.Holds(t, "report", p.report(), map[string]any{"ghost": c.Ghost})

	p.fill(id("layer-ratio"), "1000\r")
	p.waitText(id("ghost-verdict"), "PASS")
	p.fill(id("layer-ratio"), "0.5\r")
	p.waitText(id("error"), "at least 1")
	p.fill(id("layer-ratio"), "2\r")
	p.fill(id("min-steps"), "61\r")
	p.waitText(id("ghost-verdict"), "FAIL")
}

func TestHealthLeadsWithFaults(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("health/faults")
	p.wait(element(id("findings") + " .bad.fact"))
	p.wait(element(id("heat-map") + " .faulty"))
	p.look("health-faults")
}

func TestResumeOfAFolder(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("interrupted/trainer-short-batches")
	p.show("resume")
	p.fill(id("dataset-size"), "22\r")
	p.waitText(id("mode"), "Samples skipped52")
	fixture.Holds(t, "report", p.report(), map[string]any{"resume": c.Resume})

	p.giveCase("resume/no-optimizer")
	p.show("resume")
	p.waitText(id("resume-summary"), "No full resume")
	p.waitText(id("mode"), "fresh optimizer")
	p.waitText(id("parts"), "missing")
}

func TestCompareTwoFolders(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("compare/fresh-optimizer")
	p.wait(element("[data-verdict=different]"))
	p.waitText(id("changed-settings"), "betas")
	p.waitText(id("tensor-group"), "model.embed_tokens.weight")
}

func TestCompareADownloadWithItsSource(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("gpt2/karpathy-no-bias")
	p.give("ready", p.write("convert"))
	p.show("compare")
	p.wait(element("[data-verdict=same-model]"))
}
