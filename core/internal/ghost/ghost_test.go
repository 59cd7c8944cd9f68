package ghost_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"depickle/core/checkpoint"
	"depickle/core/internal/ghost"
	"depickle/core/internal/train"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

var defaults = ghost.ThresholdsOf(option.Options{})

func open(t *testing.T, files []source.File) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func files(t *testing.T, name string) []source.File {
	t.Helper()
	return fixture.Files(t, fixture.Path(t, name))
}

func judge(t *testing.T, files []source.File, options ghost.Thresholds) (*ghost.Report, []diag.Diagnostic) {
	t.Helper()
	report, findings, err := ghost.Judge(t.Context(), open(t, files), options)
	if err != nil {
		t.Fatal(err)
	}
	return report, findings
}

func message(findings []diag.Diagnostic, code string) string {
	if i := slices.IndexFunc(findings, func(f diag.Diagnostic) bool { return f.Code == code }); i >= 0 {
		return findings[i].Message
	}
	return ""
}

func TestCases(t *testing.T) {
	for _, c := range append(fixture.Glob(t, "ghost/*"), fixture.Glob(t, "health/*")...) {
		t.Run(c.Name, func(t *testing.T) {
			opened := open(t, fixture.Files(t, c.Paths()...))
			report, findings, err := ghost.Judge(t.Context(), opened, defaults)
			if (err != nil) != (report.Verdict == ghost.Error) || train.HasOptimizer(opened) == (report.Verdict == ghost.Skip) {
				t.Errorf("verdict %s with error %v, applies: %t", report.Verdict, err, train.HasOptimizer(opened))
			}
			fixture.Holds(t, "ghost", report, c.Ghost)

			var want struct{ Findings []string }
			if err := json.Unmarshal(fixture.Read(t, filepath.Join(c.Dir, "expected.json")), &want); err != nil {
				t.Fatal(err)
			}
			codes := []string{}
			for _, f := range findings {
				if f.Severity != diag.Info || f.Basis == diag.NotChecked {
					codes = append(codes, f.Code)
				}
			}
			if slices.Sort(codes); want.Findings != nil && !slices.Equal(codes, want.Findings) {
				t.Errorf("findings %v, want %v", codes, want.Findings)
			}
		})
	}
}

func TestReportSurvivesJSON(t *testing.T) {
	for _, name := range []string{"health/faults/adapter", "health/trainer-nan-history/checkpoint-3", "ghost/all-zero/adapter"} {
		report, _ := judge(t, files(t, name), defaults)
		var again ghost.Report
		first, err := json.Marshal(report)
		err = errors.Join(err, json.Unmarshal(first, &again))
		if second, _ := json.Marshal(again); err != nil || !bytes.Equal(first, second) {
			t.Errorf("%s: %v\n%s\n%s", name, err, first, second)
		}
	}
}

// The generator scaled this state's layers to 1, 1.2, 2.1 and 1.5 times 1e-4, after 60 steps.
const scaled = "ghost/warn/adapter"

func TestThresholds(t *testing.T) {
	for _, test := range []struct {
		options ghost.Thresholds
		want    string
	}{
		{ghost.Thresholds{MinSteps: 60, LayerRatio: 2, LayerFraction: 0.25}, "WARN 0.7 [2]"},
		{ghost.Thresholds{MinSteps: 61, LayerRatio: 2, LayerFraction: 0.3}, "FAIL 0 []"},
		{ghost.Thresholds{MinSteps: 50, LayerRatio: 2.2, LayerFraction: 0.3}, "PASS 0.9 []"},
		{ghost.Thresholds{MinSteps: 50, LayerRatio: 1.4, LayerFraction: 0.3}, "FAIL 0.3 [2 3]"},
		{ghost.Thresholds{MinSteps: 0, LayerRatio: 2, LayerFraction: 0}, "FAIL 0.3 [2]"},
	} {
		r, _ := judge(t, files(t, scaled), test.options)
		if got := fmt.Sprint(r.Verdict, " ", *r.Score, r.FlaggedLayers); got != test.want {
			t.Errorf("%+v: got %s, want %s", test.options, got, test.want)
		}
	}
	for _, bad := range []ghost.Thresholds{{MinSteps: -1, LayerRatio: 2}, {LayerRatio: 0.5}, {LayerRatio: math.NaN()}, {LayerRatio: math.Inf(1)}, {LayerRatio: 2, LayerFraction: 30}} {
		if _, _, err := ghost.Judge(t.Context(), open(t, files(t, scaled)), bad); diag.CodeOf(err) != "bad-threshold" {
			t.Errorf("%+v: got %v", bad, err)
		}
	}
}

