package compare_test

import (
	"encoding/binary"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"

	"depickle/core/checkpoint"
	"depickle/core/internal/compare"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

const resumed = "compare/fresh-optimizer/"

func TestFiguresAgreeWithPyTorch(t *testing.T) {
	var want struct {
		Differences map[string]map[string]any
		Layers      []map[string]any
	}
	must(t, json.Unmarshal(fixture.Read(t, fixture.Path(t, resumed+"expected.json")), &want))
	r := run(t, open(t, fixture.Path(t, resumed+"before")), open(t, fixture.Path(t, resumed+"after")))
	got := map[string]map[string]compare.Tensor{}
	for _, g := range r.Groups {
		got[g.Kind] = map[string]compare.Tensor{}
		for _, row := range g.Tensors {
			got[g.Kind][row.Name] = row
		}
		if len(g.Layers) != 3 || g.Layers[2].Label != "other" {
			t.Errorf("%s has the layers %v", g.Kind, g.Layers)
		}
	}
	fixture.Holds(t, "differences", got, want.Differences)
	for i, layer := range want.Layers {
		delete(layer, "differing")
		fixture.Holds(t, "layer", r.Groups[0].Layers[i], layer)
	}
}

func TestAFaultyResumeIsExplained(t *testing.T) {
	r := run(t, open(t, fixture.Path(t, resumed+"before")), open(t, fixture.Path(t, resumed+"after")))
	fixture.Holds(t, "settings", settings(r), map[string]string{
		"optimizer.state.*.step":          "6 to 2",
		"optimizer.param_groups.0.betas":  "(0.9, 0.95) to (0.9, 0.999)",
		"scheduler.pt: last_epoch":        "6 to 8",
		"trainer_state.json: global_step": "6 to 8",
		"trainer_state.json: log_history": "6 items to 8 items",
	})
	if want := []string{"names-inferred", "hyperparameters-changed", "counters-disagree"}; !slices.Equal(codes(r), want) {
		t.Errorf("got the findings %v, want %v", codes(r), want)
	}
}

func TestWhatDiffersBesideTheWeights(t *testing.T) {
	replace := func(name string) func(string) {
		return func(dir string) {
			must(t, os.WriteFile(filepath.Join(dir, name), fixture.Read(t, fixture.Path(t, resumed+"after/"+name)), 0o600))
		}
	}
	remove := func(name string) func(string) {
		return func(dir string) { must(t, os.Remove(filepath.Join(dir, name))) }
	}
	configure := func(key string, value any) func(string) {
		return func(dir string) {
			editJSON(t, filepath.Join(dir, "config.json"), func(c map[string]any) { c[key] = value })
		}
	}
	for name, c := range map[string]struct {
		change               func(dir string)
		verdict, weightsOnly compare.Verdict
	}{
		"nothing":           {func(string) {}, compare.Identical, compare.SameModel},
		"the optimizer":     {replace("optimizer.pt"), compare.StateDiffers, compare.SameModel},
		"the scheduler":     {replace("scheduler.pt"), compare.StateDiffers, compare.SameModel},
		"the trainer":       {replace("trainer_state.json"), compare.StateDiffers, compare.SameModel},
		"no scheduler":      {remove("scheduler.pt"), compare.StateDiffers, compare.SameModel},
		"no optimizer":      {remove("optimizer.pt"), compare.SameModel, compare.SameModel},
		"a library version": {configure("transformers_version", "0"), compare.StateDiffers, compare.StateDiffers},
		"the norm's eps":    {configure("rms_norm_eps", 0.5), compare.Different, compare.Different},
	} {
		dir := copyOfBefore(t)
		c.change(dir)
		a, b := open(t, fixture.Path(t, resumed+"before")), open(t, dir)
		weightsOnly, _, err := compare.Run(t.Context(), a, b, option.Options{WeightsOnly: true}, nil)
		must(t, err)
		if r := run(t, a, b); r.Verdict != c.verdict || weightsOnly.Verdict != c.weightsOnly {
			t.Errorf("%s: got %q, and for the weights alone %q", name, r.Summary, weightsOnly.Summary)
		}
	}
}

func TestSmallDifferencesAreNeverIdentical(t *testing.T) {
	const folder = "compare/small-differences/"
	var want struct{ Verdicts map[string]compare.Verdict }
	must(t, json.Unmarshal(fixture.Read(t, fixture.Path(t, folder+"expected.json")), &want))
	for name, verdict := range want.Verdicts {
		a, b := open(t, fixture.Path(t, folder+name+"-a.pt")), open(t, fixture.Path(t, folder+name+"-b.pt"))
		weightsOnly, _, err := compare.Run(t.Context(), a, b, option.Options{WeightsOnly: true}, nil)
		must(t, err)
		if r := run(t, a, b); r.Verdict != verdict || (weightsOnly.Verdict == compare.Different) != (verdict == compare.Different) {
			t.Errorf("%s: want %s, got %q, and for the weights alone %q", name, verdict, r.Summary, weightsOnly.Summary)
		}
		if r := run(t, a, open(t, fixture.Path(t, folder+name+"-a.pt"))); !r.Verdict.Same() {
			t.Errorf("%s against itself: %s", name, r.Summary)
		}
	}
}

func TestWhatWasNotReadIsSaid(t *testing.T) {
	withHead := copyOfBefore(t)
	must(t, os.WriteFile(filepath.Join(withHead, "value_head.safetensors"), vector[float32]("F32", 1, 1).file(t), 0o600))
	withPooling := copyOfBefore(t)
	must(t, os.CopyFS(withPooling, fstest.MapFS{"1_Pooling/config.json": {Data: []byte("{}")}}))
	for path, phrase := range map[string]string{
		withHead: "other checkpoints", withPooling: "subfolders", fixture.Path(t, "trainers/traced/scripted.pt"): "TorchScript",
	} {
		if r := run(t, open(t, path), open(t, path)); r.Verdict != compare.SameModel || !strings.Contains(strings.Join(r.NotCompared, " "), phrase) {
			t.Errorf("%s: got %s, %q", phrase, r.Verdict, r.NotCompared)
		}
	}
}

func TestSideFilesOfOneNameAreAllCompared(t *testing.T) {
	with := func(inner string) *checkpoint.Checkpoint {
		dir := filepath.Join(t.TempDir(), "run")
		must(t, os.CopyFS(dir, os.DirFS(fixture.Path(t, "interrupted/named-adapter/checkpoint"))))
		must(t, os.WriteFile(filepath.Join(dir, "notes.txt"), []byte(inner[:1]), 0o600))
		must(t, os.WriteFile(filepath.Join(dir, "tutor", "notes.txt"), []byte(inner[1:]), 0o600))
		return open(t, dir)
	}
	for _, other := range []string{"xb", "ax"} {
		if r := run(t, with("ab"), with(other)); r.Verdict != compare.StateDiffers {
			t.Errorf("%s: %s", other, r.Summary)
		}
	}
}

func TestSideFilesAreComparedAsBytes(t *testing.T) {
	a, b := copyOfBefore(t), copyOfBefore(t)
	must(t, os.WriteFile(filepath.Join(a, "merges.txt"), []byte("a b"), 0o600))
	must(t, os.WriteFile(filepath.Join(b, "merges.txt"), []byte("a c"), 0o600))
	if diff := cmp.Diff(map[string]string{"merges.txt": "3 bytes to 3 other bytes"}, settings(run(t, open(t, a), open(t, b)))); diff != "" {
		t.Error(diff)
	}
}

func TestBrokenJSONIsNamedWithItsLine(t *testing.T) {
	dir := copyOfBefore(t)
	must(t, os.WriteFile(filepath.Join(dir, "trainer_state.json"), []byte("{\n\"global_step\": 6,}"), 0o600))
	r := run(t, open(t, fixture.Path(t, resumed+"before")), open(t, dir))
	if last := r.Findings[len(r.Findings)-1]; r.Verdict != compare.StateDiffers || !strings.Contains(last.Message, "trainer_state.json, line 2") {
		t.Errorf("got %s and %v", r.Verdict, r.Findings)
	}
}

func TestOptimizersMatchAcrossLayouts(t *testing.T) {
	for _, paths := range [][2]string{
		{resumed + "before", resumed + "before.pt"},
		{resumed + "before/optimizer.pt", resumed + "before/optimizer.pt"},
		{"meshes/hybrid/run", "meshes/hybrid/gathered.pt"},
		{"meshes/hybrid/run", "meshes/accelerate-dcp/checkpoint"},
	} {
		r := run(t, open(t, fixture.Path(t, paths[0])), open(t, fixture.Path(t, paths[1])))
		if len(r.Groups) != 3 || r.Groups[0].Differ+r.Groups[1].Differ+r.Groups[2].Differ > 0 || len(r.Groups[1].Tensors) == 0 {
			t.Errorf("%v: %s", paths, r.Summary)
		}
		for path := range settings(r) {
			if strings.HasPrefix(path, "optimizer") {
				t.Errorf("%v: %s differs", paths, path)
			}
		}
	}
}

func TestMetadataIsCompared(t *testing.T) {
	with := func(alpha string) *checkpoint.Checkpoint {
		c := vector[float32]("F32", 1, 1).open(t)
		c.Main.Metadata = map[string]string{"alpha": alpha, "model_name": alpha}
		return c
	}
	if diff := cmp.Diff(map[string]string{"metadata: alpha": "'1' to '2'"}, settings(run(t, with("1"), with("2")))); diff != "" {
		t.Error(diff)
	}
}

func TestNewNaNIsAFinding(t *testing.T) {
	r := run(t, vector[float32]("F32", 1, 1).open(t), vector("F32", 1, float32(math.NaN())).open(t))
	if !slices.Equal(codes(r), []string{"new-non-finite"}) {
		t.Errorf("got the findings %v", codes(r))
	}
}

func TestZeroedMomentsAreAFinding(t *testing.T) {
	r := run(t, open(t, fixture.Path(t, "ghost/as-trained/adapter")), open(t, fixture.Path(t, "ghost/all-zero/adapter")))
	if !slices.Contains(codes(r), "moments-zeroed") {
		t.Errorf("got the findings %v", codes(r))
	}
}

func TestWhatCannotBeReadIsNeverEqual(t *testing.T) {
	cut := copyOfBefore(t)
	must(t, os.Truncate(filepath.Join(cut, "optimizer.pt"), 100))
	for phrase, paths := range map[string][]string{
		"optimizer.pt: the file is truncated": {cut},
		"rank 1":                              fixture.Load(t, "sharded/ranks-one-missing").Paths(),
		"checksum":                            fixture.Load(t, "refuse/flipped-byte").Paths(),
	} {
		c := open(t, paths...)
		if _, _, err := compare.Run(t.Context(), c, c, option.Options{}, nil); err == nil || !strings.Contains(err.Error(), phrase) {
			t.Errorf("got %v, want an error with %q", err, phrase)
		}
	}
}

func vector[N float32 | int64](dtype string, length int64, values ...N) weights {
	data, _ := binary.Append(nil, binary.LittleEndian, values)
	return weights{"w": {DType: dtype, Shape: []int64{length}, Data: data}}
}

func TestAwkwardValues(t *testing.T) {
	nan, negativeZero := float32(math.NaN()), float32(math.Copysign(0, -1))
	floats := func(values ...float32) weights { return vector("F32", int64(len(values)), values...) }
	long := make([]float32, 600_001)
	for name, c := range map[string]struct {
		a, b weights
		want map[string]any
	}{
		"the same NaN":   {floats(nan, 1), floats(nan, 1), map[string]any{"status": "equal", "relative": 0}},
		"a new NaN":      {floats(2, 1), floats(nan, 1), map[string]any{"status": "changed", "relative": nil, "note": "NaN or Inf: 0 in A, 1 in B"}},
		"negative zero":  {floats(0, 1), floats(negativeZero, 1), map[string]any{"status": "changed", "differing": 1, "largest": 0}},
		"from zero":      {floats(0, 0), floats(3, 4), map[string]any{"largest": 4, "relative": nil, "note": "all zero in A"}},
		"to zero":        {floats(3, 4), floats(0, 0), map[string]any{"largest": 4, "relative": 1, "note": "all zero in B"}},
		"the last value": {floats(append(long, 2)...), floats(append(slices.Clone(long), 3)...), map[string]any{"differing": 1, "relative": 0.5}},
		"huge integers":  {vector[int64]("I64", 1, 1<<60), vector[int64]("I64", 1, 1<<60+1), map[string]any{"status": "changed", "differing": 1}},
		"another phase":  {vector[float32]("C64", 1, 0, 2), vector[float32]("C64", 1, 2, 0), map[string]any{"status": "changed", "largest": 2}},
		"another dtype":  {floats(1, 2), vector[int64]("I64", 2, 1, 2), map[string]any{"status": "retyped", "note": "the same values"}},
		"another shape":  {floats(1, 2), floats(1), map[string]any{"status": "reshaped", "largest": nil}},
	} {
		fixture.Holds(t, name, run(t, c.a.open(t), c.b.open(t)).Groups[0].Tensors[0], c.want)
	}
}
