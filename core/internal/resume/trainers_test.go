package resume_test

import (
	"encoding/json"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/resume"
	"depickle/core/internal/train"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

type expectedRun struct {
	Findings []string
	NextLR   *float64 `json:"next_lr"`
	Moments  map[string]fixture.Fingerprint
}

func expectedOf(t *testing.T, c fixture.Case) (want expectedRun) {
	t.Helper()
	if err := json.Unmarshal(fixture.Read(t, filepath.Join(c.Dir, "expected.json")), &want); err != nil {
		t.Fatal(err)
	}
	return want
}

func TestLayoutsOfTheirOwn(t *testing.T) {
	for _, c := range slices.Concat(fixture.Glob(t, "runs/*"), fixture.Glob(t, "zero/stage-*"), fixture.Glob(t, "zero/trainer")) {
		t.Run(c.Name, func(t *testing.T) {
			want := expectedOf(t, c)
			r, findings := plan(t, fixture.Files(t, c.Paths()...), 0)
			fixture.Holds(t, "resume", r, c.Resume)
			if !slices.Equal(codes(findings), want.Findings) {
				t.Errorf("got %v, want %v", findings, want.Findings)
			}
			if want.NextLR != nil {
				fixture.Holds(t, "figures", figures(r), object{"next_lr": *want.NextLR})
			}
			checkPartsAndFigures(t, r, nil)
		})
	}
}

func TestEachParameterGetsItsOwnMoments(t *testing.T) {
	for _, name := range []string{"runs/nanochat-two-ranks", "runs/torchtune-in-backward"} {
		c := fixture.Load(t, name)
		opened, err := checkpoint.Open(t.Context(), fixture.Files(t, c.Paths()...))
		if err != nil {
			t.Fatal(err)
		}
		run, _ := train.Open(t.Context(), opened)
		params, err := train.Params(run.Optimizer)
		if err != nil {
			t.Fatal(err)
		}
		train.InferNames(opened, params)
		got := map[string]fixture.Fingerprint{}
		for _, p := range params {
			for _, moment := range p.Tensors() {
				hash, _ := moment.SHA256(t.Context())
				got[p.Name+"."+moment.Name] = fixture.Fingerprint{DType: string(moment.DType()), Shape: moment.Shape(), SHA256: hash}
			}
		}
		fixture.Holds(t, name, got, expectedOf(t, c).Moments)
	}
}

func TestAMissingRankIsNamed(t *testing.T) {
	for _, test := range [][2]string{
		{"zero/stage-2", "zero_pp_rank_1_mp_rank_00_optim_states.pt"},
		{"zero/stage-3", "zero_pp_rank_2_mp_rank_00_model_states.pt"},
		{"zero/trainer", "zero_pp_rank_1_mp_rank_00_optim_states.pt"},
		{"runs/nanochat-two-ranks", "optim_000004_rank0.pt"},
		{"runs/nanochat-two-ranks", "optim_000004_rank1.pt"},
		{"runs/verl", "optim_world_size_2_rank_1.pt"},
		{"runs/verl", "extra_state_world_size_2_rank_1.pt"},
	} {
		r, findings := plan(t, edited(t, test[0], map[string]string{test[1]: ""}), 0)
		if r.Full.OK || r.Full.Undecided || len(findings) == 0 || !strings.Contains(findings[0].Message, test[1]) {
			t.Errorf("%s without %s: got %q and %v", test[0], test[1], r.Summary, findings)
		}
	}
}

func TestOneRankOfZeROIsNoOptimizer(t *testing.T) {
	files := slices.DeleteFunc(edited(t, "zero/stage-2", nil),
		func(file source.File) bool { return !strings.Contains(file.Name, "pp_rank_0") })
	if r, _ := plan(t, files, 0); r.Parts[2].Status != resume.Unreadable || !strings.Contains(r.Parts[2].Detail, "one rank's partition") {
		t.Errorf("got %+v", r.Parts[2])
	}
}

func TestWhatWasNotReadIsNotCalledMissingOrImpossible(t *testing.T) {
	for _, name := range []string{"runs/unknown-forms", "zero/pipeline", "zero/experts", "zero/tensor-parallel"} {
		r, _ := plan(t, edited(t, name, nil), 0)
		if !r.Full.Undecided || r.Parts[2].Status != resume.NotRead || !strings.Contains(r.Summary, "is not known") ||
			strings.Contains(r.Summary, "no mode works") {
			t.Errorf("%s: got %q with %+v", name, r.Summary, r.Parts)
		}
	}
	r, _ := plan(t, edited(t, "runs/unknown-forms", nil), 0)
	if progress := r.Parts[1]; progress.Status != resume.NotRead || !strings.HasSuffix(progress.Consequence, " loop.n_updates.") {
		t.Errorf("got %+v", progress)
	}
}

func TestNanochatKeepsToTheStepOfItsModel(t *testing.T) {
	files := edited(t, "runs/nanochat-two-ranks", nil)
	files = append(files, source.Bytes("run/meta_000002.json", []byte(`{"step": 2}`)), source.Bytes("run/optim_000002_rank0.pt", nil))
	if r, _ := plan(t, files, 0); !r.Full.OK || *r.Full.Step != 4 {
		t.Errorf("got %+v", r.Full)
	}
}

func TestVerlCountsByItsSchedulerWithoutItsFolder(t *testing.T) {
	r, _ := plan(t, fixture.Files(t, fixture.Path(t, "runs/verl/global_step_3/actor")), 0)
	fixture.Holds(t, "full", r.Full, object{"ok": true, "step": 3,
		"restores": []string{"weights", "progress", "optimizer", "scheduler", "rng"}})
}

func TestADivergedRunIsNotCalledResumable(t *testing.T) {
	r, findings := plan(t, fixture.Files(t, fixture.Path(t, "field/diverged/checkpoint-60")), 0)
	got := codes(findings)
	if !slices.Contains(got, "weights-nan") || !slices.Contains(got, "moments-nan") || !strings.Contains(r.Summary, "has diverged") || r.Best().OK {
		t.Errorf("got %q with %v", r.Summary, got)
	}
}

func TestTorchtitanAndLlama2CAsTheyWroteIt(t *testing.T) {
	for name, want := range map[string]struct {
		layout, weights, optimizer string
		figures                    object
	}{
		"llama/torchtitan": {"torchtitan", "22 tensors", "21 of 21", object{"trainer_step": 5, "optimizer_step": 5, "next_lr": 0.0008}},
		"llama/llama2c":    {"llama2.c", "21 tensors", "20 of 20", object{"trainer_step": 200, "samples": 200 * 8}},
	} {
		r, findings := plan(t, fixture.Files(t, fixture.Path(t, name+"/ckpt")), 0)
		fixture.Holds(t, name, figures(r), want.figures)
		isWhole := strings.Contains(r.Parts[0].Detail, want.weights) && strings.Contains(r.Parts[2].Detail, want.optimizer)
		if r.Layout != want.layout || !r.Full.OK || !isWhole || len(findings) > 0 {
			t.Errorf("%s: got %s, %+v and %v", name, r.Layout, r.Parts, findings)
		}
	}
}