func TestEvidenceAndPictures(t *testing.T) {
	r, _ := judge(t, files(t, scaled), defaults)
	type object = map[string]any
	fixture.Holds(t, "ghost", r, object{
		"epoch": 10, "base_model_revision": strings.Repeat("0", 40), "dlm_manifest_hash": nil, "use_qlora": false,
		"pinned_versions": object{"bitsandbytes": nil},
		"evidence": object{"num_layers": 4, "params_per_layer": 4, "flagged_fraction": 0.25, "num_nonfinite": 0, "worst_layers": []object{
			{"layer": 2, "ratio": 2.1}, {"layer": 3, "ratio": 1.5}, {"layer": 1, "ratio": 1.2},
		}},
		"bars": object{"threshold": 2e-4, "layers": []object{
			{"mean": 1e-4, "flagged": false}, {"mean": 1.2e-4, "flagged": false}, {"mean": 2.1e-4, "flagged": true}, {"mean": 1.5e-4, "flagged": false},
		}},
		"heat_map": object{"layers": []int{0, 1, 2, 3}, "modules": []string{"self_attn.q_proj", "self_attn.v_proj"}},
	})
	if version := r.PinnedVersions["torch"]; version == nil || !strings.HasPrefix(*version, "2.") {
		t.Errorf("torch's version is not plain text: %v", version)
	}
	// A module's cell weights A and B by their elements: 16 and 8 in v_proj.
	rows := fixture.Load(t, "ghost/warn").Ghost["per_param"].([]any)
	mean := func(id int) float64 { return rows[id].(object)["exp_avg_sq_mean"].(float64) }
	fixture.Holds(t, "cell", r.HeatMap.Cells[5], object{"row": 2, "column": 1, "value": (16*mean(10) + 8*mean(11)) / 24})
}

func TestFactsThatSwayPasses(t *testing.T) {
	for _, test := range []struct{ name, code, want string }{
		{"ghost/all-zero/adapter", "moments-zero", "16 of 16 parameters, in layers 0–3"},
		{"ghost/some-nan/adapter", "moments-nan", "in layer 3: base_model.model.model.layers.3.self_attn.q_proj.lora_B.weight (exp_avg_sq)"},
		{"health/faults/adapter", "moments-nan", "layers.0.self_attn.q_proj.lora_B.weight (exp_avg)"},
		{"health/faults/adapter", "moments-inf", "layers.1.self_attn.v_proj.lora_A.weight (exp_avg_sq)"},
		{"health/faults/adapter", "moments-zero", "layers.2.self_attn.v_proj.lora_B.weight (exp_avg, exp_avg_sq)"},
		{"health/never-trained/adapter", "no-state", "2 of 8 parameters that the optimizer lists, in layer 0"},
		{"health/late-start/adapter", "steps-differ", "layers.1.self_attn.q_proj.lora_B.weight (40)"},
		{"health/saved-embedding/adapter", "layers-shifted", "embed_tokens"},
		{"ghost/uneven-layers/adapter", "layers-not-mapped", "different numbers of tensors"},
		{"ghost/malformed-entry/adapter", "malformed-entries", "(None)"},
		{"ghost/empty-state/adapter", "empty-state", "no state"},
	} {
		if _, findings := judge(t, files(t, test.name), defaults); !strings.Contains(message(findings, test.code), test.want) {
			t.Errorf("%s: %s lacks %q: %v", test.name, test.code, test.want, findings)
		}
	}
}

func TestQuantizedMomentsGetNoCleanBill(t *testing.T) {
	if r, _ := judge(t, files(t, "health/eight-bit/adapter"), defaults); !strings.Contains(r.Summary, "little can be judged") || r.Bars != nil {
		t.Errorf("got %q and the bars %v", r.Summary, r.Bars)
	}
}

func TestAbsentStatisticsAreMarked(t *testing.T) {
	for name, want := range map[string][]string{"ghost/pass": nil, "health/eight-bit": {"exp_avg", "exp_avg_sq"}} {
		if r, _ := judge(t, files(t, name), defaults); !slices.Equal(r.PerParam[0].Absent, want) {
			t.Errorf("%s: got %v, want %v", name, r.PerParam[0].Absent, want)
		}
	}
}

