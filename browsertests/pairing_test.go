package browsertests

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"depickle/internal/testing/fixture"
)

// trainerOutput lays out a Trainer's folder. The case's adapter is that of step 40, and another is at the top and at step 100.
func trainerOutput(t *testing.T, at40, others string) string {
	t.Helper()
	out := filepath.Join(t.TempDir(), "out")
	put := func(path string, content []byte) {
		if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(path, content, 0o666); err != nil {
			t.Fatal(err)
		}
	}
	for step, from := range map[int]string{0: others, 40: at40, 100: others} {
		dir := out
		if step > 0 {
			dir = filepath.Join(out, fmt.Sprint("checkpoint-", step))
			put(filepath.Join(dir, "trainer_state.json"), fmt.Appendf(nil, `{"global_step": %d, "log_history": []}`, step))
			put(filepath.Join(dir, "optimizer.pt"), fixture.Read(t, fixture.Path(t, "resume/hf-trainer/checkpoint-6/optimizer.pt")))
		}
		put(filepath.Join(dir, "adapter_model.safetensors"), fixture.Read(t, fixture.Path(t, from)))
		config, err := os.ReadFile(filepath.Join(filepath.Dir(fixture.Path(t, from)), "adapter_config.json"))
		if err == nil {
			put(filepath.Join(dir, "adapter_config.json"), config)
		}
	}
	return out
}

func TestTheCheckpointOnScreenIsTheOneThatPairs(t *testing.T) {
	const other = "lora/merge-rslora/adapter/adapter_model.safetensors"
	for _, pairing := range []struct{ job, name, adapter, model, button string }{
		{"merge", "lora/merge-plain", "adapter/adapter_model.safetensors", "base", "Merge out/checkpoint-40 into base"},
		{"load", "lora/load-complete", "lora.safetensors", "model.pt", "Load out/checkpoint-40 into model.pt"},
	} {
		t.Run(pairing.job, func(t *testing.T) {
			p, c := open(t), fixture.Load(t, pairing.name)
			p.give("ready", trainerOutput(t, pairing.name+"/"+pairing.adapter, other))
			if shown := p.text("h1"); shown != "out/checkpoint-100" {
				t.Errorf("it opens on %s, not on the last checkpoint with optimizer state", shown)
			}
			p.wait(element(id("ghost-verdict") + `:not([data-verdict="SKIP"])`))

			p.goTo("out/checkpoint-40")
			p.give("ready", filepath.Join(c.Dir, pairing.model))
			p.waitText(id(pairing.job), pairing.button)
			p.look("pairing-" + pairing.job)
			c.CheckOutput(t, p.write(pairing.job))
		})
	}
}

func TestAConfigThatDoesNotFitWaitsForItsWeights(t *testing.T) {
	p := open(t)
	p.giveCase("formats/bin-shards")
	c := fixture.Load(t, "gpt2/hf-lm-head")
	p.give("ready", filepath.Join(c.Dir, "model", "config.json"))
	p.waitText(id("notice"), "waits for its own weights")
	p.look("config-waits")
	p.give("ready", filepath.Join(c.Dir, "model", "pytorch_model.bin"))
	p.waitText(id("notice"), "together with config.json")
	c.CheckOutput(t, p.write("convert"))

	p.goTo("model")
	config := fixture.Read(t, filepath.Join(p.write("convert"), "config.json"))
	fixture.Holds(t, "config", json.RawMessage(config),
		json.RawMessage(fixture.Read(t, fixture.Path(t, "formats/bin-shards/model/config.json"))))
}

func TestAnAdaptersConfigWaitsOrCanBeUndone(t *testing.T) {
	p := open(t)
	c := p.giveCase("lora/merge-plain")
	p.give("ready", fixture.Path(t, "lora/merge-rslora/adapter/adapter_config.json")) // Its rank is another.
	p.waitText(id("notice"), "waits for its own weights")
	p.waitText("main", "alpha / r = 6 / 2")

	stronger := filepath.Join(t.TempDir(), "adapter_config.json")
	own := fixture.Read(t, filepath.Join(c.Dir, "adapter", "adapter_config.json"))
	p.must(os.WriteFile(stronger, bytes.Replace(own, []byte(`"lora_alpha": 6`), []byte(`"lora_alpha": 9`), 1), 0o666))
	p.give("ready", stronger)
	p.waitText("main", "alpha / r = 9 / 2")
	p.look("replaced")
	p.click(id("undo"))
	p.waitText("main", "alpha / r = 6 / 2")
	c.CheckOutput(t, p.write("merge"))
}
