package core_test

import (
	"encoding/json"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func openFiles(t *testing.T, files ...source.File) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	return c
}

func openCase(t *testing.T, name string) *checkpoint.Checkpoint {
	t.Helper()
	return openFiles(t, fixture.Files(t, fixture.Load(t, name).Paths()...)...)
}

func TestStatisticsMatchTorch(t *testing.T) {
	var want map[string]map[string]float64
	if err := json.Unmarshal(fixture.Read(t, fixture.Path(t, "edges/statistics/statistics.json")), &want); err != nil {
		t.Fatal(err)
	}
	got := map[string]map[string]float64{}
	for _, row := range core.Inspect(t.Context(), openCase(t, "edges/statistics"), core.InspectOptions{Stats: true}).Tensors {
		s := row.Stats
		got[row.Path] = map[string]float64{
			"min": float64(s.Min), "max": float64(s.Max), "mean": float64(s.Mean), "std": float64(s.Std),
			"nan": float64(s.NaN), "inf": float64(s.Inf), "zeros": float64(s.Zeros),
		}
	}
	if diff := cmp.Diff(want, got, cmpopts.EquateApprox(1e-6, 1e-9)); diff != "" {
		t.Errorf("(-torch +ours):\n%s", diff)
	}
}

func TestPreview(t *testing.T) {
	tensors := openCase(t, "edges/statistics").Tensors()
	spoiled := tensors[slices.IndexFunc(tensors, func(t tensor.Named) bool { return t.Name == "spoiled" })]
	p, err := core.NewPreview(t.Context(), spoiled)
	if err != nil {
		t.Fatal(err)
	}
	fixture.Holds(t, "preview", p, json.RawMessage(`{"first": ["1", "NaN", "0", "-Inf", "+Inf", "-2.5"], "heat_map": [[1, null, 0], [null, null, 2.5]]}`))
	bins, want := len(p.Histogram), make([]int64, len(p.Histogram))
	want[0], want[int(math.Floor(2.5/3.5*float64(bins)))], want[bins-1] = 1, 1, 1
	if !slices.Equal(p.Histogram, want) {
		t.Errorf("the histogram is %v", p.Histogram)
	}
}

func TestSummaryLines(t *testing.T) {
	for name, want := range map[string]string{
		"gpt2/nano-gpt-bf16":   "GPT-2 (nano-gpt) · 2.14k parameters · bfloat16 · step 20 · loss ",
		"gpt2/hf-lm-head":      "GPT-2 (Hugging Face) · 2.14k parameters · float32",
		"formats/lightning":    "Lightning checkpoint · 104 parameters · float32 · step 5",
		"formats/tied":         "Weights · 24 parameters · float32",
		"resume/hf-trainer":    "LoRA adapter · 112 parameters · float32 · step 6 · loss 3.2",
		"lora/extract":         "Model with LoRA layers",
		"resume/no-weights":    "Training state · step 12",
		"formats/whole-module": "Module formats.Net",

		"trainers/layers-named-like-state": "Weights · 15 parameters",
		"trainers/optimizer-inside":        "Training checkpoint · 9 parameters",
	} {
		if got := core.Describe(t.Context(), openCase(t, name)).Line; !strings.HasPrefix(got, want) {
			t.Errorf("%s: got %q, want %q", name, got, want)
		}
	}
}

func TestInspectListsWhatItCannotRead(t *testing.T) {
	for name, want := range map[string]string{"sparse": "sparse", "quantized": "quantized", "meta": "meta", "short-storage": "short-storage"} {
		r := core.Inspect(t.Context(), openCase(t, "refuse/"+name), core.InspectOptions{Hash: true})
		last := r.Tensors[len(r.Tensors)-1]
		if r.Status != core.Done || last.Problem == "" || last.SHA256 != "" || len(last.Shape) != 2 || r.Findings[0].Code != want {
			t.Errorf("%s: got %+v, %+v", name, last, r.Findings)
		}
	}
}

func TestOnlyAScanFindsAFlippedByte(t *testing.T) {
	c := openCase(t, "refuse/flipped-byte")
	if r := core.Inspect(t.Context(), c, core.InspectOptions{}); len(r.Findings) > 0 {
		t.Errorf("the headers alone give %+v", r.Findings)
	}
	fixture.Holds(t, "findings", core.Inspect(t.Context(), c, core.InspectOptions{Scan: true}).Findings,
		[]map[string]string{{"severity": "error", "code": "bad-checksum", "path": "head.weight"}})
}

