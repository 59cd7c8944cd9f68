package lora_test

import (
	"encoding/json"
	"path/filepath"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestExtractNamesItsFile(t *testing.T) {
	for _, c := range []struct {
		options       option.Options
		file, warning string
	}{
		{option.Options{}, "lora_adapter.safetensors", "lora-names-kept"},
		{option.Options{Iteration: new(int64(0))}, "lora_adapter_iteration_0.safetensors", "lora-companions-left"},
		{option.Options{Names: "peft"}, "adapter_model.safetensors", "lora-alpha-missing"},
	} {
		result, err := lora.Extract(t.Context(), open(t, "lora/extract-peft-names/model.pt"), c.options)
		if err != nil || len(result.Plan.Files) != 1 || result.Plan.Files[0].Name != c.file {
			t.Fatalf("got %+v (%v), want only %s", result.Plan, err, c.file)
		}
		wantFinding(t, result, diag.Warning, c.warning)
	}
}

// What the tensors tell has to agree with the config that PEFT had.
func TestExtractDerivesTheConfig(t *testing.T) {
	for name, options := range map[string]option.Options{
		"extract-ranks":   {Alpha: new(6.0)},
		"extract-dora":    {Alpha: new(6.0), RSLoRA: true},
		"extract-several": {Alpha: new(9.0), Adapter: "poems"},
	} {
		options.Names = "peft"
		result, err := lora.Extract(t.Context(), open(t, "adapters/"+name+"/state.pt"), options)
		dir := write(t, result, err)
		var own object
		if err := json.Unmarshal(fixture.Read(t, fixture.Path(t, "adapters/"+name+"/adapter_config.json")), &own); err != nil {
			t.Fatal(err)
		}
		want := object{}
		for _, key := range []string{"peft_type", "r", "lora_alpha", "use_dora", "use_rslora", "fan_in_fan_out", "modules_to_save"} {
			want[key] = own[key]
		}
		fixture.Holds(t, name, json.RawMessage(fixture.Read(t, filepath.Join(dir, "adapter_config.json"))), want)

		// A target too many or too few, or a wrong rank, would be a finding.
		adapter, err := checkpoint.Open(t.Context(), fixture.Files(t, dir))
		if err != nil {
			t.Fatal(err)
		}
		merge, err := lora.Merge(t.Context(), open(t, "adapters/"+name+"/base"), adapter, option.Options{})
		if err != nil || len(merge.Findings) != 1 || merge.Findings[0].Code != "no-tokenizer" {
			t.Errorf("%s: %v %v", name, err, merge.Findings)
		}
	}
}

func TestExtractFromAnAdapterKeepsItsSavedModules(t *testing.T) {
	result, err := lora.Extract(t.Context(), open(t, "lora/merge-modules-to-save/adapter"), option.Options{Names: "peft"})
	config := fixture.Read(t, filepath.Join(write(t, result, err), "adapter_config.json"))
	fixture.Holds(t, "config", json.RawMessage(config), object{"modules_to_save": []string{"lm_head", "model.norm"}})
}

func TestExtractTakesAStateOfTrainableTensorsForAnAdapter(t *testing.T) {
	state := open(t, "meshes/trainable-dcp/trainable")
	result, err := lora.Extract(t.Context(), state, option.Options{Names: "peft", Alpha: new(6.0)})
	if role := lora.Identify(state).Role; role != lora.RoleAdapter || !holds(t, write(t, result, err), "adapter_config.json", "lm_head") {
		t.Errorf("its role is %s, or the config lacks the head", role)
	}
}

func TestExtractKeepsAnEmbeddingThatLooksResized(t *testing.T) {
	const name = "architectures/extract-grown"
	resized := rewrite("/config.json", withKeys(object{"vocab_size": 27}))
	for _, state := range []*checkpoint.Checkpoint{open(t, name+"/run/state.pt"), open(t, name+"/run", resized)} {
		result, err := lora.Extract(t.Context(), state, option.Options{Names: "peft"})
		fixture.Load(t, name).CheckOutput(t, write(t, result, err))
	}
	added := open(t, "lora/extract/model.pt", beside("added_tokens.json", `{"<new>": 23}`))
	result, err := lora.Extract(t.Context(), added, option.Options{Names: "peft"})
	if !holds(t, write(t, result, err), "adapter_model.safetensors", "embed_tokens") {
		t.Error("the embedding is left out, although a token was added")
	}
	result, _ = lora.Extract(t.Context(), open(t, "lora/extract/model.pt"), option.Options{Names: "peft"})
	wantFinding(t, result, diag.Info, "lora-embedding-left")
}

func TestExtractRefusesModulesThatNoConfigDescribes(t *testing.T) {
	adapter := open(t, "merges/lora-bias/adapter", renamed("q_proj.lora_B.bias", "q_proj.bias"))
	result, err := lora.Extract(t.Context(), adapter, option.Options{Names: "peft"})
	wantRefusal(t, result, err, "lora-config", "q_proj")
}

func TestSeveralAdaptersNeedAChoice(t *testing.T) {
	state, adapter := open(t, "adapters/load-several/state.pt"), open(t, "adapters/load-several/adapter_model.safetensors")
	for _, options := range []option.Options{{}, {Adapter: "prose"}} {
		for _, job := range []func() (lora.Result, error){
			func() (lora.Result, error) { return lora.Extract(t.Context(), state, options) },
			func() (lora.Result, error) { return lora.Load(t.Context(), state, adapter, options) },
			func() (lora.Result, error) { return lora.Merge(t.Context(), state, nil, options) },
		} {
			result, err := job()
			wantRefusal(t, result, err, "lora-adapter", "default, poems")
			fixture.Holds(t, "report", result.Report, object{"needs_adapter": true, "adapters": []string{"default", "poems"}})
		}
	}
}
