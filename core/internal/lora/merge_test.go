package lora_test

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/internal/lora"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// The acceptance test of cmd/depickle compares every merge fixture with PEFT's result.

func TestMergeRefuses(t *testing.T) {
	const plain, q = "lora/merge-plain", "model.layers.0.self_attn.q_proj.weight"
	ensured := object{"ensure_weight_tying": true, "peft_version": "0.19.0"}
	set := func(key string, value any) edit {
		return header(func(tensors object) { tensors[q].(object)[key] = value })
	}
	for name, c := range map[string]struct {
		from          string
		base, adapter []edit
		options       option.Options
		code, mention string
	}{
		"no alpha":         {plain, nil, []edit{withoutConfig}, option.Options{}, "lora-alpha-missing", "--alpha"},
		"NaN for alpha":    {plain, nil, nil, option.Options{Alpha: new(math.NaN())}, "bad-option", "alpha"},
		"rsLoRA denied":    {plain, nil, nil, option.Options{RSLoRA: true}, "bad-option", "rsLoRA"},
		"no such adapter":  {plain, nil, nil, option.Options{Adapter: "poems"}, "lora-adapter", "poems"},
		"unknown option":   {plain, nil, []edit{configured(object{"use_magic": 1})}, option.Options{}, "lora-option", "use_magic"},
		"foreign names":    {plain, nil, []edit{renamed("lora_A", "lora_x")}, option.Options{}, "lora-foreign", "lora_x"},
		"GPTQ config":      {plain, []edit{configured(object{"quantization_config": object{"quant_method": "gptq"}})}, nil, option.Options{}, "lora-quantized", "quantized"},
		"bitsandbytes":     {plain, []edit{renamed("k_proj.weight", "k_proj.weight.absmax")}, nil, option.Options{}, "lora-quantized", "quantized"},
		"integer target":   {plain, []edit{set("dtype", "I32")}, nil, option.Options{}, "lora-quantized", "int32"},
		"another width":    {plain, []edit{set("shape", []int{4, 16})}, nil, option.Options{}, "lora-no-match", "matched 3 of 4"},
		"a layer short":    {plain, []edit{renamed("layers.1.", "layers.2.")}, nil, option.Options{}, "lora-no-match", "matched 2 of 4"},
		"headless base":    {"merges/tied-head", []edit{configured(object{"tie_word_embeddings": false})}, nil, option.Options{}, "lora-no-match", "lm_head"},
		"ensured update":   {"merges/tied-head", nil, []edit{configured(ensured)}, option.Options{}, "lora-option", "ensure_weight_tying"},
		"unknown family":   {"merges/classifier", []edit{configured(object{"model_type": "albert"})}, nil, option.Options{}, "lora-no-match", "score"},
		"another task":     {"merges/classifier", nil, []edit{configured(object{"task_type": "QUESTION_ANS"})}, option.Options{}, "lora-no-match", "score"},
		"padded embedding": {"merges/grown", []edit{configured(object{"vocab_size": 20})}, nil, option.Options{}, "lora-vocabulary", "vocab_size"},
		"no bias for B's":  {"merges/lora-bias", []edit{renamed("q_proj.bias", "q_proj.shift")}, nil, option.Options{}, "lora-no-match", "q_proj.bias"},
	} {
		t.Run(name, func(t *testing.T) {
			result, err := lora.Merge(t.Context(), open(t, c.from+"/base", c.base...), open(t, c.from+"/adapter", c.adapter...), c.options)
			wantRefusal(t, result, err, c.code, c.mention)
			if match := result.Report.Match; match != nil && match.Rename != nil {
				t.Errorf("it proposes %+v", match.Rename)
			}
		})
	}
}

func TestMergeRefusesWrongRoles(t *testing.T) {
	base, adapter, full := open(t, "lora/merge-plain/base"), open(t, "lora/merge-plain/adapter"), open(t, "lora/extract/model.pt")
	result, err := lora.Merge(t.Context(), base, nil, option.Options{})
	wantRefusal(t, result, err, "lora-none", "nothing to merge")
	result, err = lora.Merge(t.Context(), adapter, nil, option.Options{})
	wantRefusal(t, result, err, "lora-no-base", "base")
	result, err = lora.Merge(t.Context(), adapter, base, option.Options{})
	wantRefusal(t, result, err, "lora-no-base", "base model")
	result, err = lora.Merge(t.Context(), full, adapter, option.Options{})
	wantRefusal(t, result, err, "lora-adapted-base", "already")
}

