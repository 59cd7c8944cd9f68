package resume_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/resume"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

type object = map[string]any

func plan(t *testing.T, files []source.File, size int64) (*resume.Report, []diag.Diagnostic) {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	report, findings, err := resume.Plan(t.Context(), c, size)
	if err != nil {
		t.Fatal(err)
	}
	return report, findings
}

// edited opens a case with some files replaced, or removed where the content is empty.
func edited(t *testing.T, name string, changes map[string]string) (files []source.File) {
	t.Helper()
	for _, file := range fixture.Files(t, fixture.Load(t, name).Paths()...) {
		if content, changed := changes[path.Base(file.Name)]; !changed {
			files = append(files, file)
		} else if content != "" {
			files = append(files, source.Bytes(file.Name, []byte(content)))
		}
	}
	return files
}

func figures(r *resume.Report) map[string]diag.Number {
	values := map[string]diag.Number{}
	for _, f := range slices.Concat(r.Counters, r.Figures) {
		values[f.Key] = f.Value
	}
	return values
}

func codes(findings []diag.Diagnostic) (codes []string) {
	for _, f := range findings {
		codes = append(codes, f.Code)
	}
	return codes
}

func TestCases(t *testing.T) {
	for _, c := range append(fixture.Glob(t, "resume/*"), fixture.Glob(t, "interrupted/*")...) {
		t.Run(c.Name, func(t *testing.T) {
			var want struct {
				Parts    map[resume.PartName]resume.Status
				Figures  object
				Agree    *bool
				Findings []string
			}
			if err := json.Unmarshal(fixture.Read(t, filepath.Join(c.Dir, "expected.json")), &want); err != nil {
				t.Fatal(err)
			}
			size, _ := c.Options["dataset_size"].(float64)
			r, findings := plan(t, fixture.Files(t, c.Paths()...), int64(size))
			fixture.Holds(t, "resume", r, c.Resume)
			if want.Figures != nil {
				fixture.Holds(t, "figures", figures(r), want.Figures)
			}
			if want.Agree != nil {
				fixture.Holds(t, "agree", r.Agree, want.Agree)
			}
			if want.Findings != nil && !slices.Equal(codes(findings), want.Findings) {
				t.Errorf("got %v, want %v", findings, want.Findings)
			}
			checkPartsAndFigures(t, r, want.Parts)
			if slices.Contains(codes(findings), "dataset-size-misfit") || slices.Contains(codes(findings), "optimizer-misfit") {
				t.Errorf("a false alarm: %v", findings)
			}
		})
	}
}

func checkPartsAndFigures(t *testing.T, r *resume.Report, statuses map[resume.PartName]resume.Status) {
	t.Helper()
	for _, part := range r.Parts {
		if statuses != nil && part.Status != cmp.Or(statuses[part.Name], resume.Present) || (part.Status == resume.Present) != (part.Consequence == "") {
			t.Errorf("got the part %+v", part)
		}
	}
	for _, f := range slices.Concat(r.Counters, r.Figures) {
		if f.Value.Finite() == (f.Text == "unknown") || f.Label == "" || f.Basis == "" {
			t.Errorf("got the figure %+v", f)
		}
	}
}

func TestTrainerIsKnownWithoutItsProgress(t *testing.T) {
	r, _ := plan(t, edited(t, "resume/hf-trainer", map[string]string{"trainer_state.json": ""}), 10)
	fixture.Holds(t, "layout", r.Layout, "Hugging Face Trainer")
	fixture.Holds(t, "figures", figures(r), object{"accumulation": 2, "samples": nil})
}

func TestOnlyTheConfigIsLeft(t *testing.T) {
	r, _ := plan(t, edited(t, "resume/adapter-only", map[string]string{"adapter_model.safetensors": ""}), 0)
	fixture.Holds(t, "full", r.Full, object{"ok": false, "missing": []string{"weights", "progress", "optimizer"}})
}

