package state_test

import (
	"encoding/json"
	"fmt"
	"math"
	"strconv"
	"strings"
	"testing"

	"depickle/app/internal/browser"
	"depickle/app/internal/state"
	"depickle/app/internal/view"
	"depickle/app/internal/worker"
	"depickle/core"
	"depickle/core/source"
	"depickle/internal/option"
	"depickle/internal/testing/fixture"
)

// trying opens a case of the family "forward" on "Try it", with a tokenizer.
func trying(t *testing.T, name string) (*session, fixture.Forward) {
	t.Helper()
	s, c := newSession(t), fixture.Load(t, name)
	s.drop(c.Paths()...)
	s.open(worker.Try)
	s.drop(fixture.LetterTokenizer(t))
	s.expect(state.PhaseReady, worker.Try)
	return s, c.Forward(t)
}

func (s *session) typeIn(action state.Action, text string) {
	s.event(browser.Action{Name: string(action), Value: text})
}

func (s *session) dropBytes(name, content string) {
	s.event(s.dropping(source.Bytes(name, []byte(content))))
	s.settle()
}

func (s *session) run(job worker.Job) *state.Result {
	s.t.Helper()
	s.shows(`data-testid="` + string(job) + `"`)
	s.do(state.RunModel, string(job))
	s.expect(state.PhaseReady, worker.Try)
	return s.Tried(job)
}

func (s *session) lossOn(text string) float64 {
	s.t.Helper()
	s.typeIn(state.TypeText, text)
	return s.run(worker.Score).Report.Score.Loss
}

func (s *session) hides(html string) {
	s.t.Helper()
	if strings.Contains(view.Page(s.State), html) {
		s.t.Fatalf("the %s screen has %s", s.Job, html)
	}
}

func sameLoss(t *testing.T, got, want float64) {
	t.Helper()
	if math.Abs(got-want) > 1e-4 {
		t.Errorf("the loss is %v, want %v", got, want)
	}
}

func TestTryingGivesWhatTransformersAndPEFTDo(t *testing.T) {
	for _, name := range []string{"forward/gpt2", "forward/bf16", "forward/dora", "forward/lora-on-bf16"} {
		t.Run(name, func(t *testing.T) {
			s, want := trying(t, name)
			s.typeIn(state.TypePrompt, fixture.Letters(want.IDs[:want.Prompt]))
			s.set(state.Temperature, "0")
			s.set(state.Tokens, strconv.Itoa(len(want.Greedy)))
			s.run(worker.Generate)
			s.shows(`data-testid="generated">` + fixture.Letters(want.Greedy) + "<")
			sameLoss(t, s.lossOn(fixture.Letters(want.IDs)), want.Loss())
			if want.Base == nil {
				return
			}
			s.shows(`data-testid="generated-base">` + fixture.Letters(want.Base.Greedy) + "<")
			s.shows(fmt.Sprintf(`data-testid="base-loss">%.3f<`, want.Base.Loss()))
		})
	}
}

func TestResultsAreThoseOfTheOptionsOnScreen(t *testing.T) {
	s, want := trying(t, "forward/lora-on-bf16")
	text := fixture.Letters(want.IDs)
	sameLoss(t, s.lossOn(text), want.Loss())
	s.set(option.Strength, "0")
	s.hides(`data-testid="loss"`)
	sameLoss(t, s.lossOn(text), want.Base.Loss())
}

func TestWhatCannotRunSaysWhy(t *testing.T) {
	for path, reason := range map[string]string{"forward/dora/adapter": "base model", "page/untrusted/last.ckpt": "Run it with"} {
		s := newSession(t)
		s.drop(path)
		s.open(worker.Try)
		s.expect(state.PhaseReady, worker.Try)
		s.hides(`data-testid="generate"`)
		if !strings.Contains(s.Question(), reason) {
			t.Errorf("%s: it says %q", path, s.Question())
		}
	}
}