func TestMergeWritesNothingForAFaultyAdapter(t *testing.T) {
	for _, name := range []string{"lora/verify-inf", "adapters/verify-unpaired", "adapters/verify-config-rank", "adapters/verify-untargeted"} {
		result, err := lora.Merge(t.Context(), open(t, "lora/merge-plain/base"), open(t, name+"/adapter"), option.Options{Alpha: new(6.0)})
		if err != nil || result.Report.OK || result.Plan != nil {
			t.Errorf("%s: got %+v, %v", name, result.Report, err)
		}
	}
}

func TestMergeProposesARenameAndWaitsForIt(t *testing.T) {
	for name, c := range map[string]struct {
		adapter []edit
		want    lora.Rename
	}{
		"lora/merge-plain": {[]edit{renamed("base_model.model.", "base_model.model.base_model.model.")}, lora.Rename{From: "base_model.model."}},
		"lora/merge-embedding": {
			[]edit{renamed("model.layers", "text.layers"), renamed("model.embed_tokens", "tokens.embed_tokens")},
			lora.Rename{From: "text.", To: "model.", Also: &lora.Rename{From: "tokens.", To: "model."}},
		},
	} {
		base, adapter := open(t, name+"/base"), open(t, name+"/adapter", c.adapter...)
		result, err := lora.Merge(t.Context(), base, adapter, option.Options{})
		if wantRefusal(t, result, err, "lora-no-match", "--rename"); !cmp.Equal(result.Report.Rename, &c.want) {
			t.Fatalf("%s: got %+v, want %+v", name, result.Report.Rename, c.want)
		}
		accepted := option.Renames(result.Report.Rename.String())
		result, err = lora.Merge(t.Context(), base, adapter, option.Options{Rename: accepted})
		fixture.Load(t, name).CheckOutput(t, write(t, result, err))
	}
}

func TestMergeAsksForALayoutInDoubt(t *testing.T) {
	result, err := lora.Merge(t.Context(), open(t, "merges/square-undecided/base.pt"), open(t, "merges/square-undecided/adapter"), option.Options{})
	if wantRefusal(t, result, err, "lora-layout", "mix.weight"); !result.Report.NeedsLayout {
		t.Error("the report does not ask for it")
	}
}

func TestMergeWithoutTheAdaptersConfig(t *testing.T) {
	for _, name := range []string{"lora/merge-fan-in-fan-out", "lora/merge-dora", "merges/square-conv1d", "merges/tied-saved-head", "merges/grown-tied-embedding"} {
		result, err := lora.Merge(t.Context(), open(t, name+"/base"), open(t, name+"/adapter", withoutConfig), option.Options{Alpha: new(6.0)})
		fixture.Load(t, name).CheckOutput(t, write(t, result, err))
		wantFinding(t, result, diag.Info, "lora-no-config")
	}
}

// transformers 4 leaves tie_word_embeddings out of config.json when it is true.
func TestMergeUntiesAnImpliedTie(t *testing.T) {
	c := fixture.Load(t, "merges/tied-embedding")
	result, err := lora.Merge(t.Context(), open(t, c.Name+"/base", configured(object{"tie_word_embeddings": nil, "model_type": "unknown-here"})), open(t, c.Name+"/adapter"), option.Options{})
	c.CheckOutput(t, write(t, result, err))

	// A stored head that differs is not tied, and the adapter's copy of the embedding is not for it.
	c = fixture.Load(t, "lora/merge-embedding")
	result, err = lora.Merge(t.Context(), open(t, c.Name+"/base", configured(object{"tie_word_embeddings": nil})), open(t, c.Name+"/adapter"), option.Options{})
	c.CheckOutput(t, write(t, result, err))
}

