package browsertests

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

func (p *page) standings() [][]string {
	p.t.Helper()
	return eval[[][]string](p, `Array.from(document.querySelectorAll("[data-testid=standings] tbody tr"), r => Array.from(r.cells, c => c.textContent.trim()))`)
}

func TestScoreTheCheckpointsOfARun(t *testing.T) {
	t.Parallel()
	p, c := open(t), fixture.Load(t, "letters/models")
	want := c.Losses(t)
	p.give("ready", c.Paths()...)
	p.try()
	p.drop(fixture.LetterTokenizer(t))
	p.wait("!" + element(id("question")))
	p.waitState("ready")
	p.fill(id("score-text"), want.Text)
	p.runModel("rank", "best-checkpoint")
	rows := p.standings()
	if len(rows) != len(want.Losses) {
		t.Fatalf("the table has %q", rows)
	}
	for _, row := range rows {
		loss, isBest := strings.CutPrefix(row[len(row)-1], "best ")
		if showsLoss(t, loss, want.Losses["checkpoint-"+row[2]]); isBest != (row[2] == "20") {
			t.Errorf("the mark is wrong in %q", row)
		}
	}
	p.look("try-run")
	p.fill(id("score-text"), "another text")
	p.wait("!" + element(id("best-checkpoint")))
}

func TestMergeTheBestAdapterOfARun(t *testing.T) {
	t.Parallel()
	p, dir := open(t), fixture.Path(t, "field/adapter-run")
	p.drop(filepath.Join(dir, "ckpt"), filepath.Join(dir, "base"))
	p.waitText(id("run-verdict"), "Not sound: ckpt/checkpoint-120")
	if notice := p.text(".notice"); strings.Contains(notice, "Open checkpoints") {
		t.Errorf("the table lists the checkpoints, yet the page says %q", notice)
	}
	p.look("run-checked")
	p.drop(filepath.Join(dir, "held-out.jsonl"))
	p.waitText(id("best-checkpoint"), "ckpt/checkpoint-80 has the lowest loss")
	p.answersAtOnce(id("best-checkpoint"), id("use-best"))
	p.look("run-ranked")
	p.emulate(360, 740, "light")
	p.check(`(e => e.scrollWidth <= e.clientWidth)(` + element(id("standings")+" .scroller") + `)`)
	p.emulate(1280, 800, "light")
	p.click(id("use-best"))
	p.waitText(id("merge"), "checkpoint-80 into base")
	p.waitState("ready")
	fixture.Holds(t, "report", p.report(), map[string]any{"ranking": map[string]any{"best": map[string]any{"step": 80}}, "check": map[string]any{"ok": false}})

	p.write("merge")
	p.runModel("run-written", "reply") // A chat model is greeted through its template.
	p.runModel("score", "loss")
	showsLoss(t, p.text(id("loss")), 1.1335)
}

func TestAverageTheLastOfARun(t *testing.T) {
	t.Parallel()
	p, dir := open(t), fixture.Path(t, "field/epochs")
	p.give("ready", filepath.Join(dir, "ckpt"))
	p.waitText(id("run-verdict"), "All 5 checkpoints are sound")
	p.click(id("average-ticked"))
	p.waitText(id("average"), "Average 3 checkpoints")
	p.click(id("tick-step"))
	p.waitText(id("average"), "Average 4 checkpoints")
	p.click(id("tick-step"))
	p.waitText(id("average"), "Average 3 checkpoints")
	p.look("run-average")
	written := p.write("average")
	p.look("run-averaged")

	p = open(t)
	p.give("ready", filepath.Join(dir, "last-three.safetensors"), filepath.Join(written, "model.safetensors"))
	p.show("compare")
	p.wait(element("[data-verdict=identical], [data-verdict=same-model]"))
}

func TestARunOpensOnItsLatestSoundStep(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "field/adapter-run/ckpt"))
	p.waitText(id("notice"), "checkpoint-120 is not sound")
	p.waitText("h1", "checkpoint-100")
	p.look("run-sound-step")
	p.goTo("ckpt/checkpoint-120")
	p.waitText("h1", "checkpoint-120")
}

func TestALongRunShowsItsOpenStepAndAnyStepCanBeTicked(t *testing.T) {
	t.Parallel()
	p, run := open(t), filepath.Join(t.TempDir(), "run")
	p.must(os.Mkdir(run, 0o777))
	weights := fixture.Read(t, fixture.Path(t, "field/epochs/ckpt/epoch_1.pt"))
	for step := range 120 {
		p.writeFile(run, fmt.Sprintf("epoch_%d.pt", step), weights)
	}
	p.give("ready", run)
	p.waitText(id("run-verdict"), "All 120")
	p.waitText("h1", "epoch_119.pt")
	const row = "[data-testid=standings] tbody tr"
	p.check(inView(row+"[aria-current]"), inView(row+":has(:checked)"))
	p.look("run-long")

	p.emulate(360, 740, "light")
	p.goTo("run/epoch_110.pt")
	p.run("scrollTo(0, 0)")
	p.check(inView(row+"[aria-current] .badge"), inView(row+"[aria-current] :nth-child(4)"))
	p.emulate(1280, 800, "light")
	p.goTo("run/epoch_0.pt")
	p.check(inView(row + "[aria-current]"))
	p.click(id("all-steps"))
	p.click(id("tick-step") + `[aria-label="Average epoch_1.pt"]`)
	p.waitText(id("average-ticked"), "the 4 ticked")
	if rows := p.count(row); rows != 120 {
		t.Errorf("there are %d rows", rows)
	}
}
