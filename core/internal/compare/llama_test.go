package compare_test

import (
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/compare"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

func exportedLlama(t *testing.T, name string, options convert.Options) (*checkpoint.Checkpoint, string) {
	t.Helper()
	from, dir := open(t, fixture.Path(t, "llama/"+name+"/ckpt")), t.TempDir()
	plan, _, err := convert.Plan(t.Context(), from, options)
	must(t, err)
	_, err = plan.Write(t.Context(), source.Dir(dir))
	must(t, err)
	return from, dir
}

func TestEveryLlamaExportIsItsSource(t *testing.T) {
	for name, options := range map[string]convert.Options{
		"meta-llama2": {}, "meta-llama3": {RopeFactor: 32}, "llama2c": {}, "litgpt": {}, "litgpt-grouped": {}, "litgpt-interleaved": {},
		"torchtitan": {}, "torchtitan-scaled": {NHead: 2, RopeTheta: 500_000, RopeFactor: 8},
	} {
		t.Run(name, func(t *testing.T) {
			from, plain := exportedLlama(t, name, options)
			options.To = "transformers"
			_, folder := exportedLlama(t, name, options)
			for _, pair := range [][2]*checkpoint.Checkpoint{{from, open(t, folder)}, {open(t, folder), from}, {from, open(t, plain)}} {
				if r := run(t, pair[0], pair[1]); !r.Verdict.Same() {
					t.Errorf("%s %v", r.Summary, settings(r))
				}
			}
		})
	}
}

func TestLlamaSettingsThatOneSideLacksAreNamed(t *testing.T) {
	from, dir := exportedLlama(t, "meta-llama3", convert.Options{To: "transformers", RopeFactor: 8})
	r := run(t, from, open(t, dir))
	if said := strings.Join(slices.Concat(r.SeenThrough, r.NotCompared), "\n"); !strings.Contains(said, "A is a Llama (Meta)") ||
		!strings.Contains(said, "rope_scaling, which A does not record") {
		t.Errorf("got:\n%s", said)
	}
}

func TestFaultyLlamaExportsDiffer(t *testing.T) {
	const keys = "model.layers.1.self_attn.k_proj.weight"
	from, dir := exportedLlama(t, "meta-llama2", convert.Options{To: "transformers"})
	editJSON(t, filepath.Join(dir, "config.json"), func(config map[string]any) {
		delete(config, "rope_theta")
		config["rope_parameters"] = map[string]any{"rope_type": "default", "rope_theta": 500_000}
	})
	r := run(t, from, open(t, dir))
	if r.Verdict != compare.Different || len(r.Settings) != 1 || r.Settings[0].Path != "config.json: rope_theta" {
		t.Errorf("another base: %s %v", r.Summary, settings(r))
	}

	_, dir = exportedLlama(t, "meta-llama2", convert.Options{To: "transformers"})
	stored := from.Root().Get("layers.1.attention.wk.weight").Tensor()
	unordered, err := stored.Head(t.Context(), stored.Size())
	must(t, err)
	editWeights(t, dir, func(w weights) { copy(w[keys].Data, unordered) })
	if r := run(t, from, open(t, dir)); r.Verdict != compare.Different || r.Groups[0].Differ != 1 || r.Groups[0].Tensors[0].Name != keys {
		t.Errorf("keys in Meta's order: %s", r.Summary)
	}
}

func TestALlamasConfigMayContradictEqualWeights(t *testing.T) {
	for key, value := range map[string]any{"tie_word_embeddings": true, "num_hidden_layers": 1, "vocab_size": 7} {
		from, dir := exportedLlama(t, "meta-llama2", convert.Options{To: "transformers"})
		editJSON(t, filepath.Join(dir, "config.json"), func(config map[string]any) { config[key] = value })
		if r := run(t, from, open(t, dir)); r.Verdict != compare.Different || settings(r)["config.json: "+key] == "" {
			t.Errorf("%s: %s %v", key, r.Summary, settings(r))
		}
	}
}
