package browsertests

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"depickle/internal/testing/fixture"
)

// writeFile puts a file in a folder, and returns its path.
func (p *page) writeFile(dir, name string, data []byte) (path string) {
	p.t.Helper()
	path = filepath.Join(dir, name)
	p.must(os.WriteFile(path, data, 0o666))
	return path
}

// copyOf returns a copy of a folder of the test data, for a test to change.
func (p *page) copyOf(name string) (dir string) {
	p.t.Helper()
	dir = filepath.Join(p.t.TempDir(), filepath.Base(name))
	p.must(os.CopyFS(dir, os.DirFS(fixture.Path(p.t, name))))
	return dir
}

// labelsStayApart checks the visible labels of every chart, in windows of several widths.
func (p *page) labelsStayApart() {
	p.t.Helper()
	for _, width := range []int64{320, 560, 730, 1000, 1280} {
		p.emulate(width, 800, "light")
		for _, fault := range eval[[]string](p, `Array.from(document.querySelectorAll(".plot")).flatMap(plot => {
			const labels = Array.from(plot.querySelectorAll(".ticks text"), e => [e.textContent, e.getBoundingClientRect()])
				.filter(([, box]) => box.width > 0);
			if (labels.length === 0) return ["a chart has no labels"];
			const collides = ([, box], i) => box.right > innerWidth || box.left < (i ? labels[i - 1][1].right : 0);
			return labels.filter(collides).map(([text]) => text + " overlaps");
		})`) {
			p.t.Errorf("at %d px, %s", width, fault)
		}
	}
}

func TestALongLogIsDrawnWithoutItsOptimizer(t *testing.T) {
	t.Parallel()
	p := open(t)
	run := p.copyOf("ghost/hf-trainer/checkpoint-60")
	p.must(os.Remove(filepath.Join(run, "optimizer.pt")))
	var log []string
	for i := 1; i < 6000; i++ {
		loss := 0.8 + 2*math.Exp(-float64(i)/600) + 0.5*math.Sin(float64(i*i))
		log = append(log, fmt.Sprintf(`{"step": %d, "loss": %g, "learning_rate": %g}`, 200*i, loss, 3e-4*(1-float64(i)/6000)))
	}
	log = append(log, `{"step": 1200000, "loss": 0.812}`, `{"step": 400000, "eval_loss": 1.1}`, `{"step": 1200000, "eval_loss": 0.93}`)
	state := `{"global_step": 1200000, "best_metric": 0.93, "log_history": [` + strings.Join(log, ",") + "]}"
	p.writeFile(run, "trainer_state.json", []byte(state))
	p.give("ready", run)
	p.show("health")
	p.waitText(id("loss-curve"), "Training loss: 0.812 at step 1,200,000")
	p.waitText(id("loss-curve"), "The line is their mean")
	p.wait(element(id("loss-curve") + " polygon.band"))
	p.waitText("main", "Best validation loss0.93")
	p.labelsStayApart()
	p.look("long-log")
}

func TestTheRuleIsIntroducedAndSaysWhatItDidNotCompare(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("ghost/fail-layers")
	p.waitText(id("about-rule"), "a tool that tests fine-tuned adapters")
	p.fill(id("min-steps"), "1000\r")
	p.waitText(id("evidence"), "Flagged by the rulenot compared")
	p.waitText(id("layer-bars"), "no part of its verdict")
	p.labelsStayApart()
	p.look("rule")
}

func TestFaultsCanBeReadAndFound(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("edges/statistics")
	p.show("inspect")
	p.click(id("scan"))
	p.waitText(id("findings"), "NaN")
	p.fill(id("search"), "inf")
	p.waitText(id("tensor-count"), "2 of")
	p.waitText(id("tensors"), "1 NaN, 2 Inf")
	p.check(`Array.from(document.querySelectorAll(".fault"), e => e.scrollWidth <= e.clientWidth).join() === "true,true"`)
	p.click(id("tensor") + ":last-of-type")
	p.waitText(id("stats-note"), "leave out NaN and Inf: 3 values")
	p.labelsStayApart()
	p.look("faults")
	p.fill(id("search"), "complex64")
	p.waitText(id("tensor-count"), "1 of")
	p.click(id("tensor"))
	p.waitText(id("stats-note"), "magnitudes")
}