func TestMergeFindsWhatIsStoredUnderAnOlderName(t *testing.T) {
	for name, c := range map[string]struct{ modelType, prefix, current, stored string }{
		"lora/merge-modules-to-save": {"gpt_neox", "", "lm_head.weight", "embed_out.weight"},
		"architectures/bert-biases":  {"bert", "bert.embeddings.", "LayerNorm.bias", "LayerNorm.beta"},
	} {
		base := open(t, name+"/base", renamed(c.current, c.stored), configured(object{"model_type": c.modelType}))
		result, err := lora.Merge(t.Context(), base, open(t, name+"/adapter"), option.Options{})
		got, _ := fixture.Safetensors(t, filepath.Join(write(t, result, err), "model.safetensors"))
		want, _ := fixture.Safetensors(t, fixture.Path(t, name+"/merged.safetensors"))
		if len(got) != len(want) || !cmp.Equal(got[c.prefix+c.stored].Data, want[c.prefix+c.current].Data) {
			t.Errorf("the adapter's %s did not replace %s", c.current, c.stored)
		}
	}
}

func TestMergeTakesNewTokensFromAFullState(t *testing.T) {
	const name = "architectures/t5-grown-from-state"
	result, err := lora.Merge(t.Context(), open(t, name+"/base"), open(t, name+"/run"), option.Options{})
	fixture.Load(t, name).CheckOutput(t, write(t, result, err))
}

func TestMergeWarns(t *testing.T) {
	for name, code := range map[string]string{"merges/f64": "lora-float64", "merges/classifier": "lora-classifier"} {
		result, _ := lora.Merge(t.Context(), open(t, name+"/base"), open(t, name+"/adapter"), option.Options{})
		wantFinding(t, result, diag.Warning, code)
	}
	result, _ := lora.Merge(t.Context(), open(t, "merges/single-tied/run/state.pt"), nil, option.Options{Alpha: new(6.0)})
	wantFinding(t, result, diag.Warning, "lora-untied")
	state := open(t, "merges/single-several/state.pt", beside("adapter_config.json", `{"lora_alpha": 9}`))
	result, _ = lora.Merge(t.Context(), state, nil, option.Options{Adapter: "poems"})
	wantFinding(t, result, diag.Warning, "lora-config-assumed")
	result, _ = lora.Merge(t.Context(), open(t, "merges/tied-embedding/base", withoutConfig), open(t, "merges/tied-embedding/adapter"), option.Options{})
	wantFinding(t, result, diag.Warning, "lora-maybe-tied")
	result, _ = lora.Merge(t.Context(), open(t, "lora/merge-plain/base"), open(t, "merges/f16/adapter"), option.Options{Alpha: new(7.0)})
	wantFinding(t, result, diag.Warning, "lora-alpha-overridden")
}

func TestMergeWarnsOnlyOfWhatTheAdapterShouldHold(t *testing.T) {
	for name, want := range map[string]bool{"architectures/unsaved-biases": true, "architectures/fused-experts": false, "lora/merge-trained-bias": false} {
		result, err := lora.Merge(t.Context(), open(t, name+"/base"), open(t, name+"/adapter"), option.Options{})
		if got := slices.ContainsFunc(result.Findings, func(f diag.Diagnostic) bool { return f.Code == "lora-incomplete" }); err != nil || got != want {
			t.Errorf("%s: got %v, %v", name, result.Findings, err)
		}
	}
}

// A distributed checkpoint stores a tied weight once for each name.
func TestMergeSeesATieInEqualValues(t *testing.T) {
	result, _ := lora.Merge(t.Context(), open(t, "meshes/unwrapped-dcp/unwrapped"), nil, option.Options{Alpha: new(6.0)})
	wantFinding(t, result, diag.Warning, "lora-untied")
}

func TestMergeLabelsAClassifierWhoseClassIsUnknown(t *testing.T) {
	state := open(t, "architectures/classifier-state/run", func(_ *testing.T, files []source.File) []source.File {
		return slices.DeleteFunc(files, func(f source.File) bool { return strings.HasSuffix(f.Name, "adapter_config.json") })
	})
	result, err := lora.Merge(t.Context(), state, nil, option.Options{Alpha: new(6.0)})
	if wantFinding(t, result, diag.Warning, "lora-class"); !holds(t, write(t, result, err), "config.json", "LABEL_2") {
		t.Error("config.json lacks the third label")
	}
}

