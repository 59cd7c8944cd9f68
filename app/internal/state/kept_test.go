package state_test

import (
	"strconv"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/worker"
	"depickle/core/source"
)

func TestAnOutputGoesOnlyOnceItIsDownloadedOrDiscarded(t *testing.T) {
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
			if s.clears != 0 || !s.warns || len(s.Waiting()) != 1 {
				t.Fatalf("%d outputs went and %d wait; leaving asks: %t", s.clears, len(s.Waiting()), s.warns)
			}
			s.shows(`data-testid="download-kept"`)
			s.do(state.DiscardKept, strconv.Itoa(s.Waiting()[0].ID))
			if s.clears != 1 || len(s.Waiting()) != 0 {
				t.Errorf("after discarding it, %d outputs went and %d wait", s.clears, len(s.Waiting()))
			}

			s = newSession(t)
			s.drop("edges/ema/model.pt")
			s.do(state.Write, "")
			s.do(state.Download, "")
			moveOn(s)
			if s.clears != 1 || len(s.Waiting()) != 0 {
				t.Errorf("after downloading it, %d outputs went and %d wait", s.clears, len(s.Waiting()))
			}
		})
	}
}

func TestACheckpointIsAsTheUserLeftIt(t *testing.T) {
	s := newSession(t)
	s.drop("gpt2/bare-state-dict/weights.pt")
	s.set(state.NHead, "2")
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
	s.set(state.Alpha, "1")
	s.open(worker.Inspect)
	s.drop("lora/merge-rslora/adapter")
	s.do(state.Choose, state.RefText(base.Ref))
	s.open(worker.Merge)
	if _, adapter := s.Pair(); adapter.Name != "adapter" || s.Fields.On(state.Alpha) {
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
		{worker.Resume, state.DatasetSize, map[string]bool{"1,500": true, "1 500 000": true, "1,5": false, "15,00": false, "0,500": false}},
		{worker.Health, state.LayerRatio, map[string]bool{"1.5": true, "1,5": false, "inf": false}},
		{worker.Convert, state.ShardSize, map[string]bool{"5G": true, "500M": true, "5B": true, "4000": true, "5": false, "1,5GB": false}},
	} {
		s.open(c.job)
		for text, readable := range c.texts {
			s.set(c.field, text)
			if (len(s.Mistakes()) == 0) != readable || (s.Report(c.job) != nil) != readable {
				t.Errorf("%q in %s gives the mistakes %v; there is a report: %t", text, c.field, s.Mistakes(), s.Report(c.job) != nil)
			}
		}
	}
}
