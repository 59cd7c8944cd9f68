package lora_test

import (
	"encoding/binary"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// wantStrictRefusal holds that only --strict=false gives the output, and that it is then not called usable.
func wantStrictRefusal(t *testing.T, base, adapter *checkpoint.Checkpoint, options option.Options, code, mention string) {
	t.Helper()
	result, err := lora.Merge(t.Context(), base, adapter, options)
	isIt := func(f diag.Diagnostic) bool {
		return f.Code == code && f.Severity == diag.Error && strings.Contains(f.Message, mention)
	}
	if err != nil || result.Report.OK || !result.Plan.IsRefused() || !slices.ContainsFunc(result.Findings, isIt) {
		t.Fatalf("got %v and %v, want %s mentioning %q", err, result.Findings, code, mention)
	}
	options.Strict = new(false)
	if result, _ = lora.Merge(t.Context(), base, adapter, options); !result.Report.OK || verified(t, result).Usable {
		t.Errorf("without strict: %v", result.Findings)
	}
}

func verified(t *testing.T, result lora.Result) *export.Result {
	t.Helper()
	written, err := result.Plan.Write(t.Context(), source.Dir(filepath.Join(t.TempDir(), "out")))
	if err != nil {
		t.Fatal(err)
	}
	return written
}

func reopen(t *testing.T, dir string) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), fixture.Files(t, dir))
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func hasFinding(result lora.Result, code string) bool {
	return slices.ContainsFunc(result.Findings, func(f diag.Diagnostic) bool { return f.Code == code })
}

// without drops the tensors whose names hold a text.
func without(text string) edit {
	return rewrite(".safetensors", func(t *testing.T, data []byte) []byte {
		t.Helper()
		end := 8 + binary.LittleEndian.Uint64(data)
		var kept []byte
		header := editJSON(t, data[8:end], func(tensors object) {
			for name, value := range tensors {
				if offsets, _ := value.(object)["data_offsets"].([]any); offsets == nil || strings.Contains(name, text) {
					delete(tensors, name)
				} else {
					own := data[end:][int(offsets[0].(float64)):int(offsets[1].(float64))]
					value.(object)["data_offsets"], kept = []int{len(kept), len(kept) + len(own)}, append(kept, own...)
				}
			}
		})
		return slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), header, kept)
	})
}

func TestAnAdapterThatLacksATargetIsRefused(t *testing.T) {
	for _, c := range []struct{ name, dropped, mention string }{
		{"lora/merge-plain", "layers.1.", "layers.1.self_attn.q_proj"},
		{"lora/merge-plain", "v_proj", "layers.0.self_attn.v_proj"},
		{"lora/merge-modules-to-save", "lm_head", "lm_head"},
		{"field/multimodal-stored-names", "layers.0.self_attn.v_proj", "model.language_model.layers.0.self_attn.v_proj"},
		{"tuned/experts-apart-0.18", "experts", "experts.gate_up_proj"},
		{"tuned/tokens-tied", "trainable_tokens", "trainable_token_indices"},
	} {
		t.Run(c.name+"/"+c.dropped, func(t *testing.T) {
			base, adapter := open(t, c.name+"/base"), open(t, c.name+"/adapter", without(c.dropped))
			wantStrictRefusal(t, base, adapter, option.Options{}, "lora-incomplete", c.mention)
			result, _ := lora.Check(t.Context(), adapter, base, option.Options{})
			wantFinding(t, result, diag.Error, "lora-incomplete")
		})
	}
}

func TestATowerThatTrainingMayNotHaveLoadedIsOnlyAWarning(t *testing.T) {
	const name = "field/multimodal-stored-names"
	result, err := lora.Merge(t.Context(), open(t, name+"/base"), open(t, name+"/adapter", without("visual")), option.Options{})
	write(t, result, err)
	wantFinding(t, result, diag.Warning, "lora-incomplete")
}

func TestAStateIsHeldAgainstTheBaseThatIsGiven(t *testing.T) {
	const name = "field/state-with-trained-base"
	wantStrictRefusal(t, open(t, name+"/base"), open(t, name+"/state.pt"), option.Options{Alpha: new(4.0)}, "lora-other-base", "model.")

	// The base that a state was trained on is no fault in another dtype.
	base, state := open(t, "adapters/extract-ranks/base"), open(t, "adapters/extract-ranks/state.pt")
	stored, _ := model.Stored(base, option.Options{})
	plan, _, err := export.For(stored, option.Options{DType: "BF16"})
	for _, given := range []*checkpoint.Checkpoint{base, reopen(t, write(t, lora.Result{Plan: plan}, err))} {
		if result, err := lora.Merge(t.Context(), given, state, option.Options{Alpha: new(6.0)}); err != nil || !result.Report.OK {
			t.Errorf("got %v, %v", result.Findings, err)
		}
	}
}

func TestPiSSANeedsItsOwnBase(t *testing.T) {
	base := open(t, "merges/refuse-pissa/base")
	adapter := open(t, "merges/refuse-pissa/adapter")
	result, err := lora.Merge(t.Context(), base, adapter, option.Options{})
	wantRefusal(t, result, err, "lora-option", "pissa")
	result, err = lora.Merge(t.Context(), base, adapter, option.Options{Strict: new(false)})
	write(t, result, err)
	wantStrictRefusal(t, base, open(t, "merges/single-pissa/run"), option.Options{}, "lora-other-base", "q_proj")
}

