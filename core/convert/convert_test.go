package convert_test

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func plan(t *testing.T, options convert.Options, files ...source.File) (*export.Plan, []diag.Diagnostic, error) {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	return convert.Plan(t.Context(), c, options)
}

func inputs(t *testing.T, name string) []source.File {
	t.Helper()
	return fixture.Files(t, fixture.Load(t, name).Paths()...)
}

func mustPlan(t *testing.T, files ...source.File) (_ *export.Plan, codes []string) {
	t.Helper()
	p, findings, err := plan(t, convert.Options{}, files...)
	if err != nil {
		t.Fatal(err)
	}
	for _, f := range findings {
		codes = append(codes, f.Code)
	}
	return p, codes
}

func TestNanoGPTConfigKeepsItsOrderAndItsFloats(t *testing.T) {
	p, codes := mustPlan(t, inputs(t, "gpt2/nano-gpt-plain")...)
	var keys []string
	for _, match := range regexp.MustCompile(`(?m)^    "(\w+)"`).FindAllStringSubmatch(p.Config, -1) {
		keys = append(keys, match[1])
	}
	const want = "model_type architectures n_ctx block_size vocab_size n_layer n_head n_embd n_positions activation_function " +
		"bos_token_id eos_token_id tie_word_embeddings val_loss_accum train_config dataset_config task_specific_params"
	if got := strings.Join(keys, " "); got != want || !strings.Contains(p.Config, `"min_lr_ratio": 1.0,`) {
		t.Errorf("config.json is\n%s", p.Config)
	}
	if !slices.Equal(codes, []string{"no-tokenizer"}) {
		t.Errorf("findings are %v", codes)
	}
}

func TestPlanListsWhatChanges(t *testing.T) {
	p, _ := mustPlan(t, inputs(t, "gpt2/karpathy-no-bias")...)
	type line struct {
		Kind  string `json:"kind"`
		Count int    `json:"count"`
	}
	// Two layers: 15 parameters and the head, three optimizer tensors for each parameter, and the loss.
	fixture.Holds(t, "changes", p.Changes, []line{
		{"kept", 16}, {"renamed", 16}, {"transposed", 8}, {"added", 13}, {"added", 0}, {"left-out", 45}, {"left-out", 1}, {"left-out", 1},
	})
}

func TestTokenizerIsCarriedOver(t *testing.T) {
	p, codes := mustPlan(t, inputs(t, "edges/gpt2-folder")...)
	if got := fileNames(p); got != "model.safetensors config.json generation_config.json merges.txt vocab.json" || len(codes) > 0 {
		t.Errorf("files are %s, findings %v", got, codes)
	}
}

func TestHeadCountMustFit(t *testing.T) {
	for _, test := range []struct {
		name  string
		heads int64
		code  string
	}{
		{"gpt2/bare-state-dict", 0, "need-n-head"}, {"gpt2/bare-state-dict", 3, "bad-n-head"}, {"gpt2/bare-state-dict", -2, "bad-n-head"},
		{"gpt2/karpathy-bias", 4, "config-mismatch"}, {"gpt2/hf-lm-head", 4, "config-mismatch"},
	} {
		if _, _, err := plan(t, convert.Options{NHead: test.heads}, inputs(t, test.name)...); diag.CodeOf(err) != test.code {
			t.Errorf("%s with %d heads gives %v, want %s", test.name, test.heads, err, test.code)
		}
	}
}

func TestLookalikesAreNotTransposed(t *testing.T) {
	bigcode := source.Bytes("config.json", []byte(`{"model_type": "gpt_bigcode"}`))
	for _, files := range [][]source.File{append(inputs(t, "gpt2/bare-state-dict"), bigcode), inputs(t, "edges/gpt2-extra-tensor")} {
		p, codes := mustPlan(t, files...)
		if slices.ContainsFunc(p.Changes, func(c model.Change) bool { return c.Kind == model.Transposed }) || len(codes) == 0 {
			t.Errorf("%s: findings are %v, changes %v", files[0].Name, codes, p.Changes)
		}
	}
}

// collide changes the first bytes of the stored head and leaves its CRC-32 as it
// is, by adding the CRC's own polynomial.
func collide(t *testing.T, data []byte) []byte {
	t.Helper()
	archive, err := zip.NewReader(bytes.NewReader(data), int64(len(data)))
	if err != nil {
		t.Fatal(err)
	}
	entries, seen := map[string][]byte{}, map[uint32]bool{}
	for _, entry := range archive.File {
		reader, _ := entry.Open()
		content, _ := io.ReadAll(reader)
		if len(content) == 32*8*4 && seen[entry.CRC32] {
			for i, b := range []byte{0x41, 0x06, 0x71, 0xDB, 0x01} {
				content[i] ^= b
			}
		}
		entries[entry.Name], seen[entry.CRC32] = content, true
	}
	return fixture.Zip(t, entries)
}

func TestAPredictedTieIsConfirmed(t *testing.T) {
	original := fixture.Read(t, fixture.Load(t, "gpt2/nano-gpt-plain").Paths()[0])
	for tied, data := range map[bool][]byte{true: original, false: collide(t, original)} {
		p, _ := mustPlan(t, source.Bytes("model.pt", data))
		if !strings.Contains(p.Config, `"tie_word_embeddings": true`) {
			t.Fatal("the plan predicts no tie")
		}
		dir := t.TempDir()
		result, err := p.Write(t.Context(), source.Dir(dir))
		if err != nil {
			t.Fatal(err)
		}
		stored, _ := fixture.Safetensors(t, filepath.Join(dir, "model.safetensors"))
		config := string(fixture.Read(t, filepath.Join(dir, "config.json")))
		if _, written := stored["lm_head.weight"]; written == tied || strings.Contains(config, `"tie_word_embeddings": true`) != tied || result.Plan.Config != config {
			t.Errorf("tied is %v, but the head is written: %v, and config.json is %s", tied, written, config)
		}
	}
}