func TestAScanOfSafetensorsSaysThatThereAreNoChecksums(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("formats/safetensors-input")
	p.show("inspect")
	p.click(id("scan"))
	p.waitText(id("findings"), "There are no checksums")
}

func TestADangerousArgumentCanBeReadToItsEnd(t *testing.T) {
	t.Parallel()
	p := open(t)
	call := "cos\nsystem\n" + fixture.Text(strings.Repeat("echo harmless; ", 400)+"echo the end") + "\x85R"
	opcodes := "}(" + fixture.Text("weight") + fixture.Vector("0", 2) + fixture.Text("hook") + call + "u"
	p.give("ready", p.writeFile(t.TempDir(), "model.pt", fixture.TorchZip(t, opcodes, map[string][]byte{"0": make([]byte, 8)})))
	p.show("inspect")
	p.waitText(id("arguments"), "echo the end'")
	p.look("long-argument")
}

func TestALoadThatMatchesNothingSaysSo(t *testing.T) {
	t.Parallel()
	p, dir := open(t), t.TempDir()
	adapter := string(fixture.Read(t, fixture.Path(t, "lora/load-missing/lora.safetensors")))
	other := p.writeFile(dir, "lora.safetensors", []byte(strings.ReplaceAll(adapter, "q_proj", "k_proj")))
	p.give("ready", fixture.Path(t, "lora/load-missing/model.pt"), other)
	p.show("load")
	p.write("load")
	p.waitText(".outcome.caution h2", "adapter")
	p.check("!" + element(".outcome") + `.textContent.includes("adapter loaded")`)
	p.look("load-nothing")
}

// stacks writes a model with an encoder and a decoder of many layers, a sparse weight and two settings.
func (p *page) stacks(name, values, note, modules string) (path string) {
	p.t.Helper()
	vector := fixture.Vector("0", 2)
	weights := fixture.Text("graph.weight") + "ctorch._utils\n_rebuild_sparse_tensor\nN" + vector + vector + "K\x02\x85\x87\x86R"
	for layer := range 24 {
		weights += fixture.Text(fmt.Sprintf("model.encoder.layers.%d.weight", layer)) + vector
		weights += fixture.Text(fmt.Sprintf("model.decoder.layers.%d.weight", layer)) + vector
	}
	opcodes := "}(" + fixture.Text("model") + "}(" + weights + "u" + fixture.Text("note") + fixture.Text(strings.Repeat("alike ", 100)+note) +
		fixture.Text("modules") + "c__builtin__\nset\n](" + modules + "e\x85Ru"
	return p.writeFile(p.t.TempDir(), name, fixture.TorchZip(p.t, opcodes, map[string][]byte{"0": []byte(values)}))
}

func TestCompareGoesPastSparseTensorsAndShowsWhatDiffers(t *testing.T) {
	t.Parallel()
	p, q, v := open(t), fixture.Text("q"), fixture.Text("v")
	p.give("ready", p.stacks("a.pt", "000?000?", "first", q+v), p.stacks("b.pt", "007?000?", "second", v+q))
	p.show("compare")
	p.waitText(id("not-compared"), "graph.weight (sparse in A, sparse in B)")
	p.waitText(id("changed-settings"), "alike first'")
	p.waitText(id("changed-settings"), "alike second'")
	p.check("!" + element(id("changed-settings")) + `.textContent.includes("modules")`)
	p.wait(element(".plot"))
	p.labelsStayApart()
	p.look("compare-stacks")
}

func TestCompareNamesTheDamagedSide(t *testing.T) {
	t.Parallel()
	p := open(t)
	a, b := p.stacks("a.pt", "000?000?", "", ""), p.stacks("b.pt", "000?000?", "", "")
	p.must(os.WriteFile(b, []byte(strings.Replace(string(fixture.Read(t, b)), "000?000?", "007?000?", 1)), 0o666))
	p.drop(a, b)
	p.show("compare")
	p.waitText(id("error"), "of B cannot be compared")
}
