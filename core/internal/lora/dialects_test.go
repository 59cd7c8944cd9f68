package lora_test

import (
	"math"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

const (
	kohyaFile = "dialects/kohya/style.safetensors"
	kohyaUNet = "dialects/kohya/unet"
)

func TestNamesThatPEFTSkipsAreFoundAndRepaired(t *testing.T) {
	for cause, change := range map[string]edit{
		"_orig_mod.":                  renamed("base_model.", "_orig_mod.base_model."),
		"_checkpoint_wrapped_module.": renamed(".self_attn", "._checkpoint_wrapped_module.self_attn"),
		"module.":                     renamed("base_model.", "module.base_model."),
		".default":                    renamed(".weight", ".default.weight"),
	} {
		dead := open(t, "lora/merge-plain/adapter", change)
		result, err := lora.Check(t.Context(), dead, nil, option.Options{})
		if wantFinding(t, result, diag.Error, "lora-dead-names"); err != nil || !strings.Contains(result.Findings[0].Message, `"`+cause+`"`) {
			t.Errorf("%s: got %v, %v", cause, result.Findings, err)
		}

		result, err = lora.Extract(t.Context(), dead, option.Options{Names: "peft"})
		repaired := tensorsOf(t, write(t, result, err))
		for name, saved := range tensorsOf(t, fixture.Path(t, "lora/merge-plain/adapter")) {
			wantSame(t, name, repaired[name], saved)
		}

		result, err = lora.Merge(t.Context(), open(t, "lora/merge-plain/base"), dead, option.Options{})
		wantFinding(t, result, diag.Warning, "lora-dead-names")
		fixture.Load(t, "lora/merge-plain").CheckOutput(t, write(t, result, err))
	}
	for _, wrappers := range []string{"", "base_model.model.base_model.model."} {
		result, _ := lora.Check(t.Context(), open(t, "lora/merge-plain/adapter", renamed("base_model.model.", wrappers)), nil, option.Options{})
		wantFinding(t, result, diag.Warning, "lora-dead-names")
	}
}

func TestCheckSaysWhichPEFTWouldSkipALayer(t *testing.T) {
	result, _ := lora.Check(t.Context(), open(t, "field/t5-some-layers/adapter"), nil, option.Options{})
	if wantFinding(t, result, diag.Warning, "lora-peft-version"); !result.Report.OK {
		t.Errorf("a sound adapter is called faulty: %v", result.Findings)
	}
}

func TestLyCORISIsRefusedByName(t *testing.T) {
	const module = "lora_unet_mid_block_resnets_0_conv1"
	for leaf, method := range map[string]string{
		"hada_w1_a": "LoHa", "lokr_w1": "LoKr", "lora_mid.weight": "Tucker", "dora_scale": "dora_scale", "diff_b": "diff", "oft_blocks": "OFT",
	} {
		file := open(t, kohyaFile, renamed(module+".alpha", module+"."+leaf))
		result, err := lora.Merge(t.Context(), open(t, kohyaUNet), file, option.Options{})
		wantRefusal(t, result, err, "lora-method", method)

		result, _ = lora.Check(t.Context(), file, nil, option.Options{})
		wantFinding(t, result, diag.Warning, "lora-unmergeable")
		if slices.ContainsFunc(result.Report.Modules, func(m lora.Module) bool { return m.Name == "unet.mid_block.resnets.0.conv1" }) {
			t.Errorf("%s: the module is measured as plain LoRA", leaf)
		}
	}
}

func TestNothingOfAPipelineIsDroppedSilently(t *testing.T) {
	unet := open(t, kohyaUNet)
	result, err := lora.Merge(t.Context(), unet, open(t, kohyaFile, renamed("lora_te_", "lora_prior_")), option.Options{})
	write(t, result, err)
	wantFinding(t, result, diag.Warning, "lora-other-components")

	result, err = lora.Merge(t.Context(), unet, open(t, kohyaFile, renamed("mid_block_resnets_1", "mid_block_resnets_7")), option.Options{})
	wantRefusal(t, result, err, "lora-no-match", "mid_block.resnets.7")
}

func TestComponentsThatBothFitAreAskedFor(t *testing.T) {
	unet, file := open(t, "pipelines/unet/unet"), open(t, "pipelines/unet/no-alpha.safetensors", header(func(tensors object) {
		for name, value := range tensors {
			if rest, ok := strings.CutPrefix(name, "unet."); ok {
				prefix := map[bool]string{true: "transformer.", false: "transformer_2."}[strings.Contains(name, "to_q")]
				tensors[prefix+rest] = value
				delete(tensors, name)
			}
		}
	}))
	result, err := lora.Merge(t.Context(), unet, file, option.Options{})
	wantRefusal(t, result, err, "lora-adapter", "transformer_2")
	if questions := diag.Questions(err, nil); len(questions) != 1 || len(questions[0].Choices) != 2 {
		t.Errorf("it asks %v", questions)
	}
	result, err = lora.Merge(t.Context(), unet, file, option.Options{Adapter: "transformer"})
	if write(t, result, err); result.Report.Total != 1 {
		t.Errorf("merged %d modules, want that component's one", result.Report.Total)
	}
}

func check(t *testing.T, file, base *checkpoint.Checkpoint, options option.Options) lora.Result {
	t.Helper()
	result, err := lora.Check(t.Context(), file, base, options)
	if err != nil || !result.Report.OK {
		t.Fatal(err, result.Findings)
	}
	return result
}

func TestKohyaIsMappedByBlock(t *testing.T) {
	for _, base := range []*checkpoint.Checkpoint{nil, open(t, kohyaUNet)} {
		heat := check(t, open(t, kohyaFile), base, option.Options{}).Report.HeatMap
		row, column := slices.Index(heat.Layers, "unet down 1 attn 0.0"), slices.Index(heat.Modules, "attn2.to_out.0")
		if row < 0 || column < 0 || heat.Values[row][column] == nil || !slices.Contains(heat.Layers, "text_encoder 0") {
			t.Errorf("rows %q, columns %q", heat.Layers, heat.Modules)
		}
	}
}

func TestStrength(t *testing.T) {
	file := open(t, kohyaFile)
	full, reversed := check(t, file, nil, option.Options{}).Report, check(t, file, nil, option.Options{Strength: new(-0.5)}).Report
	if got := reversed.Modules[0]; *got.Norm != *full.Modules[0].Norm/2 || got.Formula != "-0.5 × alpha / r = -0.5 × 1 / 2 = -0.25" {
		t.Errorf("got %s, of norm %v", got.Formula, *got.Norm)
	}
	dora := check(t, open(t, "lora/merge-dora/adapter"), nil, option.Options{Strength: new(0.5)})
	wantFinding(t, dora, diag.Warning, "lora-strength")
	wantFinding(t, check(t, file, nil, option.Options{Alpha: new(8.0)}), diag.Warning, "lora-alpha-overridden")

	result, err := lora.Check(t.Context(), file, nil, option.Options{Strength: new(math.NaN())})
	wantRefusal(t, result, err, "bad-option", "strength")
}

func TestLinearFactorsFitAPointwiseConvolution(t *testing.T) {
	asConvolution := header(func(tensors object) {
		for name, value := range tensors {
			if strings.Contains(name, "_proj_in.lora_") {
				value.(object)["shape"] = append(value.(object)["shape"].([]any), 1, 1)
			}
		}
	})
	result, err := lora.Merge(t.Context(), open(t, kohyaUNet), open(t, kohyaFile, asConvolution), option.Options{Strength: new(0.75)})
	c := fixture.Load(t, "dialects/kohya")
	c.Steps(t)[1].CheckOutput(t, c, write(t, result, err))
}

func TestJobsNameTheirFiles(t *testing.T) {
	empty := fixture.Read(t, fixture.Path(t, "field/empty-adapter/adapter/adapter_model.bin"))
	folder := open(t, "lora/merge-plain/adapter", beside("optimizer.pt", string(empty)))
	got := check(t, folder, nil, option.Options{}).Report.Inputs[0].String()
	if want := "Read adapter/adapter_model.safetensors, adapter/adapter_config.json. Passed over adapter/optimizer.pt."; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
