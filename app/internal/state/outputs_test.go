package state_test

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core/source"
	"depickle/internal/option"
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
	s.set(option.Alpha, "1")
	s.do(state.Write, "")
	s.expect(state.PhaseVerified, worker.Merge)
	s.open(worker.Check)
	s.set(option.Alpha, "6")
	s.open(worker.Merge)
	s.expect(state.PhaseReady, worker.Merge)
	s.write("lora/merge-plain")
}

func TestAnOutputOutlivesALookAtAnotherCheckpoint(t *testing.T) {
	s := newSession(t)
	s.drop("formats/nested/model.pt")
	s.drop("edges/cast-bf16/model.pt")
	s.set(option.DType, "BF16")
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

func TestAnOutputGoesOnlyWhenTheUserRemovesIt(t *testing.T) {
	for name, moveOn := range map[string]func(*session){
		"another drop":     func(s *session) { s.drop("formats/tied/model.pt") },
		"an added file":    func(s *session) { s.event(s.dropping(source.Bytes("tokenizer.json", []byte("{}")))); s.settle() },
		"a closed source":  func(s *session) { s.do(state.Close, state.RefText(s.Current.Ref)) },
		"changed options":  func(s *session) { s.do(state.Revise, "") },
		"a second subtree": func(s *session) { s.do(state.Export, "ema.shadow"); s.write("edges/ema") },
	} {
		t.Run(name, func(t *testing.T) {
			s := newSession(t)
			s.drop("edges/ema/model.pt")
			s.do(state.Write, "")
			moveOn(s)
			if s.clears != 0 || !s.warns || len(s.Earlier()) != 1 {
				t.Fatalf("%d outputs went and %d wait; leaving asks: %t", s.clears, len(s.Earlier()), s.warns)
			}
			s.shows(`data-testid="download-kept"`)
			s.do(state.DiscardKept, strconv.Itoa(s.Earlier()[0].ID))
			if s.clears != 1 || len(s.Earlier()) != 0 {
				t.Errorf("after discarding it, %d outputs went and %d wait", s.clears, len(s.Earlier()))
			}

			s = newSession(t)
			s.drop("edges/ema/model.pt")
			s.do(state.Write, "")
			s.do(state.Download, "")
			moveOn(s)
			if s.clears != 0 || len(s.Earlier()) != 1 {
				t.Errorf("after downloading it, %d outputs went and %d wait", s.clears, len(s.Earlier()))
			}
		})
	}
}

func TestACheckpointIsAsTheUserLeftIt(t *testing.T) {
	s := newSession(t)
	s.drop("gpt2/bare-state-dict/weights.pt")
	s.set(option.NHead, "2")
	s.event(s.dropping(source.Bytes("cat.png", []byte("\x89PNG\r\n\x1a\n and a cat"))))
	s.settle()
	s.expect(state.PhaseFailed, worker.Inspect)
	s.do(state.Close, state.RefText(s.Current.Ref))
	s.write("gpt2/bare-state-dict")
}

func TestAnAlphaDoesNotPassToAnotherAdapter(t *testing.T) {
	s := newSession(t)
	s.drop("lora/merge-plain/adapter/adapter_model.safetensors")
	s.drop("lora/merge-plain/base")
	base := s.Current
	s.set(option.Alpha, "1")
	s.open(worker.Inspect)
	s.drop("lora/merge-rslora/adapter")
	s.do(state.Choose, state.RefText(base.Ref))
	s.open(worker.Merge)
	if _, adapter := s.Pair(); adapter.Name != "adapter" || s.Fields.On(option.Alpha) {
		t.Errorf("it pairs with %s, and the options are %v", adapter.Name, s.Fields)
	}
}

func TestClicksBeforeASampleOpensAskForItOnce(t *testing.T) {
	s := newSession(t)
	click := browser.Action{Name: string(state.OpenSample), Arg: "nanogpt-run"}
	s.event(click)
	s.event(click)
	s.dropping()
	s.event(click)
	if s.samples != 1 {
		t.Errorf("it was asked for %d times", s.samples)
	}
}

func TestNumbersAndSizesAsPeopleTypeThem(t *testing.T) {
	s := newSession(t)
	s.drop("resume/hf-trainer/checkpoint-6")
	for _, c := range []struct {
		job   worker.Job
		field state.Field
		texts map[string]bool
	}{
		{worker.Resume, option.DatasetSize, map[string]bool{"1,500": true, "1 500 000": true, "1,5": false, "15,00": false, "0,500": false}},
		{worker.Health, option.LayerRatio, map[string]bool{"1.5": true, "1,5": true, "1,500": false, "inf": false}},
		{worker.Health, option.LayerFraction, map[string]bool{"30%": true, "0,8": true, "a third": false}},
		{worker.Convert, option.MaxShardSize, map[string]bool{"5G": true, "500M": true, "5B": true, "4000": true, "5": false, "1,5GB": false}},
	} {
		s.open(c.job)
		clear(s.Fields)
		for text, readable := range c.texts {
			s.set(c.field, text)
			if (len(s.Mistakes()) == 0) != readable || (s.Report(c.job) != nil) != readable {
				t.Errorf("%q in %s gives the mistakes %v; there is a report: %t", text, c.field, s.Mistakes(), s.Report(c.job) != nil)
			}
		}
	}
}