func TestEmbeddingDoesNotShiftTheBars(t *testing.T) {
	r, _ := judge(t, files(t, "health/saved-embedding/adapter"), defaults)
	want := make([]map[string]float64, 3)
	for number := range want {
		want[number] = map[string]float64{}
		for _, row := range fixture.Load(t, "health/saved-embedding").Ghost["per_param"].([]any) {
			if row := row.(map[string]any); strings.Contains(row["name"].(string), fmt.Sprintf(".layers.%d.", number)) {
				want[number]["mean"] += row["exp_avg_sq_mean"].(float64) / 4
			}
		}
	}
	fixture.Holds(t, "bars", r.Bars.Layers, want)
}

func TestErrorsNameWhatWasFound(t *testing.T) {
	for name, want := range map[string]string{
		"ghost/error-not-a-dict/adapter":       "a list of 1 item",
		"ghost/error-no-optimizer/adapter":     "the keys scheduler_state_dict",
		"ghost/error-state-not-a-dict/adapter": "a list of 8 items",
		"ghost/error-text-keys/adapter":        "the str '0'",
		"ghost/error-truncated/adapter":        "training_state.pt",

		"interrupted/optimizer-flipped-bit/checkpoint": "layers.0.self_attn.v_proj.lora_B.weight",
		"interrupted/optimizer-is-weights/checkpoint":  "a dict with the keys w",
	} {
		r, _, err := ghost.Judge(t.Context(), open(t, files(t, name)), defaults)
		if err == nil || r.Verdict != ghost.Error || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %s, %v; want %q", name, r.Verdict, err, want)
		}
	}
}

func TestUnreadableIsNotAbsent(t *testing.T) {
	whole := fixture.Read(t, fixture.Path(t, "health/nanogpt/ckpt.pt"))
	for name, want := range map[string]ghost.Verdict{
		"ckpt.pt": ghost.Error, "run/ckpt.pt": ghost.Error, "adapter/adapter_model.bin": ghost.Skip,
	} {
		if r, _, _ := ghost.Judge(t.Context(), open(t, []source.File{source.Bytes(name, whole[:999])}), defaults); r.Verdict != want {
			t.Errorf("%s cut short: got %s, want %s", name, r.Verdict, want)
		}
	}
	if r, _ := judge(t, []source.File{source.Bytes("adapter/adapter_config.json", []byte("{}"))}, defaults); r.Verdict != ghost.Skip {
		t.Errorf("a folder without checkpoints: got %s", r.Verdict)
	}
}

func TestShardedStateEqualsGathered(t *testing.T) {
	want, _ := judge(t, files(t, "meshes/hybrid/gathered.pt"), defaults)
	for _, name := range []string{"meshes/hybrid/run", "meshes/accelerate-dcp/checkpoint"} {
		got, _ := judge(t, files(t, name), defaults)
		if diff := cmp.Diff(want.PerParam, got.PerParam); diff != "" || len(got.PerParam) == 0 {
			t.Errorf("%s (-gathered +sharded):\n%s", name, diff)
		}
	}
}

func TestHistory(t *testing.T) {
	var log []string
	for step := 1; step <= 5000; step++ {
		loss := map[int]string{1234: "9", 4001: "NaN"}[step]
		if loss == "" {
			loss = "1"
		}
		log = append(log, fmt.Sprintf(`{"step": %d, "loss": %s, "learning_rate": 0.5}`, step, loss))
	}
	state := `{"global_step": 50, "log_history": [` + strings.Join(log, ",") + `, {"step": 5000, "eval_loss": 2.5}, {"loss": 3}, null]}`
	r, findings := judge(t, append(files(t, "health/bare-optimizer/optimizer.pt"), source.Bytes("trainer_state.json", []byte(state))), defaults)
	loss := r.History.Loss
	spike := func(p ghost.Point) bool {
		return p.Range != nil && p.Range.High == 9 && p.Range.Low == 1 && p.Value < 3
	}
	broken := func(p ghost.Point) bool { return !p.Value.Finite() && p.Step == 4001 }
	if len(loss) > 1000 || !slices.ContainsFunc(loss, spike) || !slices.ContainsFunc(loss, broken) {
		t.Errorf("thinning to %d points lost the spike or the NaN", len(loss))
	}
	if !slices.Equal(r.History.EvalLoss, []ghost.Point{{Step: 5000, Value: 2.5}}) || r.History.LearningRate[0].Value != 0.5 {
		t.Errorf("got the curves %v and %v", r.History.EvalLoss, r.History.LearningRate[0])
	}
	if got := message(findings, "history-non-finite"); !strings.Contains(got, "step 4,001") {
		t.Errorf("got %q", got)
	}
}