func (s *session) say(message string) *core.Generation {
	s.t.Helper()
	s.typeIn(state.TypeMessage, message)
	s.do(state.RunModel, string(worker.Chat))
	s.expect(state.PhaseReady, worker.Try)
	return s.Tried(worker.Chat).Report.Run
}

func chatting(t *testing.T) *session {
	t.Helper()
	s := newSession(t)
	s.drop("field/chat-qwen3/model", "field/chat-qwen3/adapter")
	s.open(worker.Try)
	return s
}

func TestAConversationGoesOnUntilANewOneStarts(t *testing.T) {
	s := chatting(t)
	s.say("What does the frog say?")
	s.shows(`data-testid="reply">It goes croak croak!<`)
	s.shows(`data-testid="reply-base">The frog says croak.<`)
	if second := s.say("What does the owl say?"); len(second.Messages) != 3 || second.Cached == 0 || s.Message != "" {
		t.Errorf("the second turn is %+v", second)
	}
	s.open(worker.Inspect)
	s.open(worker.Try)
	s.shows("It goes croak croak!")

	s.do(state.NewChat, "")
	s.hides(`data-testid="reply"`)
	s.typeIn(state.TypeSystem, "Be brief.")
	if got := s.say("Hi").Messages; len(got) != 2 || got[0].Role != core.RoleSystem {
		t.Errorf("the new conversation is %v", got)
	}
}

func TestAMessageThatGetsNoAnswerIsKept(t *testing.T) {
	s := chatting(t)
	s.set(state.TopP, "7")
	s.typeIn(state.TypeMessage, "Hello")
	if s.do(state.RunModel, string(worker.Chat)); s.Message != "Hello" || len(s.Turns()) > 0 || !strings.Contains(strings.ToLower(s.Problem()), "top-p") {
		t.Errorf("the box has %q, after %q", s.Message, s.Problem())
	}
}

func TestTheWrittenFilesAreAskedTheSameInTheSameWay(t *testing.T) {
	s := chatting(t)
	s.set(state.Temperature, "0")
	s.set(state.Tokens, "3")
	want := s.say("What does the frog say?")
	s.open(worker.Merge)
	s.do(state.Write, "")
	s.do(state.RunWritten, "")
	if got := s.Tried(worker.Chat).Report.Run; !s.Current.Written || got.Text != want.Text || len(got.OutputIDs) != 3 {
		t.Errorf("the merged model answers %q, want %q", got.Text, want.Text)
	}

	s = newSession(t)
	s.drop("forward/llama-grouped/model")
	s.do(state.Write, "")
	s.expect(state.PhaseVerified, worker.Convert)
	s.hides(`data-testid="run-written"`) // It has no tokenizer.
}

func TestAScoreShowsOnlyWithItsText(t *testing.T) {
	s := chatting(t)
	s.lossOn("The frog")
	if changed := s.Update(browser.Action{Name: string(state.TypeText), Value: "The owl"}); !changed {
		t.Error("the page is not drawn again")
	}
	s.hides(`data-testid="loss"`)

	held := fixture.Read(t, fixture.Path(t, "field/chat-qwen3/sharegpt.json"))
	for name, input := range map[string]string{"data.json": "", "held-out": state.TextFileID} {
		dropped := s.dropping(source.Bytes(name, held))
		dropped.Input = input
		s.event(dropped)
		s.settle()
		sameLoss(t, s.Tried(worker.Score).Report.Score.Loss, 0.99826)
		s.shows("better with the adapter")
		if s.do(state.ForgetText, ""); s.Text() != "The owl" {
			t.Errorf("after %s the text is %q", name, s.Text())
		}
		s.hides(`data-testid="loss"`)
	}
}