func TestMergePrefersTheAdaptersTokenizer(t *testing.T) {
	base := open(t, "merges/grown/base", beside("tokenizer.json", `{"old": 1}`), beside("generation_config.json", `{"top_k": 3}`))
	result, err := lora.Merge(t.Context(), base, open(t, "merges/grown/adapter", beside("tokenizer.json", `{"new": 1}`)), option.Options{})
	if dir := write(t, result, err); !holds(t, dir, "tokenizer.json", "new") || !holds(t, dir, "generation_config.json", "top_k") {
		t.Error("the files were not carried over")
	}
}

func TestMergeReportsWhatRoundingLost(t *testing.T) {
	const name = "lora/merge-bf16"
	result, err := lora.Merge(t.Context(), open(t, name+"/base"), open(t, name+"/adapter"), option.Options{Alpha: new(0.01), DType: "BF16"})
	merged, _ := fixture.Safetensors(t, filepath.Join(write(t, result, err), "model.safetensors"))
	base, _ := fixture.Safetensors(t, fixture.Path(t, name+"/base/model.safetensors"))
	var elements, unchanged int
	for _, m := range result.Report.Modules {
		after := merged[m.Name+".weight"].Floats()
		for i, before := range base[m.Name+".weight"].Floats() {
			if elements++; after[i] == before {
				unchanged++
			}
		}
	}
	fixture.Holds(t, "rounding", result.Report.Rounding, object{"elements": elements, "unchanged": unchanged})
	if r := result.Report; unchanged < elements/2 || r.Rounding.Error < 0.5 || !r.HeatMap.Relative {
		t.Errorf("got %+v for an update that bfloat16 mostly loses", r.Rounding)
	}
}

// A spoiler flips the lowest bit at one offset of every file that is written.
type spoiler struct {
	source.Sink
	source.Output
	offset int64
}

func (s spoiler) Create(name string, size int64) (_ source.Output, err error) {
	s.Output, err = s.Sink.Create(name, size)
	return s, err
}

func (s spoiler) WriteAt(p []byte, offset int64) (int, error) {
	if at := s.offset - offset; at >= 0 && at < int64(len(p)) {
		p = append([]byte{}, p...)
		p[at] ^= 1
	}
	return s.Output.WriteAt(p, offset)
}

func TestMergeFailsOnABitFlippedInAnyTensor(t *testing.T) {
	for _, name := range []string{"lora/merge-bf16", "merges/lora-bias", "merges/grown-tied-head", "merges/f64"} {
		result, err := lora.Merge(t.Context(), open(t, name+"/base"), open(t, name+"/adapter"), option.Options{})
		stored, _ := fixture.Safetensors(t, filepath.Join(write(t, result, err), "model.safetensors"))
		start := result.Plan.Files[0].Size
		for _, s := range stored {
			start -= int64(len(s.Data))
		}
		for tensor, s := range stored {
			dir := filepath.Join(t.TempDir(), "out")
			_, err := result.Plan.Write(t.Context(), spoiler{Sink: source.Dir(dir), offset: start + int64(s.Offsets[0])})
			if left, _ := os.ReadDir(dir); diag.CodeOf(err) != "verification-failed" || !strings.Contains(err.Error(), tensor) || len(left) > 0 {
				t.Errorf("%s, %s: got %v and %v", name, tensor, err, left)
			}
		}
	}
}

func TestMergeCarriesOnlyCodeThatTheBaseIsLoadedFrom(t *testing.T) {
	for want, config := range map[bool]object{true: {"auto_map": object{"AutoModel": "modeling.Net"}}, false: {}} {
		base := open(t, "lora/merge-plain/base", configured(config), beside("modeling.py", "class Net: ..."))
		result, err := lora.Merge(t.Context(), base, open(t, "lora/merge-plain/adapter"), option.Options{})
		if _, err := os.Stat(filepath.Join(write(t, result, err), "modeling.py")); (err == nil) != want {
			t.Errorf("with %v in the config: %v", config, err)
		}
	}
}