// The optimizer and scheduler of resume/complete made 6 updates, and those of resume/with-scaler 3.
func TestFindings(t *testing.T) {
	progress := func(step any, accumulation, samples int) map[string]string {
		const record = `{"cur_step": %v, "gradient_accumulation_steps": %d, "consumed_train_samples": %d}`
		return map[string]string{"trainer_state.json": fmt.Sprintf(record, step, accumulation, samples)}
	}
	foreign := func(name, from string) map[string]string {
		return map[string]string{name: string(fixture.Read(t, fixture.Path(t, from)))}
	}
	for about, test := range map[string]struct {
		name    string
		changes map[string]string
		size    int64
		want    []string
	}{
		"sound":                {name: "resume/complete"},
		"twinkle's late step":  {name: "resume/complete", changes: progress(14, 2, 48)},
		"accumulation ignored": {name: "resume/complete", changes: progress(12, 1, 48), want: []string{"steps-disagree"}},
		"overflows":            {name: "resume/with-scaler", changes: progress(5, 1, 48), want: []string{"steps-skipped"}},
		"too many overflows":   {name: "resume/with-scaler", changes: progress(500, 1, 48), want: []string{"steps-disagree"}},
		"no samples":           {name: "resume/complete", changes: progress(12, 2, 0), want: []string{"no-samples-recorded"}},
		"step is null":         {name: "resume/complete", changes: progress("null", 2, 48), want: []string{"unreadable-part"}},
		"negative step":        {name: "resume/complete", changes: progress(-1, 2, 48), want: []string{"unreadable-part"}},
		"another scheduler": {
			name: "resume/complete", changes: foreign("scheduler.pt", "resume/with-scaler/checkpoint/scheduler.pt"), want: []string{"scheduler-disagrees", "lr-disagrees"},
		},
		"another model's optimizer": {
			name: "resume/no-scheduler", changes: foreign("optimizer.pt", "interrupted/full-weights-sharded/checkpoint/optimizer.pt"), want: []string{"unreadable-part"},
		},
		"schedule ended":      {name: "resume/hf-trainer", want: []string{"lr-zero"}},
		"Trainer's scheduler": {name: "interrupted/trainer-two-ranks", changes: map[string]string{"scheduler.pt": ""}, want: []string{"optimizer-not-loaded"}},
		"a rank's RNG":        {name: "interrupted/trainer-two-ranks", changes: map[string]string{"rng_state_1.pth": ""}, want: []string{"rng-incomplete"}},
		"another dataset":     {name: "interrupted/trainer-two-ranks", size: 96, want: []string{"dataset-size-misfit"}},
		"a shard":             {name: "interrupted/full-weights-sharded", changes: map[string]string{"model-00002-of-00002.safetensors": ""}, want: []string{"unreadable-part"}},
	} {
		if _, findings := plan(t, edited(t, test.name, test.changes), test.size); !slices.Equal(codes(findings), test.want) {
			t.Errorf("%s: got %v, want %v", about, findings, test.want)
		}
	}
}

func TestLightningGoesOnFromTheWeightsThatItTrains(t *testing.T) {
	r, _ := plan(t, edited(t, "interrupted/lightning-ema", nil), 0)
	if weights, scheduler := r.Parts[0], r.Parts[3]; !strings.Contains(weights.Source, "current_model_state") || !strings.Contains(scheduler.Consequence, "had none") {
		t.Errorf("got %+v and %+v", weights, scheduler)
	}
}

func TestDeepSpeedsFolderIsAskedFor(t *testing.T) {
	files := append(edited(t, "resume/no-optimizer", nil), source.Bytes("checkpoint/latest", []byte("global_step6")))
	if _, findings := plan(t, files, 0); !slices.Equal(codes(findings), []string{"deepspeed"}) {
		t.Errorf("got %v", findings)
	}
}

func TestBadStepIsNamed(t *testing.T) {
	r, _ := plan(t, edited(t, "resume/complete", map[string]string{"trainer_state.json": `{"cur_step": "12"}`}), 0)
	if part := r.Parts[1]; part.Status != resume.Unreadable || !strings.Contains(part.Detail, "cur_step is the str '12'") {
		t.Errorf("got %+v", part)
	}
}

func TestUnknownIsNeverZero(t *testing.T) {
	r, _ := plan(t, edited(t, "resume/hf-trainer", map[string]string{"training_args.bin": ""}), 100)
	fixture.Holds(t, "figures", figures(r), object{"samples": nil, "accumulation": nil, "epoch": nil, "offset": nil})
	if m := r.Full; !m.OK || m.SkipSamples != nil || m.Accumulation != nil {
		t.Errorf("got %+v", m)
	}
}

