package state_test

import (
	"errors"
	"strings"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/worker"
)

func TestAnOutputIsNotOfferedForAnotherSubtree(t *testing.T) {
	s := newSession(t)
	s.drop("edges/ema/model.pt")
	s.do(state.Write, "")
	s.expect(state.PhaseVerified, worker.Convert)
	s.open(worker.Inspect)
	s.do(state.Export, "ema.shadow")
	s.expect(state.PhaseReady, worker.Convert)
	s.write("edges/ema")
}

func TestAnOutputIsNotOfferedForAnAlphaSetOnAnotherTab(t *testing.T) {
	s := newSession(t)
	s.drop("lora/merge-plain/base")
	s.drop("lora/merge-plain/adapter/adapter_model.safetensors")
	s.set(state.Alpha, "1")
	s.do(state.Write, "")
	s.expect(state.PhaseVerified, worker.Merge)
	s.open(worker.Check)
	s.set(state.Alpha, "6")
	s.open(worker.Merge)
	s.expect(state.PhaseReady, worker.Merge)
	s.write("lora/merge-plain")
}

func TestAnOutputOutlivesALookAtAnotherCheckpoint(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.drop("edges/cast-bf16/model.pt")
	s.set(state.DType, "BF16")
	s.write("edges/cast-bf16")
	s.do(state.Choose, state.RefText(s.Entries()[0].Ref))
	s.expect(state.PhaseReady, worker.Convert)
	s.do(state.Choose, state.RefText(s.Entries()[1].Ref))
	s.expect(state.PhaseVerified, worker.Convert)
}

// committing returns a session whose write has committed, and the events that it has not seen yet.
func committing(t *testing.T) (s *session, saved browser.Saved, reply browser.Event) {
	t.Helper()
	s = newSession(t)
	s.drop("formats/nested/model.pt")
	s.event(action(state.Write))
	s.requests[0]()
	s.requests = nil
	for committed := false; !committed; {
		saved, committed = (<-s.events).(browser.Saved)
	}
	return s, saved, <-s.events
}

func TestTheLastMomentOfAWrite(t *testing.T) {
	t.Run("a cancel after the commit changes nothing", func(t *testing.T) {
		s, saved, reply := committing(t)
		s.event(saved)
		s.event(action(state.Cancel))
		s.event(reply)
		s.expect(state.PhaseVerified, worker.Convert)
	})
	t.Run("a crash after the commit leaves nothing staged", func(t *testing.T) {
		s, saved, _ := committing(t)
		s.event(saved)
		s.event(browser.Crashed{Err: errors.New("it died")})
		if s.expect(state.PhaseFailed, worker.Convert); s.clears != 1 {
			t.Errorf("the output was cleared %d times, want once", s.clears)
		}
	})
	t.Run("files that stay in a folder are owned up to", func(t *testing.T) {
		s, saved, _ := committing(t)
		s.event(action(state.Cancel))
		saved.Folder = "picked"
		if s.event(saved); !strings.Contains(s.Notice, "picked") {
			t.Errorf("the notice is %q", s.Notice)
		}
	})
}
