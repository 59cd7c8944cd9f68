package state_test

import (
	"encoding/json"
	"errors"
	"slices"
	"strings"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

func action(name state.Action) browser.Action { return browser.Action{Name: string(name)} }

func TestOpeningAsksOnlyForTheVisibleScreen(t *testing.T) {
	s := newSession(t)
	s.drop(fixture.Load(t, "gpt2/karpathy-bias").Paths()...)
	if s.sent != 2 || s.Report(worker.Convert).Plan == nil || !slices.Contains(s.Jobs, worker.Health) {
		t.Errorf("%d requests gave the jobs %v; want one to open and one to plan", s.sent, s.Jobs)
	}
	s.do(state.SaveReport, "")
	if report := s.texts["depickle-inspect.json"]; !json.Valid(report) || !strings.Contains(string(report), `"tensors": [`) {
		t.Errorf("the report lists no tensors: %.200s", report)
	}
}

func TestWriteWaitsForThePlanOfTheLatestOptions(t *testing.T) {
	s := newSession(t)
	s.drop("edges/cast-bf16/model.pt")
	s.event(browser.Action{Name: string(state.Edit), Arg: option.DType, Value: "BF16"})
	s.expect(state.PhaseWorking, worker.Convert)
	s.write("edges/cast-bf16")
}

func TestAMistakeInAFieldWritesNothing(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.set(option.MaxShardSize, "big")
	s.do(state.Write, "")
	s.shows(`aria-invalid="true"`)
	if s.output != "" {
		t.Error("something was written")
	}
}

func TestANewWorkerIsToldWhatIsOpen(t *testing.T) {
	for name, interrupt := range map[string]func(*session){
		"cancel": func(s *session) { s.event(action(state.Cancel)); s.expect(state.PhaseReady, worker.Merge) },
		"crash": func(s *session) {
			host{s}.Cancel()
			s.event(browser.Crashed{Err: errors.New("it died")})
			s.expect(state.PhaseFailed, worker.Merge)
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSession(t)
			s.drop("lora/merge-plain/base")
			s.drop("lora/merge-plain/adapter")
			s.event(action(state.Write))
			interrupt(s)
			s.write("lora/merge-plain")
		})
	}
}

func TestAStoppedScreenWaitsForTheUser(t *testing.T) {
	s := newSession(t)
	s.drop("ghost/warn/adapter")
	s.event(browser.Action{Name: string(state.Show), Arg: string(worker.Check)})
	s.event(action(state.Cancel))
	if len(s.requests) > 0 {
		t.Error("the cancelled job was started again")
	}
	s.shows(`data-testid="retry"`)
	s.do(state.Retry, "")
	s.shows(`data-testid="lora-verdict"`)
}

func TestADropDuringAWriteOpensAfterIt(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.event(action(state.Write))
	s.event(s.dropping(fixture.Files(t, fixture.Path(t, "formats/tied/model.pt"))...))
	s.shows("model.pt will open when this job has ended")
	s.settle()
	s.expect(state.PhaseVerified, worker.Convert)
	s.expectOpen("model.pt", "model.pt (2)")
	fixture.Load(t, "formats/nested").CheckOutput(t, s.output)
}

func TestAnOutputThatDoesNotFitIsRefusedBeforehand(t *testing.T) {
	s := newSession(t)
	s.event(browser.Abilities{Store: browser.OPFS, Room: 10, PickFolder: true})
	s.drop("formats/nested/model.pt")
	s.shows(`data-testid="too-large"`)
	s.do(state.Write, "")
	s.expect(state.PhaseFailed, worker.Convert)
	s.event(browser.Picked{})
	s.settle()
	s.expect(state.PhaseVerified, worker.Convert)
}

func TestClearIgnoresLateReplies(t *testing.T) {
	s := newSession(t)
	s.event(s.dropping(fixture.Files(t, fixture.Path(t, "formats/nested/model.pt"))...))
	s.requests[0]()
	late := <-s.events
	s.event(action(state.Clear))
	s.event(late)
	s.expect(state.PhaseEmpty, "")
}

func TestAListingCanBeGivenUp(t *testing.T) {
	for _, giveUp := range []state.Action{state.Cancel, state.Clear} {
		s := newSession(t)
		late := s.dropping(fixture.Files(t, fixture.Path(t, "formats/bin-shards/model"))...)
		s.expect(state.PhaseWorking, "")
		s.shows(`data-testid="cancel"`)
		s.event(action(giveUp))
		s.expect(state.PhaseEmpty, "")
		if s.stops != 1 {
			t.Errorf("%s stopped %d listings", giveUp, s.stops)
		}
		wanted := s.dropping(fixture.Files(t, fixture.Path(t, "formats/nested/model.pt"))...)
		s.event(late)
		s.expect(state.PhaseWorking, "")
		s.event(wanted)
		s.settle()
		s.expectOpen("model.pt")
	}
}

func TestADropThatOpensNothingKeepsTheOutput(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.write("formats/nested")
	s.dropping()
	s.expect(state.PhaseWorking, worker.Convert)
	s.event(browser.Dropped{Err: errors.New("the folder is empty")})
	s.expect(state.PhaseVerified, worker.Convert)
	s.shows("folder is empty")
}
