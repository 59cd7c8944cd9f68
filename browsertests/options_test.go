package browsertests

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"depickle/internal/testing/fixture"
)

func TestTheWeightsMenuOffersModelsAlone(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "field/ultralytics/ckpt/last.pt"))
	p.waitText(id("plan"), "65 tensors")
	p.give("ready", fixture.Path(t, "resume/hf-trainer/checkpoint-6"))
	p.show("convert")
	p.check(`!/rng_state|optimizer/.test(` + element(id("select")) + `.textContent)`)
}

func TestNumbersAreReadAsPeopleTypeThem(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("lora/merge-plain")
	for text, scale := range map[string]string{"30%": "0.9", "0,8": "2.4"} {
		p.fill(id("strength"), text+"\t")
		p.waitText(id("match"), scale)
	}
}

func TestAnyBranchCanBeChosenAndCompareFindsIt(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "interrupted/lightning/last.ckpt"))
	p.pick(id("select"), "state_dict.nets")
	p.waitText(id("plan"), `"state_dict.nets"`)
	p.pick(id("select"), "…")
	p.wait(`document.activeElement.matches("input#select")`)
	p.fill(id("select"), "state_dict.nets.0\t")
	p.waitText(id("plan"), `"state_dict.nets.0"`)
	p.look("another-path")
	export := filepath.Join(p.write("convert"), "model.safetensors")
	if tensors, _ := fixture.Safetensors(t, export); len(tensors) != 2 || tensors["weight"].DType != "F32" {
		t.Errorf("the export holds %v", tensors)
	}

	p.give("ready", export)
	p.show("compare")
	p.waitText(id("compare-verdict"), "The same model")
	p.waitText(id("compare-verdict"), "state_dict.nets.0")
	p.look("compare-subtree")
	p.pick(id("select-a"), "state_dict.nets")
	p.waitText(id("compare-verdict"), `replaces "0."`)
}

func TestTheLoRAJobsTakeABranchToo(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("lora/merge-plain")
	p.pick(id("select-lora"), "model.layers")
	p.waitState("failed")
	p.pick(id("select-lora"), "")
	p.wait(element(id("plan")))
}

func TestAFieldThatCannotBeReadHidesTheOldAnswer(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("gpt2/bare-state-dict")
	p.fill(id("n-head"), "7\t")
	p.waitState("failed")
	p.fill(id("n-head"), "1,5\t")
	p.waitText("#n-head-help", "whole number")
	p.check("!" + element(id("error")))

	p.fill(id("n-head"), "2\t")
	for _, size := range []string{"5G", "500M"} {
		p.fill(id("max-shard-size"), "5\t")
		p.waitText("#max-shard-size-help", "5GB or 5MB")
		p.check("!" + element(id("plan")))
		p.look("mistake")
		p.fill(id("max-shard-size"), size+"\t")
		p.wait(element(id("plan")))
	}
}

func TestTheActivationOfABareGPT2(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.giveCase("gpt2/bare-state-dict")
	p.fill(id("n-head"), "2\t")
	p.waitText(id("config"), `"gelu_new"`)
	p.look("activation")
	p.click("[data-code=assumed-activation] button")
	p.wait("document.activeElement === " + element(id("activation")))
	p.pick(id("activation"), "gelu")
	p.waitText(id("config"), `"gelu"`)
	p.check(element(id("activation")+` option[value="relu"]`) + " !== null")
	config := fixture.Read(t, filepath.Join(p.write("convert"), "config.json"))
	fixture.Holds(t, "config", json.RawMessage(config), map[string]string{"activation_function": "gelu"})
}
