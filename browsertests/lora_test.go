package browsertests

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"depickle/internal/testing/fixture"
)

func TestCheckAnAdapter(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("lora/verify-nan")
	p.show("check")
	p.wait(element(id("lora-verdict") + ".bad"))
	p.waitText(id("findings"), "q_proj.lora_B")
	fixture.Holds(t, "report", p.report(), map[string]any{"lora": c.Lora})

	p.give("ready", fixture.Path(t, "lora/merge-plain/adapter"))
	p.show("check")
	p.wait(element(id("lora-verdict") + ".good"))
	p.wait(element(id("heat-map")))
}

func TestExtractOneOfSeveralAdapters(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := p.giveCase("adapters/extract-several")
	p.show("extract")
	p.wait(element(id("question")))
	p.pick(id("adapter"), "poems")
	p.fill(id("alpha"), "9\t")
	p.waitText(id("plan"), "adapter_config.json")
	p.screenshot("extract")
	dir := p.write("extract")
	c.CheckOutput(t, dir)
	fixture.Holds(t, "config", json.RawMessage(fixture.Read(t, filepath.Join(dir, "adapter_config.json"))), map[string]int{"lora_alpha": 9})
}

func TestLoadAnAdapter(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("lora/load-complete").CheckOutput(t, p.write("load"))

	p.giveCase("lora/load-missing-strict")
	p.waitText(id("match"), "4 missing")
	p.click(id("strict"))
	p.waitState("failed")
	p.screenshot("load-refused")
}

func TestMergeTogetherOrInTurn(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("merges/sharded-base").CheckOutput(t, p.write("merge"))

	c := fixture.Load(t, "lora/merge-bf16")
	p.click(id("clear"))
	p.waitState("empty")
	p.give("ready", c.Paths()[1])
	p.give("ready", c.Paths()[0])
	c.CheckOutput(t, p.write("merge"))
	p.wait(element(id("rounding")))
	p.waitText(".outcome "+id("pair"), "adapter")
	p.waitText(id("verification"), "alpha / r = ")
}

func TestMergeOfChosenFiles(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := fixture.Load(t, "merges/sharded-base")
	loose, err := filepath.Glob(filepath.Join(c.Dir, "*", "*"))
	p.must(err)
	p.choose(id("file-input"), loose...)
	c.CheckOutput(t, p.write("merge"))
}

func TestMergeAfterAcceptingARename(t *testing.T) {
	t.Parallel()
	p := open(t)
	c := fixture.Load(t, "merges/prefix")
	adapter := filepath.Join(t.TempDir(), "adapter")
	p.must(os.CopyFS(adapter, os.DirFS(c.Paths()[1])))
	weights := filepath.Join(adapter, "adapter_model.safetensors")
	p.must(os.WriteFile(weights, bytes.ReplaceAll(fixture.Read(t, weights), []byte(".transformer."), []byte(".my_backbone.")), 0o600))
	p.give("failed", c.Paths()[0], adapter)
	p.check("!" + element(id("error")) + `.textContent.includes("--")`)
	p.look("merge-rename")
	p.click(id("accept-rename"))
	p.waitState("ready")
	c.CheckOutput(t, p.write("merge"))
}

func TestFoldersOfOneNameKeepTheirConfigs(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "lora/merge-plain/adapter"), fixture.Path(t, "lora/merge-rslora/adapter"))
	p.show("check")
	p.waitText("h1", "adapter (1)")
	p.waitText(".facts", "alpha / √r = 6 / √3")
	p.click(id("checkpoint") + `[title="adapter"]`)
	p.waitText(".facts", "alpha / r = 6 / 2")
}

func TestLooseFilesWithTwoConfigsAreRefused(t *testing.T) {
	t.Parallel()
	p := open(t)
	plain, _ := filepath.Glob(filepath.Join(fixture.Path(t, "lora/merge-plain/adapter"), "*"))
	rslora, _ := filepath.Glob(filepath.Join(fixture.Path(t, "lora/merge-rslora/adapter"), "*"))
	p.drop(append(plain, rslora...)...)
	p.waitState("failed")
	p.waitText(id("error"), "several are called adapter_config.json")
}

func TestMergeAKohyaFile(t *testing.T) {
	t.Parallel()
	p, c := open(t), fixture.Load(t, "dialects/kohya")
	p.give("ready", filepath.Join(c.Dir, "style.safetensors"))
	p.show("check")
	p.wait(element(id("lora-verdict") + ".good"))
	p.waitText(id("heat-map"), "attn2.to_k")
	p.screenshot("kohya-check")

	p.give("ready", filepath.Join(c.Dir, "unet"))
	p.show("merge")
	p.waitText(id("findings"), "text_encoder")
	p.fill(id("strength"), "0.75\t")
	p.waitText("main", "0.375")
	p.screenshot("kohya-merge")
	c.Steps(t)[1].CheckOutput(t, c, p.write("merge"))
}

func TestRepairNamesThatPEFTSkips(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "field/dead-names/compiled-blocks"))
	p.show("check")
	p.wait(element(id("lora-verdict") + ".bad"))
	p.waitText(id("findings"), "_orig_mod")
	p.waitText(id("lora-inputs"), "adapter_model.safetensors")
	p.screenshot("dead-names")
	p.show("extract")
	repaired, _ := fixture.Safetensors(t, filepath.Join(p.write("extract"), "*.safetensors"))
	if _, ok := repaired["base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"]; !ok {
		t.Error("the names were not repaired")
	}
}
