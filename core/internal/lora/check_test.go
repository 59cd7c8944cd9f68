package lora_test

import (
	"encoding/json"
	"math"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/internal/lora"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func TestIdentify(t *testing.T) {
	none, named := []string{}, []string{"default"}
	for name, want := range map[string]lora.Contents{
		"lora/merge-plain/base":               {Role: lora.RoleNone, Adapters: none},
		"lora/merge-plain/adapter":            {Role: lora.RoleAdapter, Adapters: none},
		"lora/merge-trained-bias/adapter":     {Role: lora.RoleAdapter, Adapters: none},
		"merges/tied-both/adapter":            {Role: lora.RoleAdapter, Adapters: none}, // It holds both base weights.
		"lora/load-complete/lora.safetensors": {Role: lora.RoleAdapter, Adapters: named, NeedsAlpha: true, NeedsExtract: true},
		"merges/refuse-ia3/adapter":           {Role: lora.RoleAdapter, Method: "IA3", Adapters: none, NeedsAlpha: true},
		"merges/single-tied/run":              {Role: lora.RoleFull, Adapters: named},
		"merges/single-several/state.pt":      {Role: lora.RoleFull, Adapters: []string{"default", "poems"}, NeedsAlpha: true},
		"sharded/dcp-lora/training":           {Role: lora.RoleFull, Adapters: named, NeedsAlpha: true},
		"refuse/html-page":                    {Role: lora.RoleNone, Adapters: none},
	} {
		if diff := cmp.Diff(want, lora.Identify(open(t, name))); diff != "" {
			t.Errorf("%s (-want +got):\n%s", name, diff)
		}
	}
}

func TestCheckFindsEachFault(t *testing.T) {
	const plain = "lora/merge-plain/adapter"
	for _, c := range []struct {
		name     string
		severity diag.Severity
		code     string
		edits    []edit
	}{
		{"lora/verify-none/model.pt", diag.Error, "lora-none", nil},
		{"lora/verify-nan/model.pt", diag.Error, "lora-non-finite", nil},
		{"adapters/verify-unpaired/adapter", diag.Error, "lora-unpaired", nil},
		{"adapters/verify-ranks/adapter", diag.Error, "lora-rank", nil},
		{"adapters/verify-flat/adapter", diag.Error, "lora-flat", nil},
		{"adapters/verify-empty/adapter", diag.Error, "lora-flat", nil},
		{"adapters/verify-config-rank/adapter", diag.Error, "lora-config-rank", nil},
		{"adapters/verify-untargeted/adapter", diag.Error, "lora-untargeted", nil},
		{"adapters/verify-untrained/adapter", diag.Warning, "lora-untrained", nil},
		{"adapters/verify-alpha-zero/adapter", diag.Warning, "lora-alpha-zero", nil},
		{"merges/refuse-pissa/adapter", diag.Warning, "lora-unmergeable", nil},
		{plain, diag.Error, "lora-config-variant", []edit{configured(object{"use_dora": true})}},
		{plain, diag.Error, "lora-untargeted", []edit{configured(object{"layers_to_transform": 0})}},
		{plain, diag.Error, "lora-duplicate", []edit{renamed("layers.1.", "layers.0._orig_mod.")}},
		{plain, diag.Warning, "lora-foreign", []edit{renamed("lora_A", "lora_down"), renamed("lora_B", "lora_up")}},
	} {
		t.Run(c.code, func(t *testing.T) {
			result, err := lora.Check(t.Context(), open(t, c.name, c.edits...), nil, option.Options{})
			if err != nil || result.Report.OK != (c.severity != diag.Error) || result.Report.Summary == "" {
				t.Errorf("got %+v, %v", result.Report, err)
			}
			wantFinding(t, result, c.severity, c.code)
		})
	}
}

// The norms have to be those of PEFT's merged weight less the base.
func TestCheckMeasuresTheUpdate(t *testing.T) {
	for _, name := range []string{"lora/merge-patterns", "lora/merge-rslora", "lora/merge-embedding", "lora/merge-fan-in-fan-out"} {
		result, err := lora.Check(t.Context(), open(t, name+"/adapter"), open(t, name+"/base"), option.Options{})
		if err != nil || len(result.Findings) > 0 || len(result.Report.Modules) == 0 || result.Report.Matched != result.Report.Total {
			t.Fatalf("%s: %v %v", name, err, result.Findings)
		}
		base, _ := fixture.Safetensors(t, fixture.Path(t, name+"/base/model.safetensors"))
		merged, _ := fixture.Safetensors(t, fixture.Path(t, name+"/merged.safetensors"))
		for _, m := range result.Report.Modules {
			var update, weight float64
			after := merged[m.Name+".weight"].Floats()
			for i, before := range base[m.Name+".weight"].Floats() {
				update, weight = math.Hypot(update, after[i]-before), math.Hypot(weight, before)
			}
			fixture.Holds(t, m.Name, m, object{"norm": update, "relative": update / weight})
		}
	}
}

func TestCheckReport(t *testing.T) {
	result, err := lora.Check(t.Context(), open(t, "lora/merge-fan-in-fan-out/adapter"), nil, option.Options{})
	if err != nil {
		t.Fatal(err)
	}
	fixture.Holds(t, "report", result.Report, object{
		"scale":    "alpha / r = 6 / 2 = 3",
		"heat_map": object{"relative": false, "layers": []string{"0", "1"}, "modules": []string{"c_attn", "attn.c_proj", "mlp.c_proj"}},
	})
	if last := result.Report.Modules[5]; last.Name != "transformer.h.1.mlp.c_proj" || *result.Report.HeatMap.Values[1][2] != *last.Norm {
		t.Errorf("the last cell is not that of %+v", last)
	}
	data, err := json.Marshal(result.Report)
	var back *lora.Report
	if err != nil || json.Unmarshal(data, &back) != nil || !cmp.Equal(back, result.Report) {
		t.Errorf("the report does not survive JSON (%v): %s", err, cmp.Diff(result.Report, back))
	}
}

func TestCheckNeverGuessesAlpha(t *testing.T) {
	for _, change := range []edit{withoutConfig, configured(object{"lora_alpha": nil})} {
		result, err := lora.Check(t.Context(), open(t, "lora/merge-plain/adapter", change), nil, option.Options{})
		if r := result.Report; err != nil || !r.OK || !r.NeedsAlpha || r.Scale != "" || r.Modules[0].Scale != nil {
			t.Errorf("got %+v, %v", r, err)
		}
	}
}