func TestSizesInAGivenConfig(t *testing.T) {
	for config, code := range map[string]string{
		`{"n_head": 2.0, "n_embd": 8.0}`: "", `{"n_head": "2"}`: "bad-config",
		`{"n_head": 2, "activation_function": {}}`:  "bad-config",
		`{"n_head": 2, "layer_norm_epsilon": null}`: "bad-config", `{"n_head": 2, "attn_pdrop": NaN}`: "bad-config",
	} {
		p, _, err := plan(t, convert.Options{}, append(inputs(t, "gpt2/bare-state-dict"), source.Bytes("config.json", []byte(config)))...)
		if diag.CodeOf(err) != code || err == nil && !strings.Contains(p.Config, `"n_head": 2,`) {
			t.Errorf("%s gives %v, want %q", config, err, code)
		}
	}
}

func TestDoubtsAboutAGPT2AreSaid(t *testing.T) {
	for _, test := range []struct{ name, config, want string }{
		{"gpt2/karpathy-bias", `{"activation_function": "gelu_new"}`, "other-activation"},
		{"gpt2/karpathy-bias", `{"activation_function": "gelu"}`, ""},
		{"gpt2/karpathy-bias", `{"activation_function": "gelu_python"}`, ""},
		{"gpt2/karpathy-bias", `{"model_type": "gpt"}`, "not-gpt2"},
		{"gpt2/karpathy-no-bias", `{"bias": true}`, "absent-biases"},
		{"gpt2/karpathy-no-bias", `{}`, ""},
		{"trainers/gpt2-some-biases", `{}`, "absent-biases"},
		{"trainers/gpt2-in-a-wrapper", `{}`, "gpt2-inside"},
		{"trainers/gpt2-whole-module", `{}`, ""},
		{"lookalikes/bigcode-module", `{}`, "not-gpt2"},
		{"lookalikes/rms-norm", `{}`, "not-gpt2"},
		{"lookalikes/exact-gelu", `{}`, ""},
		{"lookalikes/nanogpt-config", `{}`, "assumed-activation"},
	} {
		_, codes := mustPlan(t, append(inputs(t, test.name), source.Bytes("config.json", []byte(test.config)))...)
		codes = slices.DeleteFunc(codes, func(code string) bool { return code == "no-tokenizer" || code == "config-not-checked" })
		if strings.Join(codes, " ") != test.want {
			t.Errorf("%s with %s gives %v, want %q", test.name, test.config, codes, test.want)
		}
	}
}

func TestOnlyAConfigProvesThatNoLayerIsMissing(t *testing.T) {
	bare := inputs(t, "gpt2/bare-state-dict")
	for config, want := range map[string]diag.Fit{
		`{"n_head": 2}`:                      {Verdict: diag.Fits, Derived: true},
		`{"n_head": 2, "n_layer": 2}`:        {Verdict: diag.Fits},
		`{"n_head": 2, "n_layer": 3}`:        {Verdict: diag.DoesNotFit},
		`{"n_head": 2, "n_positions": 1024}`: {Verdict: diag.DoesNotFit},
	} {
		p, _ := mustPlan(t, append(slices.Clip(bare), source.Bytes("config.json", []byte(config)))...)
		if p.Fit.Verdict != want.Verdict || p.Fit.Derived != want.Derived || p.IsRefused() != (want.Verdict == diag.DoesNotFit) {
			t.Errorf("%s gives %+v", config, p.Fit)
		}
	}
}

func TestMinGPTsConfigIsNotOneOfTransformers(t *testing.T) {
	const run = `{"system": {"work_dir": "./out"}, "trainer": {"learning_rate": 0.0005}, "model": {"vocab_size": null, "attn_pdrop": 0.1, %s}}`
	for model, want := range map[string]diag.FitVerdict{
		`"model_type": null, "n_layer": 2, "n_head": 2`:              diag.Fits,
		`"model_type": "gpt-micro", "n_layer": null, "n_head": null`: diag.DoesNotFit, // That has 4 layers.
	} {
		p, codes := mustPlan(t, append(inputs(t, "gpt2/bare-state-dict"), source.Bytes("config.json", fmt.Appendf(nil, run, model)))...)
		isConverted := strings.Contains(p.Config, `"n_head": 2`) && !strings.Contains(p.Config, "trainer") && slices.Equal(codes, []string{"no-tokenizer"})
		if p.Fit.Verdict != want || isConverted != (want == diag.Fits) {
			t.Errorf("%s: %s, with %v and %s", model, p.Fit.Summary, codes, p.Config)
		}
	}
}

func TestTheRemedyForUnknownSettingsIsAWholeSentence(t *testing.T) {
	_, findings, _ := plan(t, convert.Options{}, inputs(t, "trainers/gpt2-odd-settings")...)
	if !slices.ContainsFunc(findings, func(f diag.Diagnostic) bool { return f.Code == "unknown-settings" && strings.HasSuffix(f.Fix, ".") }) {
		t.Errorf("got %v", findings)
	}
}