func TestCancelGivesNoVerdict(t *testing.T) {
	c := open(t, files(t, scaled))
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if r, _, err := ghost.Judge(ctx, c, defaults); r != nil || !errors.Is(err, context.Canceled) {
		t.Errorf("got %v, %v", r, err)
	}
}

func TestWeightsAreJudgedWithAnyOptimizerOrNone(t *testing.T) {
	sound := files(t, "damaged/trainer/checkpoint-4")
	weights := slices.IndexFunc(sound, func(f source.File) bool { return strings.HasSuffix(f.Name, ".safetensors") })
	data := fixture.Read(t, fixture.Path(t, "damaged/trainer/"+sound[weights].Name))
	for value, bits := range map[string]string{"NaN": "\x00\x00\xc0\x7f", "Inf": "\x00\x00\x80\x7f"} {
		ruined := slices.Clone(sound)
		ruined[weights] = source.Bytes(sound[weights].Name, append(slices.Clone(data[:len(data)-4]), bits...))
		for sway, given := range map[ghost.Verdict][]source.File{ghost.Pass: ruined, ghost.Skip: ruined[weights : weights+1]} {
			r, findings := judge(t, given, ghost.Thresholds{LayerRatio: 2})
			if r.Verdict != ghost.Fail || *r.Score != 0 || r.Sway.Verdict != sway || message(findings, "weights-nan") == "" {
				t.Errorf("%s: got %s and sway's %s, with %v", value, r.Verdict, r.Sway.Verdict, findings)
			}
		}
	}
}

// pickled returns a torch file of a dict, whose keys and values are given as opcodes.
func pickled(t *testing.T, name string, items ...string) source.File {
	t.Helper()
	return source.Bytes(name, fixture.TorchZip(t, "}("+strings.Join(items, "")+"u", nil))
}

func TestALossScaleOfZeroFails(t *testing.T) {
	for scale, want := range map[string]ghost.Verdict{"K\x00": ghost.Fail, "K\x40": ghost.Pass} {
		scaler := pickled(t, "checkpoint-4/scaler.pt", fixture.Text("scale"), scale, fixture.Text("growth_factor"), "K\x02")
		if r, _ := judge(t, append(files(t, "damaged/trainer/checkpoint-4"), scaler), ghost.Thresholds{LayerRatio: 2}); r.Verdict != want {
			t.Errorf("a scale of %q: got %s: %s", scale, r.Verdict, r.Summary)
		}
	}
}

func TestSGDWithoutMomentumOrAStepPasses(t *testing.T) {
	group := "](}(" + fixture.Text("dampening") + "K\x00" + fixture.Text("params") + "](K\x00eue"
	r, _ := judge(t, []source.File{pickled(t, "optimizer.pt", fixture.Text("state"), "}", fixture.Text("param_groups"), group)}, defaults)
	if r.Verdict != ghost.Pass || r.Sway.Verdict != ghost.Fail {
		t.Errorf("got %+v and sway's %+v", r.Judgement, r.Sway)
	}
}

func TestEvaluationSetsWithNames(t *testing.T) {
	const state = `{"global_step": 20, "log_history": [{"step": 10, "eval_wiki_loss": 2}, {"step": 10, "eval_code_loss": 1, "eval_code_runtime": 9},
		{"step": 20, "eval_wiki_loss": 3}]}`
	r, _ := judge(t, append(files(t, "health/bare-optimizer/optimizer.pt"), source.Bytes("trainer_state.json", []byte(state))), defaults)
	want := []ghost.EvalSet{
		{Name: "wiki", Loss: []ghost.Point{{Step: 10, Value: 2}, {Step: 20, Value: 3}}}, {Name: "code", Loss: []ghost.Point{{Step: 10, Value: 1}}},
	}
	if diff := cmp.Diff(want, r.History.EvalSets); diff != "" || *r.Best != (ghost.Best{Metric: "validation loss on wiki", Value: 2}) {
		t.Errorf("got the best %+v, and\n%s", r.Best, diff)
	}
}
