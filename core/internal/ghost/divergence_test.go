package ghost_test

import (
	"strings"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/internal/ghost"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func judgeFiles(t *testing.T, files []source.File) (*ghost.Report, map[string]diag.Diagnostic) {
	t.Helper()
	c, err := checkpoint.Open(t.Context(), files)
	if err != nil {
		t.Fatal(err)
	}
	report, findings, err := ghost.Judge(t.Context(), c, ghost.Options{})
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
	for name, summary := range map[string]string{"runs/unknown-forms": "was not read", "runs/partly-known": "to read"} {
		report, findings := judgeFiles(t, fixture.Files(t, fixture.Load(t, name).Paths()...))
		if findings["state-not-read"].Basis != diag.NotChecked || !strings.Contains(report.Summary, summary) {
			t.Errorf("%s: got %q with %v", name, report.Summary, findings)
		}
	}
}