func TestAnAdapterIsMergedOnlyOnce(t *testing.T) {
	for name, options := range map[string]option.Options{"lora/merge-plain": {MaxShardSize: 2000}, "lora/merge-fan-in-fan-out": {To: option.ToTransformers}} {
		adapter := open(t, name+"/adapter")
		result, err := lora.Merge(t.Context(), open(t, name+"/base"), adapter, options)
		merged := reopen(t, write(t, result, err))
		wantStrictRefusal(t, merged, adapter, option.Options{}, "lora-merged-before", "already")
		wantStrictRefusal(t, merged, open(t, name+"/adapter", renamed("base_model.", "_orig_mod.base_model.")), option.Options{}, "lora-merged-before", "already")
	}

	// Another adapter may follow, and the first is still known after that.
	first, second := open(t, "lora/merge-plain/adapter"), open(t, "lora/merge-rslora/adapter")
	merged := open(t, "lora/merge-plain/base")
	for _, adapter := range []*checkpoint.Checkpoint{first, second} {
		result, err := lora.Merge(t.Context(), merged, adapter, option.Options{})
		merged = reopen(t, write(t, result, err))
	}
	wantStrictRefusal(t, merged, first, option.Options{}, "lora-merged-before", "already")
}

func TestAnotherBasesNameIsAWarning(t *testing.T) {
	base := open(t, "lora/merge-plain/base", configured(object{"_name_or_path": "org/Tiny-8B"}))
	for recorded, want := range map[string]bool{
		"org/Tiny-8B-Instruct": true, `C:\models\Other`: true, "": false, "/data/tiny-8b/": false, "unsloth/tiny-8b-unsloth-bnb-4bit": false,
		"/root/.cache/huggingface/hub/models--org--Tiny-8B/snapshots/1f": false,
	} {
		adapter := open(t, "lora/merge-plain/adapter", configured(object{"base_model_name_or_path": recorded}))
		if result, err := lora.Merge(t.Context(), base, adapter, option.Options{}); err != nil || hasFinding(result, "lora-base-name") != want {
			t.Errorf("%s: got %v, %v", recorded, result.Findings, err)
		}
	}
}

func TestWithoutItsBaseAnAdapterNamesIt(t *testing.T) {
	adapter := open(t, "lora/merge-plain/adapter", configured(object{"base_model_name_or_path": "org/Tiny-8B"}))
	result, err := lora.Merge(t.Context(), adapter, nil, option.Options{})
	wantRefusal(t, result, err, "lora-no-base", "org/Tiny-8B")
}

func TestExtractKeepsThePathThatPEFTNeeds(t *testing.T) {
	adapter := open(t, "lora/merge-plain/adapter", configured(object{"base_model_name_or_path": "/home/me/base", "revision": "/home/me/other"}))
	result, err := lora.Extract(t.Context(), adapter, option.Options{Names: "peft"})
	if dir := write(t, result, err); !holds(t, dir, "adapter_config.json", "/home/me/base") || holds(t, dir, "adapter_config.json", "me/other") {
		t.Error("the base's path was cut, or another was not")
	}
}

func TestOnlyWhatIsUsableIsCalledSo(t *testing.T) {
	state, untrained := open(t, "lora/extract/model.pt"), open(t, "adapters/verify-untrained/adapter")
	into, forPEFT := open(t, "lora/load-missing/model.pt"), option.Options{Names: "peft", Alpha: new(6.0)}
	headlines := map[string]bool{}
	expect := func(usable bool) func(lora.Result, error) {
		return func(result lora.Result, err error) {
			t.Helper()
			if err != nil {
				t.Fatal(err)
			}
			written := verified(t, result)
			if written.Usable != usable || strings.HasPrefix(written.Headline, "Verified") != usable || headlines[written.Headline] {
				t.Errorf("usable is %v, under the headline %q", written.Usable, written.Headline)
			}
			headlines[written.Headline] = true
		}
	}
	expect(true)(lora.Extract(t.Context(), state, forPEFT))
	expect(false)(lora.Extract(t.Context(), state, option.Options{}))
	expect(false)(lora.Extract(t.Context(), state, option.Options{Names: "peft"}))
	expect(false)(lora.Extract(t.Context(), untrained, forPEFT))
	expect(false)(lora.Merge(t.Context(), open(t, "lora/merge-plain/base"), untrained, option.Options{Alpha: new(6.0)}))
	expect(true)(lora.Load(t.Context(), open(t, "lora/load-complete/model.pt"), open(t, "lora/load-complete/lora.safetensors"), option.Options{}))
	expect(false)(lora.Load(t.Context(), into, open(t, "lora/load-missing/lora.safetensors"), option.Options{}))
	expect(false)(lora.Load(t.Context(), into, open(t, "lora/load-missing/lora.safetensors", renamed("q_proj", "k_proj")), option.Options{}))
}