func TestRandomStateRaisesNoAlarm(t *testing.T) {
	r := core.Inspect(t.Context(), openCase(t, "ghost/pass"), core.InspectOptions{})
	if len(r.Globals) == 0 || slices.ContainsFunc(r.Globals, func(g diag.Global) bool { return g.Class != diag.Known }) {
		t.Errorf("got %+v", r.Globals)
	}
}

func TestTensorsAreExportedFromADangerousFile(t *testing.T) {
	opcodes := "cposix\nsystem\n" + fixture.Text("id") + "\x85R0}" + fixture.Text("w") + fixture.Vector("0", 1) + "s"
	c := openFiles(t, source.Bytes("model.pt", fixture.TorchZip(t, opcodes, map[string][]byte{"0": make([]byte, 4)})))
	r := core.Write(t.Context(), core.PlanConvert(t.Context(), c, convert.Options{}), source.Dir(t.TempDir()))
	if r.Verification == nil || r.Findings[0].Code != "dangerous-pickle" {
		t.Errorf("got %s, %+v", r.Error, r.Findings)
	}
}

func TestACycleCanBeBrowsedAndReported(t *testing.T) {
	opcodes := "}q\x00(" + fixture.Text("w") + fixture.Vector("0", 1) + fixture.Text("self") + "h\x00" +
		fixture.Text("bomb") + "K\x01" + strings.Repeat("2\x86", 60) + "u"
	c := openFiles(t, source.Bytes("model.pt", fixture.TorchZip(t, opcodes, map[string][]byte{"0": make([]byte, 4)})))
	if r := core.Inspect(t.Context(), c, core.InspectOptions{Stats: true}); r.Status != core.Done || len(r.Tensors) != 1 {
		t.Errorf("got %s, %+v", r.Error, r.Tensors)
	}
	if branches, total := core.Browse(c, []int{1, 1}, 1, 1); total != 3 || len(branches) != 1 || branches[0].Path != "self.self.self" {
		t.Errorf("got %+v of %d", branches, total)
	}
	if branches, _ := core.Browse(c, nil, 0, 10); branches[0].Tensor != 0 || branches[2].Tensor != -1 {
		t.Errorf("got %+v", branches)
	}
}

func TestOneCauseGivesOneFinding(t *testing.T) {
	r := core.Inspect(t.Context(), openCase(t, "sharded/ranks-one-missing"), core.InspectOptions{})
	if len(r.Tensors) < 20 || len(r.Findings) > 2 || !strings.Contains(r.Findings[0].Message, "rank") {
		t.Errorf("%d tensors give %+v", len(r.Tensors), r.Findings)
	}
}

func TestOmegaConfReadsAsItsValues(t *testing.T) {
	want := []core.Setting{
		{Path: "hyper_parameters.lr", Value: "0.001"},
		{Path: "hyper_parameters.model.layers", Value: "[1, 2]"},
		{Path: "hyper_parameters.model.name", Value: "'tiny'"},
	}
	if diff := cmp.Diff(want, core.Inspect(t.Context(), openCase(t, "trainers/omegaconf"), core.InspectOptions{}).Settings); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestSettingsComeAfterManyTensors(t *testing.T) {
	opcodes := "}(" + fixture.Text("all") + "](" + fixture.Vector("0", 1) + strings.Repeat("2", 60_000) + "e" + fixture.Text("epoch") + "K\x03u"
	c := openFiles(t, source.Bytes("model.pt", fixture.TorchZip(t, opcodes, map[string][]byte{"0": make([]byte, 4)})))
	if got := core.Inspect(t.Context(), c, core.InspectOptions{}).Settings; !slices.Equal(got, []core.Setting{{Path: "epoch", Value: "3"}}) {
		t.Errorf("got %+v", got)
	}
}

func TestADamagedPickleGetsNoAllClear(t *testing.T) {
	r := core.Inspect(t.Context(), openFiles(t, source.Bytes("model.pt", fixture.TorchZip(t, "I0x10\n", nil))), core.InspectOptions{})
	if r.Status != core.Failed || len(r.Findings) != 1 || r.Findings[0].Code != "calls-incomplete" {
		t.Errorf("got %s, %+v", r.Error, r.Findings)
	}
}
