package state_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func (s *session) rank() *core.Ranking {
	s.t.Helper()
	s.do(state.RankRun, "")
	ranked := s.Ranked(s.Run())
	if ranked == nil || ranked.Ranking == nil {
		s.t.Fatalf("there is no ranking: %+v", ranked)
	}
	return ranked.Ranking
}

func (s *session) tickStep(i int, ticked bool) {
	s.event(browser.Action{Name: string(state.TickStep), Arg: state.RefText(s.Run().Steps[i].Ref), Checked: ticked})
	s.settle()
}

func TestTheCheckpointsOfARunAreRanked(t *testing.T) {
	for _, c := range fixture.Glob(t, "letters/*") {
		s, want := newSession(t), c.Losses(t)
		s.drop(c.Paths()...)
		s.open(worker.Try)
		s.drop(fixture.LetterTokenizer(t)) // It joins only the last checkpoint.
		s.typeIn(state.TypeText, want.Text)
		rows := s.rank().Checkpoints
		if len(rows) != len(want.Losses) {
			t.Fatalf("%s: %+v", c.Name, rows)
		}
		for _, row := range rows {
			sameLoss(t, float64(*row.Loss), want.Losses[fmt.Sprint("checkpoint-", *row.Step)])
		}
	}
}

func TestACheckpointWithAnotherTokenizerIsNotRanked(t *testing.T) {
	c, dir := fixture.Load(t, "letters/models"), t.TempDir()
	if err := os.CopyFS(dir, os.DirFS(c.Paths()[0])); err != nil {
		t.Fatal(err)
	}
	letters := string(fixture.Read(t, fixture.LetterTokenizer(t)))
	swapped := strings.NewReplacer(`"a"`, `"d"`, `"d"`, `"a"`).Replace(letters)
	for name, content := range map[string]string{"checkpoint-5": letters, "checkpoint-20": swapped} {
		if err := os.WriteFile(filepath.Join(dir, name, "tokenizer.json"), []byte(content), 0o666); err != nil {
			t.Fatal(err)
		}
	}
	s := newSession(t)
	s.drop(dir)
	s.typeIn(state.TypeText, c.Losses(t).Text)
	s.rank()
	s.shows("cuts the text differently")
	s.shows("checkpoint-5 has the lowest")
}

func TestTheTableStaysFromStepToStep(t *testing.T) {
	s := newSession(t)
	s.drop("field/adapter-run/ckpt")
	s.shows("NaN or Inf")
	s.shows("Drop the base model")
	s.drop("field/adapter-run/base")
	s.drop("field/adapter-run/held-out.jsonl")
	s.shows("checkpoint-80 has the lowest")
	s.open(worker.Merge)
	s.set(option.DType, "F16")
	s.do(state.OpenStep, state.RefText(s.Run().Steps[0].Ref))
	s.expect(state.PhaseReady, worker.Merge)
	if base, adapter := s.Pair(); base.Name != "base" || adapter.Name != "ckpt/checkpoint-20" || s.Fields[option.DType] != "F16" {
		t.Errorf("it merges %s into %s with %v", adapter.Name, base.Name, s.Fields)
	}
	s.shows("checkpoint-80 has the lowest")
	s.do(state.ForgetText, "")
	s.hides("has the lowest")
}

func TestAStepThatIsDroppedLaterJoinsItsRun(t *testing.T) {
	s := newSession(t)
	s.drop("field/epochs/ckpt/epoch_1.pt")
	s.hides(`data-testid="run"`)
	s.drop("field/epochs/ckpt/epoch_10.pt")
	s.drop("field/epochs/ckpt/epoch_9.pt")
	s.shows("All 3 checkpoints are sound")
	if name := s.Entry(s.Run().Steps[1].Ref).Name; name != "epoch_9.pt" {
		t.Errorf("the second step is %s", name)
	}
	s.open(worker.Average)
	s.do(state.Close, state.RefText(s.Run().Steps[0].Ref))
	s.shows("Average 2 checkpoints")
	s.do(state.Close, state.RefText(s.Run().Steps[1].Ref))
	s.expect(state.PhaseReady, worker.Convert)
}

func TestAnAverageTakesWhatIsTicked(t *testing.T) {
	s := newSession(t)
	s.drop("field/adapter-run/ckpt")
	s.open(worker.Average)
	s.shows("Average 3 checkpoints") // The last has diverged.
	s.tickStep(0, false)
	s.tickStep(1, false)
	s.shows("takes two or more")
	s.tickStep(0, true)
	s.do(state.Write, "")
	s.expect(state.PhaseVerified, worker.Average)
}

func TestACancelledCheckWaitsForTheUser(t *testing.T) {
	s := newSession(t)
	s.drop("field/epochs/ckpt/epoch_1.pt")
	s.event(s.dropping(fixture.Files(t, fixture.Path(t, "field/epochs/ckpt/epoch_2.pt"))...))
	for s.Task.Activity() != "Checking the run" {
		s.step()
	}
	s.do(state.Cancel, "")
	s.shows("not checked")
	s.do(state.CheckRun, "")
	s.shows("All 2 checkpoints are sound")
}