// The outcomes are those of the real Trainer, which resumed from each damaged copy.
func TestModesAreWhatTrainerDoes(t *testing.T) {
	c := fixture.Load(t, "damaged/trainer")
	var want struct {
		Outcomes []struct {
			File, Damage, Raises string
			Optimizer            bool
			Step                 int64
			NextLR               float64 `json:"next_lr"`
		}
	}
	if err := json.Unmarshal(fixture.Read(t, filepath.Join(c.Dir, "expected.json")), &want); err != nil || len(want.Outcomes) == 0 {
		t.Fatal(err)
	}
	for _, did := range want.Outcomes {
		whole := string(fixture.Read(t, filepath.Join(c.Paths()[0], did.File)))
		content := map[string]string{"none": whole, "cut": whole[:len(whole)/2], "removed": ""}[did.Damage]
		r, _ := plan(t, edited(t, c.Name, map[string]string{did.File: content}), 0)
		about := did.File + " " + did.Damage
		if r.Full.OK != did.Optimizer {
			t.Errorf("%s: got %q, and Trainer gave %+v", about, r.Summary, did)
		}
		if did.Raises == "" {
			fixture.Holds(t, about, figures(r), object{"next_lr": did.NextLR})
			fixture.Holds(t, about, r.Best(), object{"ok": true, "step": did.Step})
		} else if did.File != "optimizer.pt" && did.File != "scheduler.pt" && r.WeightsSkipData.OK {
			t.Errorf("%s: Trainer raises %s with or without an optimizer", about, did.Raises)
		}
	}
}

func TestAnswersAreForTheTrainerThatWroteTheFiles(t *testing.T) {
	r, _ := plan(t, edited(t, "resume/hf-trainer", nil), 0)
	text, _ := json.Marshal(r)
	if strings.Contains(string(text), "resume_only_model") || !strings.Contains(r.Full.How, "resume_from_checkpoint") || !r.Parts[4].Unneeded {
		t.Errorf("got %s", text)
	}
}

func TestDerivedSamplesShowTheirAssumptions(t *testing.T) {
	r, _ := plan(t, edited(t, "interrupted/trainer-short-batches", nil), 0)
	samples := r.Figures[slices.IndexFunc(r.Figures, func(f resume.Figure) bool { return f.Key == "samples" })]
	if samples.Text != "about 56" || !r.Full.Estimated || !strings.Contains(r.Full.Effect, "about 56") ||
		!strings.Contains(strings.Join(samples.Assumes, " "), "full batches") {
		t.Errorf("got %+v", samples)
	}
}

func TestFlagsAndNotes(t *testing.T) {
	r, _ := plan(t, edited(t, "interrupted/named-adapter", nil), 0)
	const name = `adapter_name="tutor"`
	fixture.Holds(t, "modes", r.Modes(), []object{
		{"flags": []string{"resume_only_model=False", "ignore_data_skip=False", name}},
		{"flags": []string{"resume_only_model=True", "ignore_data_skip=False", name}},
		{"flags": []string{"resume_only_model=True", "ignore_data_skip=True", name}},
	})
	for name, want := range map[string]string{
		"interrupted/full-weights-sharded": "build the model from the checkpoint folder",
		"interrupted/nano-gpt":             "train_config.step set to the checkpoint's step, 5",
	} {
		if r, _ := plan(t, edited(t, name, nil), 0); r.Adapter != "" || !strings.Contains(strings.Join(r.Notes, " "), want) {
			t.Errorf("%s: adapter %q, notes %q", name, r.Adapter, r.Notes)
		}
	}
}

func TestNothingReadableIsAnError(t *testing.T) {
	c, err := checkpoint.Open(t.Context(), []source.File{source.Bytes("last.ckpt", []byte("<html>Sign in</html>"))})
	if err != nil {
		t.Fatal(err)
	}
	if r, _, err := resume.Plan(t.Context(), c, 0); err == nil || resume.Applies(c) {
		t.Errorf("got %+v", r)
	}
}
