package lora_test

import (
	"encoding/json"
	"maps"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func settings(t *testing.T, dir, name string) json.RawMessage {
	t.Helper()
	return fixture.Read(t, filepath.Join(dir, name))
}

func exists(dir, name string) bool {
	_, err := os.Stat(filepath.Join(dir, name))
	return err == nil
}

func TestASmallUpdateIsWrittenInFloat32(t *testing.T) {
	for _, c := range []struct{ name, chosen, want string }{
		{"field/small-update", "", "float32"}, {"field/small-update", "BF16", "bfloat16"}, {"lora/merge-bf16", "", "bfloat16"},
	} {
		result, err := lora.Merge(t.Context(), open(t, c.name+"/base"), open(t, c.name+"/adapter"), option.Options{DType: c.chosen})
		fixture.Holds(t, c.name, settings(t, write(t, result, err), "config.json"), object{"dtype": c.want})
		explained := slices.ContainsFunc(result.Plan.Changes, func(c model.Change) bool { return strings.Contains(c.Text, "kB instead of") })
		if explained != (c.want == "float32") {
			t.Errorf("%+v: the plan says %v", c, result.Plan.Changes)
		}
	}
}

func TestTheEndTokenFollowsTheTokenizer(t *testing.T) {
	const imEnd, endOfText = 372, 370
	dir := mergeCase(t, "field/stop-token", "", nil, nil)
	fixture.Holds(t, "config", settings(t, dir, "config.json"), object{"eos_token_id": imEnd})
	fixture.Holds(t, "generation", settings(t, dir, "generation_config.json"), object{"eos_token_id": []int{imEnd, endOfText}})
}

func TestTemplatesAreTheAdaptersAndOtherwiseTheBases(t *testing.T) {
	const name = "field/named-templates"
	given := string(fixture.Read(t, fixture.Path(t, name+"/base/chat_template.jinja")))
	inSettings := rewrite("tokenizer_config.json", withKeys(object{"chat_template": "TRAINED"}))
	for want, edits := range map[string][]edit{given: nil, "TRAINED": {inSettings}, "FILE": {beside("chat_template.jinja", "FILE")}} {
		dir := mergeCase(t, name, "", nil, edits)
		fixture.Holds(t, "settings", settings(t, dir, "tokenizer_config.json"), object{"chat_template": []object{
			{"name": "default", "template": want}, {"name": "tool_use", "template": "{{ tools | length }} tools"},
		}})
		if exists(dir, "chat_template.jinja") {
			t.Error("a file hides the templates")
		}
	}

	stale := rewrite("tokenizer_config.json", withKeys(object{"chat_template": "STALE"}))
	dir := mergeCase(t, "field/template-without-vocabulary", "", []edit{stale}, nil)
	if !holds(t, dir, "chat_template.jinja", "m.role") || holds(t, dir, "tokenizer_config.json", "STALE") {
		t.Error("the base's template is still there")
	}

	// The base keeps its template in settings that give way to the adapter's.
	if dir = mergeCase(t, "field/processor-template", "", []edit{stale}, nil); !holds(t, dir, "chat_template.jinja", "STALE") {
		t.Error("the base's template is lost")
	}
	if dir = mergeCase(t, "field/processor-template", "", nil, []edit{inSettings}); exists(dir, "chat_template.json") {
		t.Error("the processor would not use the template of training")
	}
}

func TestTheBasesLicenceIsCarried(t *testing.T) {
	dir := mergeCase(t, "lora/merge-plain", "", []edit{beside("LICENSE.txt", "base"), beside("NOTICE", "n"), beside("README.md", "r")}, []edit{beside("LICENSE.txt", "own")})
	if !holds(t, dir, "LICENSE.txt", "base") || !exists(dir, "NOTICE") || exists(dir, "README.md") {
		t.Error("those are not the base's licence files")
	}
}

func TestSettingsAreThoseOfTraining(t *testing.T) {
	own := func(changes object) []edit { return []edit{rewrite("/config.json", withKeys(changes))} }
	const name = "field/adapter-with-other-rope"
	fixture.Holds(t, "rope", settings(t, mergeCase(t, name, "", nil, nil), "config.json"), object{
		"rope_parameters": object{"rope_type": "linear", "factor": 4}, "rope_scaling": object{"rope_type": "linear", "factor": 4}, "max_position_embeddings": 256,
	})
	fixture.Holds(t, "labels", settings(t, mergeCase(t, "field/classifier-labels", "", nil, nil), "config.json"),
		object{"id2label": object{"2": "good"}, "pad_token_id": 0, "problem_type": "multi_label_classification"})
	fixture.Holds(t, "another model's", settings(t, mergeCase(t, name, "", nil, own(object{"hidden_size": 64})), "config.json"),
		object{"hidden_size": 16, "max_position_embeddings": 64})

	// The same settings, as transformers 4 spells them, are no difference.
	const plain = "field/rope-in-transformers-4"
	older := editJSON(t, fixture.Read(t, fixture.Path(t, plain+"/base/config.json")), func(config object) {
		delete(config, "rope_parameters")
		maps.Copy(config, object{"rope_theta": 500000, "rope_scaling": nil, "transformers_version": "4.57.6", "use_cache": false})
	})
	result, err := lora.Merge(t.Context(), open(t, plain+"/base"), open(t, plain+"/adapter", beside("config.json", string(older))), option.Options{})
	fixture.Holds(t, "for version 4", settings(t, write(t, result, err), "config.json"), object{"rope_theta": 500000})
	if hasFinding(result, "lora-settings") {
		t.Error(result.Findings)
	}
}

func TestWeightsBesideAnAdapterAreApplied(t *testing.T) {
	const name, norm = "field/trained-beside-adapter", "model.norm.weight"
	trained := open(t, name+"/adapter/non_lora_trainables.bin").Tensors()
	i := slices.IndexFunc(trained, func(n tensor.Named) bool { return strings.HasSuffix(n.Name, norm) })
	data, _ := trained[i].Head(t.Context(), 1<<10)
	otherName := func(_ *testing.T, files []source.File) []source.File {
		for i := range files {
			files[i].Name = strings.Replace(files[i].Name, "non_lora_trainables", "norms", 1)
		}
		return files
	}
	for _, edits := range [][]edit{nil, {otherName}} {
		wantSame(t, norm, tensorsOf(t, mergeCase(t, name, "", nil, edits))[norm], fixture.Stored{Data: data})
	}
}

func TestNamesPairWithoutARename(t *testing.T) {
	for name, c := range map[string]struct{ base, adapter []edit }{
		"merges/prefix":              {},
		"lora/merge-modules-to-save": {adapter: []edit{renamed(".model.model.", ".model.")}},
		"lora/merge-plain":           {base: []edit{under("net.")}},
		"lora/merge-embedding":       {base: []edit{under("net.")}, adapter: []edit{renamed("base_model.model.", "base_model.model.net.")}},
	} {
		t.Run(name, func(t *testing.T) { fixture.Load(t, name).CheckOutput(t, mergeCase(t, name, "", c.base, c.adapter)) })
	}
	// Each version of transformers loads a multimodal model under other names.
	const name, query = "field/multimodal-stored-names", "model.layers.0.self_attn.q_proj.weight"
	want := tensorsOf(t, mergeCase(t, name, "", nil, nil))[query]
	older := renamed("model.model.language_model.", "model.language_model.model.")
	wantSame(t, query, tensorsOf(t, mergeCase(t, name, "", nil, []edit{older}))[query], want)
}

func under(prefix string) edit {
	return header(func(tensors object) {
		delete(tensors, "__metadata__")
		for _, name := range slices.Collect(maps.Keys(tensors)) {
			tensors[prefix+name] = tensors[name]
			delete(tensors, name)
		}
	})
}

func TestApplyLeavesItsBaseAndKeepsTheUpdateApart(t *testing.T) {
	base, err := lora.Base(open(t, "merges/tied-head/base"), option.Options{})
	if err != nil {
		t.Fatal(err)
	}
	before := base.Clone()
	merged, _, err := lora.Apply(t.Context(), base, open(t, "merges/tied-head/adapter"), option.Options{})
	if err != nil || len(merged.Params) != len(base.Params)+1 || base.Config != before.Config || !slices.Equal(base.Tensors(), before.Tensors()) {
		t.Fatalf("the base has changed, or %v", err)
	}
	const query = "model.layers.0.self_attn.q_proj.weight"
	own, _ := base.Param(query)
	if p, _ := merged.Param(query); p.Source != own.Source || p.Update == nil {
		t.Errorf("%s is not the base's with an update", query)
	}
}

func TestExtractKeepsExpertsAndTokens(t *testing.T) {
	for name, from := range map[string]string{"tuned/experts-apart-0.20": "adapter", "tuned/experts-stacked-0.18": "adapter", "tuned/tokens-in-a-state": "run"} {
		result, err := lora.Extract(t.Context(), open(t, name+"/"+from), option.Options{Names: "peft"})
		result, err = lora.Merge(t.Context(), open(t, name+"/base"), reopen(t, write(t, result, err)), option.Options{})
		want := fixture.Step{Values: "merged.safetensors", Optional: []string{"lm_head.weight"}, Atol: 1e-6}
		want.CheckOutput(t, fixture.Load(t, name), write(t, result, err))
	}
}

func TestExpertsAndTokensNeedTheirConfig(t *testing.T) {
	result, _ := lora.Check(t.Context(), open(t, "tuned/experts-apart-0.18/adapter", withoutConfig), nil, option.Options{})
	wantFinding(t, result, diag.Error, "lora-parameters")
	for _, indices := range []any{nil, []int{7}, []int{7, 24}, []any{7, "x"}} {
		adapter := open(t, "tuned/tokens-tied/adapter", configured(object{"trainable_token_indices": indices}))
		result, err := lora.Merge(t.Context(), open(t, "tuned/tokens-tied/base"), adapter, option.Options{})
		wantRefusal(t, result, err, "lora-no-match", "embed_tokens")
	}
}

// The mean of the adapters, merged, has to be the mean of what PEFT makes of each on that base.
func TestAverageIsTheMeanOfTheUpdates(t *testing.T) {
	names := []string{"lora/merge-plain", "lora/merge-rslora", "lora/merge-patterns"}
	want, adapters := map[string][]float64{}, []*checkpoint.Checkpoint{}
	for _, name := range names {
		adapters = append(adapters, open(t, name+"/adapter"))
		merged, _ := fixture.Safetensors(t, fixture.Path(t, name+"/merged.safetensors"))
		for key, base := range tensorsOf(t, fixture.Path(t, name+"/base")) {
			after := merged[key].Floats()
			want[key] = slices.Grow(want[key], len(after))[:len(after)]
			for i, before := range base.Floats() {
				want[key][i] += (after[i] - before) / float64(len(names))
			}
		}
	}
	result, err := lora.Average(t.Context(), adapters, option.Options{})
	result, err = lora.Merge(t.Context(), open(t, names[0]+"/base"), reopen(t, write(t, result, err)), option.Options{})
	got := tensorsOf(t, write(t, result, err))
	for key, base := range tensorsOf(t, fixture.Path(t, names[0]+"/base")) {
		after := got[key].Floats()
		for i, before := range base.Floats() {
			if math.Abs(after[i]-before-want[key][i]) > 1e-6 {
				t.Fatalf("%s[%d] changes by %v, want %v", key, i, after[i]-before, want[key][i])
			}
		}
	}

	for other, mention := range map[string]string{"lora/merge-dora": "DoRA", "lora/merge-modules-to-save": "lm_head"} {
		result, err = lora.Average(t.Context(), []*checkpoint.Checkpoint{adapters[0], open(t, other+"/adapter")}, option.Options{})
		wantRefusal(t, result, err, "lora-average", mention)
	}
}

func TestCheckWithABaseReportsExpertsThatLackAFactor(t *testing.T) {
	const name = "tuned/experts-stacked-0.20/"
	result, err := lora.Check(t.Context(), open(t, name+"adapter", renamed("lora_B", "other")), open(t, name+"base"), option.Options{})
	if wantFinding(t, result, diag.Error, "lora-unpaired"); err != nil {
		t.Error(err)
	}
}
