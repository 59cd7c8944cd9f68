package ghost_test

import (
	"fmt"
	"math"
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/ghost"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func stateFile(text string) []source.File {
	return []source.File{source.Bytes("run/trainer_state.json", []byte(text))}
}

func TestALongCurveIsItsMeanAndEndsOnItsLastValue(t *testing.T) {
	var log []string
	for step := 1; step < 9981; step++ {
		log = append(log, fmt.Sprintf(`{"step": %d, "loss": %s}`, step, []string{"0.3", "1.3"}[step%2]))
	}
	state := `{"global_step": 9981, "log_history": [` + strings.Join(log, ",") + `, {"step": 9981, "loss": 0.75}]}`
	r, _ := judge(t, stateFile(state), defaults)
	if r.Verdict != ghost.Skip || r.History == nil || r.GlobalStep != 9981 {
		t.Fatalf("without an optimizer, got %+v", r)
	}
	loss := r.History.Loss
	if p := loss[500]; math.Abs(float64(p.Value)-0.8) > 1e-9 || *p.Range != (ghost.Range{Count: 10, Low: 0.3, High: 1.3}) {
		t.Errorf("got %v in %+v", p.Value, p.Range)
	}
	if last := loss[len(loss)-1]; len(loss) > 1000 || last != (ghost.Point{Step: 9981, Value: 0.75}) {
		t.Errorf("%d points end with %+v", len(loss), last)
	}
}

func TestTheBestResultIsNamedByWhatItMeasures(t *testing.T) {
	const log = `[{"step": 1, "eval_loss": 0.5, "eval_f1": 0.9}, {"step": 2, "eval_loss": 0.7, "eval_f1": 0.8}]`
	for recorded, want := range map[string]ghost.Best{
		"0.5":  {Metric: "validation loss", Value: 0.5},
		"0.9":  {Metric: "eval_f1", Value: 0.9},
		"3":    {Metric: "metric", Value: 3},
		"null": {Metric: "validation loss", Value: 0.5},
	} {
		r, _ := judge(t, stateFile(`{"global_step": 2, "best_metric": `+recorded+`, "log_history": `+log+`}`), defaults)
		if r.Best == nil || *r.Best != want {
			t.Errorf("best_metric is %s: got %+v, want %+v", recorded, r.Best, want)
		}
	}
}

func TestBarsSayWhenTheRuleDidNotCompareThem(t *testing.T) {
	for minSteps, differ := range map[int64]bool{0: false, 1000: true} {
		options := defaults
		options.MinSteps = minSteps
		r, _ := judge(t, files(t, "ghost/fail-layers"), options)
		if strings.Contains(r.Bars.Caption, "no part of its verdict") != differ {
			t.Errorf("with at least %d steps: %s", minSteps, r.Bars.Caption)
		}
	}
}

func TestSparseStateIsPassedOver(t *testing.T) {
	dict := func(entries ...string) string { return "}(" + strings.Join(entries, "") + "u" }
	values := fixture.Vector("0", 2)
	sparse := "ctorch._utils\n_rebuild_sparse_tensor\nN" + values + values + "K\x02\x85\x87\x86R"
	state := dict("K\x00", dict(fixture.Text("momentum_buffer"), sparse), "K\x01", dict(fixture.Text("momentum_buffer"), values))
	groups := "]" + dict(fixture.Text("params"), "](K\x00K\x01e") + "a"
	opcodes := dict(fixture.Text("state"), state, fixture.Text("param_groups"), groups)
	data := fixture.TorchZip(t, opcodes, map[string][]byte{"0": []byte("\x00\x00\xc0\x7f1234")})
	_, findings := judge(t, []source.File{source.Bytes("optimizer.pt", data)}, defaults)
	if !strings.Contains(message(findings, "moments-unread"), "parameter 0") ||
		!strings.Contains(message(findings, "moments-nan"), "parameter 1") {
		t.Errorf("got %v", findings)
	}
}

func judgeFiles(t *testing.T, files []source.File) (*ghost.Report, map[string]diag.Diagnostic) {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	report, findings, err := ghost.Judge(t.Context(), c, defaults)
	if err != nil {
		t.Fatal(err)
	}
	byCode := map[string]diag.Diagnostic{}
	for _, f := range findings {
		byCode[f.Code] = f
	}
	return report, byCode
}

func TestADivergenceIsDatedByItsEarliestSign(t *testing.T) {
	for log, want := range map[string]string{
		`{"step": 5, "loss": 1, "rewards/kl": NaN}, {"step": 20, "loss": NaN}`: "rewards/kl is NaN or Inf 1 of 1 time, first at step 5. " +
			"Also: loss at step 20.",
		`{"step": 1, "grad_norm": Infinity}, {"step": 2, "grad_norm": 1}, {"step": 3, "grad_norm": NaN}`: "2 of 3 times, first at step 1. " +
			"It stays so from step 3 on.",
		`{"step": 1, "grad_norm": Infinity}, {"step": 2, "grad_norm": 1}`: "1 of 2 times, first at step 1.",
	} {
		state := source.Bytes("trainer_state.json", []byte(`{"global_step": 4, "log_history": [`+log+`]}`))
		_, findings := judgeFiles(t, append(fixture.Files(t, fixture.Path(t, "field/diverged/checkpoint-60/optimizer.pt")), state))
		if got := findings["history-non-finite"].Message; !strings.HasSuffix(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestStateThatWasNotReadIsSaid(t *testing.T) {
	for name, summary := range map[string]string{"runs/unknown-forms": "was not read", "runs/partly-known": "was not read"} {
		report, findings := judgeFiles(t, fixture.Files(t, fixture.Load(t, name).Paths()...))
		if findings["state-not-read"].Basis != diag.NotChecked || !strings.Contains(report.Summary, summary) {
			t.Errorf("%s: got %q with %v", name, report.Summary, findings)
		}
	}
}
