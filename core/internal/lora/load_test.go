package lora_test

import (
	"testing"

	"depickle/core/internal/lora"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestLoadReportsASingleKey(t *testing.T) {
	const module = "base_model.model.model.layers.1.self_attn."
	for _, strict := range []bool{false, true} {
		adapter := open(t, "lora/load-peft-names/adapter_model.safetensors", renamed(module+"q_proj.lora_B", module+"k_proj.lora_B"))
		result, err := lora.Load(t.Context(), open(t, "lora/load-peft-names/model.pt"), adapter, option.Options{Strict: &strict})
		if err != nil || (result.Plan == nil) != strict {
			t.Errorf("strict is %v, and the plan %v (%v)", strict, result.Plan, err)
		}
		fixture.Holds(t, "report", result.Report, object{
			"ok": !strict, "matched": 7, "total": 8,
			"missing": []string{module + "q_proj.lora_B.default.weight"}, "unexpected": []string{module + "k_proj.lora_B.default.weight"},
		})
	}
}

func TestLoadFailsWhenItWouldChangeNothing(t *testing.T) {
	result, err := lora.Load(t.Context(), open(t, "lora/merge-plain/base"), open(t, "lora/merge-plain/adapter"), option.Options{})
	if err != nil || result.Report.OK || result.Plan != nil {
		t.Errorf("got %+v, %v", result.Report, err)
	}
	wantFinding(t, result, diag.Error, "lora-no-match")
}

func TestLoadOfOtherModulesFailsOnlyWhenStrict(t *testing.T) {
	for _, strict := range []bool{false, true} {
		adapter := open(t, "lora/load-missing/lora.safetensors", renamed("q_proj", "k_proj"))
		result, err := lora.Load(t.Context(), open(t, "lora/load-missing/model.pt"), adapter, option.Options{Strict: &strict})
		if err != nil || result.Report.OK == strict || result.Report.Matched != 0 {
			t.Errorf("strict is %v: got %+v, %v", strict, result.Report, err)
		}
		wantFinding(t, result, diag.Warning, "lora-no-match")
	}
}

func TestLoadProposesARename(t *testing.T) {
	c := fixture.Load(t, "lora/load-peft-names")
	model, adapter := open(t, c.Name+"/model.pt"), open(t, c.Name+"/adapter_model.safetensors", renamed("model.layers", "layers"))
	result, err := lora.Load(t.Context(), model, adapter, option.Options{})
	if err != nil || result.Report.OK || result.Report.Rename == nil {
		t.Fatalf("got %+v, %v", result.Report, err)
	}
	result, err = lora.Load(t.Context(), model, adapter, option.Options{Rename: option.Renames(result.Report.Rename.String()), Strict: new(true)})
	c.CheckOutput(t, write(t, result, err))
}
