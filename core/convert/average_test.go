package convert_test

import (
	"path"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/lists"
	"depickle/internal/testing/fixture"
)

// Each of the edits that names a key gives other logits in transformers, from the same tensors.
func TestOnlyCheckpointsOfOneModelAreAveraged(t *testing.T) {
	for _, test := range []struct{ model, from, to, differs string }{
		{"forward/llama-grouped/model", `"silu"`, `"relu"`, "hidden_act"},
		{"forward/llama-grouped/model", `"rope_theta": `, `"rope_theta": 1`, "rope_theta"},
		{"forward/gpt2/model", `"n_head": `, `"n_head": 1, "was": `, "n_head"},
		{"llama/meta-llama2/ckpt", `{`, `{"rope_theta": 1e6, `, "rope_theta"},
		{"forward/llama-grouped/model", `{`, `{"_name_or_path": "x", "temperature": 0.5, "torch_dtype": "float16", `, ""},
		{"forward/llama-grouped/model", `"hidden_act": "silu",`, ``, ""},
		{"forward/llama-grouped/model", `{`, `{"router_aux_loss_coef": 0.02, "output_router_logits": true, `, ""},
		{"forward/gpt2/model", `{`, `{"seed": 2, "out_dir": "second", `, ""},
	} {
		files := fixture.Files(t, fixture.Path(t, test.model))
		edited := slices.Clone(files)
		for i, file := range files {
			if name := path.Base(file.Name); name == "config.json" || name == "params.json" {
				text := string(fixture.Read(t, fixture.Path(t, test.model+"/"+name)))
				edited[i] = source.Bytes(file.Name, []byte(strings.Replace(text, test.from, test.to, 1)))
			}
		}
		p, findings, err := convert.PlanAverage(t.Context(), func(yield func(*checkpoint.Checkpoint, error) bool) {
			_ = yield(checkpoint.Open(t.Context(), edited)) && yield(checkpoint.Open(t.Context(), files))
		}, convert.Options{})
		if err != nil {
			t.Fatal(err)
		}
		isSaid := slices.ContainsFunc(findings, func(f diag.Diagnostic) bool {
			return f.Code == "config-mismatch" && strings.Contains(f.Message, test.differs)
		})
		if want := test.differs != ""; p.IsRefused() != want || isSaid != want {
			t.Errorf("%+v: refused is %v, with %v", test, p.IsRefused(), findings)
		}
	}
}

func TestAnAverageTakesNeitherSilenceNorARefusalForASetting(t *testing.T) {
	whole := fixture.Files(t, fixture.Path(t, "forward/gpt2/model"))
	bare := lists.Where(whole, func(file source.File) bool { return path.Ext(file.Name) == ".safetensors" })
	pickled := inputs(t, "trainers/gpt2-whole-module")
	contradicted := append(slices.Clone(pickled), source.Bytes("config.json", []byte(`{"activation_function": "gelu"}`)))
	for refusal, pair := range map[string][2][]source.File{"": {bare, whole}, "need-activation": {contradicted, pickled}} {
		p, _, err := convert.PlanAverage(t.Context(), func(yield func(*checkpoint.Checkpoint, error) bool) {
			_ = yield(checkpoint.Open(t.Context(), pair[0])) && yield(checkpoint.Open(t.Context(), pair[1]))
		}, convert.Options{})
		if diag.CodeOf(err) != refusal || err == nil && p.IsRefused() {
			t.Errorf("got %v, want %q and no fault", err, refusal)
		}
	}
}
