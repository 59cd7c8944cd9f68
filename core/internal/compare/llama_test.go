package compare_test

import (
	"os"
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

// With the tie off and no lm_head.weight, from_pretrained lists the head as missing and starts it from random values.
func TestALlamaThatUntiesTheHeadWhichItLacksDiffers(t *testing.T) {
	ckpt, tied, dir := fixture.Path(t, "llama/meta-llama2/ckpt"), t.TempDir(), t.TempDir()
	headless := weights{}
	for _, w := range open(t, ckpt).Tensors() {
		data, err := w.Head(t.Context(), w.Size())
		must(t, err)
		headless[w.Name] = fixture.Stored{DType: string(w.DType()), Shape: w.Shape(), Data: data}
	}
	delete(headless, "output.weight")
	for name, data := range map[string][]byte{
		"consolidated.safetensors": headless.file(t),
		"params.json":              fixture.Read(t, filepath.Join(ckpt, "params.json")),
		"config.json":              []byte(`{"model_type": "llama", "tie_word_embeddings": true}`),
	} {
		must(t, os.WriteFile(filepath.Join(tied, name), data, 0o600))
	}
	plan, _, err := convert.Plan(t.Context(), open(t, tied), convert.Options{To: "transformers"})
	must(t, err)
	_, err = plan.Write(t.Context(), source.Dir(dir))
	must(t, err)
	for tie, want := range map[bool]compare.Verdict{true: compare.SameModel, false: compare.Different} {
		editJSON(t, filepath.Join(dir, "config.json"), func(config map[string]any) { config["tie_word_embeddings"] = tie })
		if r := run(t, open(t, tied), open(t, dir)); r.Verdict != want {
			t.Errorf("with the tie %v: %s %v", tie, r.Summary, settings(r))
		}
	}
}