func TestAnotherTabKeepsTheTextSoFar(t *testing.T) {
	s, _ := trying(t, "forward/gpt2")
	s.streaming()
	first, text := s.worker, s.Stream.Text
	s.event(browser.Action{Name: string(state.Show), Arg: string(worker.Inspect)})
	first.Stop()
	s.settle()
	s.open(worker.Try)
	s.shows(`data-testid="generated">` + text)
}

func TestAMissingTokenizerIsAQuestion(t *testing.T) {
	s := newSession(t)
	s.drop("forward/llama-grouped/model")
	s.open(worker.Try)
	s.expect(state.PhaseReady, worker.Try)
	if !strings.Contains(s.Question(), "tokenizer.json") {
		t.Errorf("it asks %q", s.Question())
	}
	s.do(state.RunModel, string(worker.Generate))
	s.expect(state.PhaseFailed, worker.Try)

	s.drop(fixture.LetterTokenizer(t))
	// The examples have capitals and spaces, which these letters lack.
	if s.run(worker.Generate); s.Prompt() != "nceuponatime" || s.run(worker.Score).Report.Score.Tokens < 100 {
		t.Errorf("the examples are %q and %q", s.Prompt(), s.Text())
	}
	s.shows(`data-code="near-guessing"`)

	s.dropBytes("tokenizer_config.json", `{"chat_template": "{{ messages }}"}`)
	s.shows(`data-testid="send"`)
}

func TestAnAnswerInConvertCarriesOver(t *testing.T) {
	c := fixture.Load(t, "gpt2/bare-state-dict")
	heads := fmt.Sprint(c.Options["n_head"])
	s := newSession(t)
	s.drop(c.Paths()...)
	s.open(worker.Try)
	if !strings.Contains(s.Question(), "heads") {
		t.Fatalf("it asks %q", s.Question())
	}
	s.open(worker.Convert)
	s.set(option.NHead, heads)
	s.set(option.Plain, "on") // It shapes only an output.
	s.open(worker.Try)
	s.shows(`value="` + heads + `"`)
	s.drop(fixture.LetterTokenizer(t))
	s.run(worker.Score)
}

func TestAnAnswerForTheBaseHoldsBesideItsAdapter(t *testing.T) {
	s, want := newSession(t), fixture.Load(t, "forward/dora-conv1d").Forward(t)
	s.drop("forward/dora-conv1d/model/model.safetensors")
	s.set(option.NHead, "2")
	s.drop("forward/dora-conv1d/adapter")
	s.open(worker.Try)
	s.drop(fixture.LetterTokenizer(t))
	sameLoss(t, s.lossOn(fixture.Letters(want.IDs)), want.Loss())
}

func TestEachGenerationHasANewSeedUnlessOneIsGiven(t *testing.T) {
	s, _ := trying(t, "forward/gpt2")
	first, second := s.run(worker.Generate), s.run(worker.Generate)
	s.set(state.Seed, fmt.Sprint(first.Run.Seed))
	if a, b, again := first.Report.Run.Text, second.Report.Run.Text, s.run(worker.Generate).Report.Run.Text; a == b || a != again {
		t.Errorf("it wrote %q, then %q, and with the first seed %q", a, b, again)
	}
}

// streaming starts a generation that does not end by itself, and returns once some of its text is on screen.
func (s *session) streaming() {
	s.t.Helper()
	s.set(state.Tokens, "1000000")
	s.event(browser.Action{Name: string(state.RunModel), Arg: string(worker.Generate)})
	s.handleRequests()
	for len(s.Stream.Text) < 2 {
		s.event(<-s.events)
	}
	s.expect(state.PhaseWorking, worker.Try)
	s.shows(`data-testid="generated">` + s.Stream.Text + "<")
}

func (s *session) handleRequests() {
	for _, handle := range s.requests {
		handle()
	}
	s.requests = nil
}

