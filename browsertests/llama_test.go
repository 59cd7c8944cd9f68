package browsertests

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"depickle/internal/testing/fixture"
)

func TestConvertLlamaOnTwoRanks(t *testing.T) {
	t.Parallel()
	p := open(t)
	ckpt := fixture.Path(t, "llama/meta-llama2/ckpt")
	p.give("failed", filepath.Join(ckpt, "consolidated.01.pth"))
	p.waitText("body", "one slice of a model on 2 model-parallel ranks")
	p.look("llama-slice")
	p.give("ready", filepath.Join(ckpt, "consolidated.00.pth"), filepath.Join(ckpt, "params.json"))
	p.waitText(id("plan"), "the even rows go before the odd ones")
	p.look("llama-plan")
	dir := p.write("convert")
	p.look("llama-verified")
	p.waitText(id("fit"), "LlamaForCausalLM")
	fixture.Holds(t, "config.json", json.RawMessage(fixture.Read(t, filepath.Join(dir, "config.json"))),
		map[string]any{"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2})
	// Its source is the same model, which the tests of the command line hold against Meta's own logits.
	p.give("ready", dir)
	p.show("compare")
	p.waitText("body", "The same model")
}

func TestLlamaWithOpenQuestions(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "llama/torchtitan-scaled/ckpt"))
	p.show("convert")
	p.waitText(id("plan"), "model.safetensors")
	p.pick(id("to"), "transformers")
	p.waitText(id("question"), "Rotary base")
	p.look("llama-questions")
	p.fill(id("n-head"), "2\t")
	p.fill(id("rope-theta"), "500000\t")
	p.fill(id("rope-factor"), "8\t")
	p.waitText(id("plan"), "config.json")
	fixture.Holds(t, "config.json", json.RawMessage(fixture.Read(t, filepath.Join(p.write("convert"), "config.json"))),
		map[string]any{"num_attention_heads": 2, "rope_theta": 500_000, "rope_scaling": map[string]int{"factor": 8}})
}

func TestLlamaCanStayAsItIs(t *testing.T) {
	t.Parallel()
	p := open(t)
	p.give("ready", fixture.Path(t, "llama/litgpt-grouped/ckpt"))
	p.waitText(id("plan"), "split into queries, keys and values")
	p.click(id("plain"))
	stored, _ := fixture.Safetensors(t, filepath.Join(p.write("convert"), "model.safetensors"))
	if stored["transformer.h.0.attn.attn.weight"].Data == nil {
		t.Error("the names have changed")
	}
}