func TestStopKeepsTheWorkerAndLeavingEndsIt(t *testing.T) {
	s, _ := trying(t, "forward/gpt2")
	s.streaming()
	first := s.worker
	s.event(action(state.Cancel))
	s.handleRequests()
	for s.Task != nil {
		s.event(<-s.events)
	}
	if g := s.Tried(worker.Generate).Report.Run; g.Ended != "stopped" || !strings.HasPrefix(g.Text, s.Stream.Text) || s.worker != first {
		t.Errorf("it ended by %q; the same worker: %v", g.Ended, s.worker == first)
	}
	if s.open(worker.Convert); s.worker == first {
		t.Error("the conversion is left with the worker that holds the weights")
	}
	s.open(worker.Try)
	s.shows("stopped")
}

func TestWhatElseEndsAGeneration(t *testing.T) {
	for name, actions := range map[string][]browser.Action{
		"a second stop":  {action(state.Cancel), action(state.Cancel)},
		"another tab":    {{Name: string(state.Show), Arg: string(worker.Inspect)}, {Name: string(state.Show), Arg: string(worker.Try)}},
		"another option": {{Name: string(state.Edit), Arg: option.Strength, Value: "2"}},
	} {
		s, _ := trying(t, "forward/dora")
		s.streaming()
		first := s.worker
		for _, a := range actions {
			s.event(a)
		}
		first.Stop()
		if s.settle(); s.worker == first || s.Phase() != state.PhaseReady {
			t.Errorf("after %s the page is %s; the same worker: %v", name, s.Phase(), s.worker == first)
		}
	}
}

func TestADroppedTextIsScoredWholeAndShadedInPart(t *testing.T) {
	s, want := trying(t, "forward/long")
	s.dropBytes("mine.txt", "\ufeff"+fixture.Letters(want.IDs))
	sameLoss(t, s.Tried(worker.Score).Report.Score.Loss, want.Loss())
	s.expectOpen("model")

	s.dropBytes("long.md", strings.Repeat(fixture.Letters(want.IDs), 5))
	s.shows("the first 2,000 of 3,000 tokens")
	s.shows("windows of 700 tokens")
	s.do(state.SaveReport, "")
	var report core.Report
	if err := json.Unmarshal(s.texts["depickle-score.json"], &report); err != nil || len(report.Score.Logprobs) != 2999 {
		t.Errorf("the report lacks tokens (%v)", err)
	}

	for content, cause := range map[string]string{"a\x00b": "not text", "a": "takes two", strings.Repeat("a", core.MaxScoreText+2): "limit"} {
		if s.dropBytes("bad.txt", content); !strings.Contains(s.Problem(), cause) {
			t.Errorf("the problem is %q, want %q", s.Problem(), cause)
		}
		s.hides(`data-testid="loss"`)
	}
	s.do(state.ForgetText, "")
	sameLoss(t, s.lossOn(fixture.Letters(want.IDs)), want.Loss())
}

func TestAMergedOutputRunsWithoutItsAdapter(t *testing.T) {
	s, want := trying(t, "forward/dora")
	s.open(worker.Merge)
	s.do(state.Write, "")
	s.do(state.Download, "")
	discarded := s.clears
	s.do(state.RunWritten, "")
	s.expect(state.PhaseReady, worker.Try)
	s.shows(`data-testid="generated"`)
	s.hides(`data-testid="generated-base"`)
	sameLoss(t, s.lossOn(fixture.Letters(want.IDs)), want.Loss())

	written := s.Current
	for _, e := range s.Entries() {
		if s.do(state.Choose, state.RefText(e.Ref)); s.Partner(worker.Try) == written || s.Partner(worker.Merge) == written {
			t.Errorf("%s would take the merged model for a base", e.Name)
		}
	}
	if s.do(state.DiscardKept, strconv.Itoa(s.Earlier()[0].ID)); s.clears != discarded {
		t.Error("the output was removed while it was open")
	}
	if s.do(state.Close, state.RefText(written.Ref)); s.clears != discarded+1 {
		t.Error("the output stays after it was closed")
	}
}
