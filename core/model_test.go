package core

import (
	"context"
	"encoding/json"
	"math"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// openModel opens a model, and its adapter if there is a second path.
func openModel(t *testing.T, options ModelOptions, paths ...string) (*Model, *Report) {
	t.Helper()
	var opened [2]*checkpoint.Checkpoint
	for i, path := range paths {
		var err error
		if opened[i], err = checkpoint.Open(t.Context(), fixture.Files(t, path)); err != nil {
			t.Fatal(err)
		}
	}
	return OpenModel(t.Context(), opened[0], opened[1], options)
}

func runnable(t *testing.T, paths ...string) *Model {
	t.Helper()
	m, report := openModel(t, ModelOptions{}, paths...)
	succeeded(t, report)
	return m
}

func succeeded(t *testing.T, r *Report) *Report {
	t.Helper()
	if _, err := json.Marshal(r); err != nil || r.Status != Done {
		t.Fatalf("%s: %s (%v)", r.Job, r.Error, err)
	}
	return r
}

func notes(r *Report, code string) bool {
	return slices.ContainsFunc(r.Findings, func(f diag.Diagnostic) bool { return f.Code == code })
}

// characterModel has a tokenizer, and a context of a few dozen tokens.
func characterModel(t *testing.T) *Model {
	t.Helper()
	return runnable(t, fixture.Path(t, "field/nanogpt-char/ckpt"))
}

func TestModelsComputeWhatTransformersAndPEFTDo(t *testing.T) {
	for _, c := range fixture.Glob(t, "forward/*") {
		t.Run(path.Base(c.Name), func(t *testing.T) {
			m, want := runnable(t, c.Paths()...), c.Forward(t)
			observe := func() fixture.Forward {
				whole := succeeded(t, m.Score(t.Context(), ScoreOptions{IDs: want.IDs})).Score
				windowed := succeeded(t, m.Score(t.Context(), ScoreOptions{IDs: want.IDs, Window: want.Window})).Score
				greedy := RunOptions{IDs: want.IDs[:want.Prompt], Tokens: len(want.Greedy), Temperature: new(0.0), WithBase: true}
				written := succeeded(t, m.Run(t.Context(), greedy, nil)).Run
				got := want
				got.Logprobs, got.Windowed, got.Greedy, got.Base = whole.Logprobs, windowed.Logprobs, written.OutputIDs, nil
				if whole.Base != nil {
					got.Base = &fixture.Forward{Logprobs: whole.Base.Logprobs, Windowed: windowed.Base.Logprobs, Greedy: written.Base.OutputIDs}
				}
				return got
			}
			for _, when := range []string{"before", "after"} {
				if diff := cmp.Diff(want, observe(), cmpopts.EquateApprox(0, 1e-4)); diff != "" {
					t.Errorf("%s loading (-want +got):\n%.1500s", when, diff)
				}
			}
		})
	}
}

func TestAdapterSharesTheWeightsOfItsBase(t *testing.T) {
	paths := fixture.Load(t, "forward/lora-on-bf16").Paths()
	const factors = 4 * 2 * 2 * (2*(16+16) + 2*(16+8) + 3*(16+20)) // float32, two layers, rank 2
	if base, both := runnable(t, paths[0]).facts.WeightBytes, runnable(t, paths...).facts.WeightBytes; both != base+factors {
		t.Errorf("the base holds %d bytes, and with an adapter of %d it holds %d", base, factors, both)
	}
}

func TestTextComesTokenByToken(t *testing.T) {
	m := characterModel(t)
	write := func(seed uint64) string {
		var pieces []string
		options := RunOptions{Prompt: "The ", Tokens: 3 * m.facts.Context, Temperature: new(1.0), Seed: seed}
		g := succeeded(t, m.Run(t.Context(), options, func(text string, _ bool) { pieces = append(pieces, text) })).Run
		if len(pieces) != options.Tokens || strings.Join(pieces, "") != g.Text || g.Ended != "length" {
			t.Errorf("%d pieces for %+v", len(pieces), g)
		}
		return g.Text
	}
	if first, again, other := write(1), write(1), write(2); first != again || first == other {
		t.Errorf("seeds 1, 1 and 2 give %q, %q and %q", first, again, other)
	}
}

// Wherever the work is stopped, the next call gives the right tokens, and loads only what is still missing.
func TestStoppingKeepsTheModel(t *testing.T) {
	c := fixture.Load(t, "forward/dora")
	want := c.Forward(t)
	options, endings := RunOptions{IDs: want.IDs[:want.Prompt], Tokens: 3, Temperature: new(0.0)}, map[string]bool{}
	for steps := 1; !endings["length"]; steps += 2 {
		m, left := runnable(t, c.Paths()...), steps
		ctx, stop := context.WithCancel(t.Context())
		stopped := m.Run(WithProgress(ctx, func(Progress) {
			if left--; left == 0 {
				stop()
			}
		}), options, nil)
		stop()
		endings[stopped.ErrorCode] = true
		if g := stopped.Run; g != nil {
			endings[g.Ended] = true
			if !slices.Equal(g.OutputIDs, want.Greedy[:len(g.OutputIDs)]) {
				t.Errorf("stopped after %d steps with %v", steps, g.OutputIDs)
			}
		}
		reloaded := false
		again := m.Run(WithProgress(t.Context(), func(p Progress) { reloaded = reloaded || p.Stage == "Loading" }), options, nil)
		if !slices.Equal(succeeded(t, again).Run.OutputIDs, want.Greedy[:3]) || reloaded && stopped.Run != nil {
			t.Errorf("after a stop at step %d: %v, loaded again: %v", steps, again.Run.OutputIDs, reloaded)
		}
	}
	if !endings["cancelled"] || !endings["stopped"] {
		t.Errorf("the stops met only %v", endings)
	}
}

func TestEveryStageEndsAtItsTotal(t *testing.T) {
	c := fixture.Load(t, "forward/lora-embedding-and-head")
	m, ids := runnable(t, c.Paths()...), c.Forward(t).IDs
	var steps []Progress
	ctx := WithProgress(t.Context(), func(p Progress) { steps = append(steps, p) })
	succeeded(t, m.Score(ctx, ScoreOptions{IDs: ids, Window: 8}))
	succeeded(t, m.Run(ctx, RunOptions{IDs: ids, Tokens: 1}, nil))
	for i, p := range steps {
		if last := i == len(steps)-1 || steps[i+1].Stage != p.Stage; last != (p.Done == p.Total) {
			t.Errorf("step %d of %d: %+v", i, len(steps), p)
		}
	}
}

func TestBudgetRefusesGeneratingAndNotScoring(t *testing.T) {
	long := fixture.Path(t, "forward/long/model")
	small, opened := openModel(t, ModelOptions{Budget: 10_000}, long)
	refused := small.Run(t.Context(), RunOptions{IDs: []int{1}, Tokens: 1}, nil)
	if refused.ErrorCode != "too-large" || refused.Error != opened.Model.TooLarge || !strings.Contains(refused.Error, "Score a text") {
		t.Errorf("got %q after %q", refused.Error, opened.Model.TooLarge)
	}
	succeeded(t, small.Score(t.Context(), ScoreOptions{IDs: []int{1, 2}}))

	m, _ := openModel(t, ModelOptions{Budget: 50_000}, long)
	succeeded(t, m.Run(t.Context(), RunOptions{IDs: []int{1}, Tokens: 5}, nil))
	if r := m.Run(t.Context(), RunOptions{IDs: []int{1}, Tokens: 600}, nil); !strings.Contains(r.Error, "fewer tokens") {
		t.Errorf("got %q", r.Error)
	}
}

// changed opens a case's model with one of its files rewritten.
func changed(t *testing.T, name, file string, change func([]byte) []byte) *Model {
	t.Helper()
	dir := fixture.Path(t, name+"/model")
	files := slices.DeleteFunc(fixture.Files(t, dir), func(f source.File) bool { return path.Base(f.Name) == file })
	c, err := checkpoint.Open(t.Context(), append(files, source.Bytes("model/"+file, change(fixture.Read(t, filepath.Join(dir, file))))))
	if err != nil {
		t.Fatal(err)
	}
	m, report := OpenModel(t.Context(), c, nil, ModelOptions{})
	succeeded(t, report)
	return m
}

func TestEndOfTextEndsIt(t *testing.T) {
	m := changed(t, "forward/trained-llama", "config.json", func(config []byte) []byte {
		return []byte(strings.Replace(string(config), `"eos_token_id": null`, `"eos_token_id": [1, 8]`, 1))
	})
	g := succeeded(t, m.Run(t.Context(), RunOptions{IDs: []int{3, 17, 8, 3, 17, 8}, Tokens: 20, Temperature: new(0.0)}, nil)).Run
	if !slices.Equal(g.OutputIDs, []int{3, 17, 8}) || g.Ended != "end-of-text" {
		t.Errorf("got %+v", g)
	}
}

func TestNaNIsNoResult(t *testing.T) {
	m := changed(t, "forward/f16", "model.safetensors", func(data []byte) []byte {
		copy(data[len(data)/2&^1:], "\x00\x7e")
		return data
	})
	ids := []int{1, 2, 3}
	for _, r := range []*Report{m.Score(t.Context(), ScoreOptions{IDs: ids}), m.Run(t.Context(), RunOptions{IDs: ids, Tokens: 1}, nil)} {
		if r.ErrorCode != "not-finite" {
			t.Errorf("%s: got %q", r.Job, r.Error)
		}
	}
}

func TestBadRequestsSayWhatIsWrong(t *testing.T) {
	m, mute := characterModel(t), runnable(t, fixture.Path(t, "forward/bf16/model"))
	ctx := t.Context()
	for phrase, r := range map[string]*Report{
		"number of tokens":    m.Run(ctx, RunOptions{Prompt: "a"}, nil),
		"temperature":         m.Run(ctx, RunOptions{Prompt: "a", Tokens: 1, Temperature: new(math.NaN())}, nil),
		"top-k":               m.Run(ctx, RunOptions{Prompt: "a", Tokens: 1, TopK: new(-1)}, nil),
		"top-p":               m.Run(ctx, RunOptions{Prompt: "a", Tokens: 1, TopP: new(1.5)}, nil),
		"repetition penalty":  m.Run(ctx, RunOptions{Prompt: "a", Tokens: 1, RepetitionPenalty: new(0.0)}, nil),
		"no chat template":    m.Run(ctx, RunOptions{Messages: []Message{{Role: RoleUser, Content: "a"}}, Tokens: 1}, nil),
		"prompt is empty":     m.Run(ctx, RunOptions{Tokens: 1}, nil),
		"both a text and":     m.Run(ctx, RunOptions{Prompt: "a", IDs: []int{1}, Tokens: 1}, nil),
		"東":                   m.Run(ctx, RunOptions{Prompt: "東", Tokens: 1}, nil),
		"tokenizer.json":      mute.Run(ctx, RunOptions{Prompt: "a", Tokens: 1}, nil),
		"no token 24":         mute.Score(ctx, ScoreOptions{IDs: []int{1, 24}}),
		"no token -1":         mute.Score(ctx, ScoreOptions{IDs: []int{-1, 2}}),
		"window cannot be 33": mute.Score(ctx, ScoreOptions{IDs: []int{1, 2}, Window: 33}),
		"has 1 token":         m.Score(ctx, ScoreOptions{Text: []byte("a")}),
		"has 0 tokens":        m.Score(ctx, ScoreOptions{}),
		"UTF-8":               m.Score(ctx, ScoreOptions{Text: []byte("caf\xe9 au lait")}),
		"over the limit":      m.Score(ctx, ScoreOptions{Text: make([]byte, MaxScoreText+1)}),
	} {
		if r.Status != Failed || !strings.Contains(r.Error, phrase) {
			t.Errorf("got %q, want an error about %s", r.Error, phrase)
		}
	}
}

func TestLongPromptIsCutWithAWarning(t *testing.T) {
	m := characterModel(t)
	r := succeeded(t, m.Run(t.Context(), RunOptions{Prompt: strings.Repeat("a", m.facts.Context+1), Tokens: 1}, nil))
	if !notes(r, "prompt-cut") || len(r.Run.InputIDs) != m.facts.Context {
		t.Errorf("%d ids, and %v", len(r.Run.InputIDs), r.Findings)
	}
}

func TestTextScoresTheSameHoweverItWasSaved(t *testing.T) {
	m := characterModel(t)
	for _, saved := range []string{"a b\nc", "a b\r\nc", "\ufeffa b\nc", "\xff\xfea\x00 \x00b\x00\r\x00\n\x00c\x00"} {
		s := succeeded(t, m.Score(t.Context(), ScoreOptions{Text: []byte(saved)})).Score
		if !slices.Equal(s.Pieces, strings.Split("a b\nc", "")) {
			t.Errorf("%q is read as %q", saved, s.Pieces)
		}
	}
}

func TestLossIsHeldAgainstGuessingAndTheRecord(t *testing.T) {
	c := fixture.Load(t, "forward/trained-llama")
	m, learnt := runnable(t, c.Paths()...), c.Forward(t).IDs
	if r := m.Score(t.Context(), ScoreOptions{IDs: learnt}); len(r.Findings) > 0 || r.Score.Guessing != math.Log(24) {
		t.Errorf("on its own text: %v, and guessing gives %v", r.Findings, r.Score.Guessing)
	}
	r := m.Score(t.Context(), ScoreOptions{IDs: fixture.Load(t, "forward/gpt2").Forward(t).IDs})
	if !notes(r, "near-guessing") || !strings.Contains(r.Findings[0].Fix, "rotary") {
		t.Errorf("on random tokens: %v", r.Findings)
	}
	for loss, want := range map[float64]int{2.4: 0, 2.6: 1} {
		if got := m.judge(&Score{Likelihood: Likelihood{Loss: loss}, Guessing: 4, Recorded: new(diag.Number(1))}); len(got) != want {
			t.Errorf("a loss of %v between 1 and 4: %v", loss, got)
		}
	}
	if r := characterModel(t).Score(t.Context(), ScoreOptions{Text: []byte("The ")}); *r.Score.Recorded != *r.Summary.Loss {
		t.Errorf("recorded %v, want %v", *r.Score.Recorded, *r.Summary.Loss)
	}
}

func TestChangeHasItsUncertainty(t *testing.T) {
	for _, c := range []struct {
		rises   []float32
		margin  float64
		verdict string
		most    int
	}{
		// The runs have the means -1, -2 and -3, whose standard error is 1/√3.
		{[]float32{-1, -1, -1, -2, -2, -2, -5, -2, -2}, 4.303 / math.Sqrt(3), "unclear", 7},
		{[]float32{-1, -3, -2, -2, -2, -2, -2, -2, -2}, 0, "better", 2},
		{[]float32{2, 2, 2, 2, 2, 2, 2, 1, 3}, 0, "worse", 9},
		{[]float32{-1, -2}, math.NaN(), "unclear", 2},
	} {
		s := &Score{Base: &Likelihood{Logprobs: c.rises}}
		s.Logprobs = make([]float32, len(c.rises))
		for _, rise := range c.rises {
			s.Base.Loss -= float64(rise) / float64(len(c.rises))
		}
		got := s.change()
		rightMargin := cmp.Equal(float64(got.Margin), c.margin, cmpopts.EquateApprox(0, 1e-9), cmpopts.EquateNaNs())
		if !rightMargin || got.Verdict != c.verdict || got.Tokens[0].Index != c.most {
			t.Errorf("%v: got %+v", c.rises, got)
		}
	}
}

func TestWhatCannotRunSaysWhy(t *testing.T) {
	for name, want := range map[string]string{
		"forward/dora/adapter":                 "lora-no-base",
		"forward/dora/logits.safetensors":      "not-runnable",
		"forward/gpt2/model/model.safetensors": "need-n-head",
	} {
		if m, r := openModel(t, ModelOptions{}, fixture.Path(t, name)); m != nil || r.ErrorCode != want {
			t.Errorf("%s: got %s: %s", name, r.ErrorCode, r.Error)
		}
	}
}

// Scoring merges an update into the weights as they stream by, and generating keeps it apart. So each checks the other.
func TestEveryKindOfAdapterGivesTheSameLoadedAsStreamed(t *testing.T) {
	ids, ran := []int{1, 7, 2, 3, 11, 5}, 0
	for _, c := range slices.Concat(fixture.Glob(t, "merges/*"), fixture.Glob(t, "lora/merge-*")) {
		if len(c.Inputs) > 2 {
			continue
		}
		m, _ := openModel(t, ModelOptions{}, c.Paths()...)
		if m == nil {
			continue
		}
		ran++
		streamed := succeeded(t, m.Score(t.Context(), ScoreOptions{IDs: ids})).Score
		succeeded(t, m.Run(t.Context(), RunOptions{IDs: ids, Tokens: 1}, nil))
		loaded := succeeded(t, m.Score(t.Context(), ScoreOptions{IDs: ids})).Score
		if !cmp.Equal(streamed.Logprobs, loaded.Logprobs, cmpopts.EquateApprox(0, 1e-4)) || streamed.Loss == streamed.Base.Loss {
			t.Errorf("%s: streamed %v, loaded %v, base %v", c.Name, streamed.Logprobs, loaded.Logprobs, streamed.Base.Logprobs)
		}
	}
	if ran < 35 {
		t.Errorf("only %d cases ran", ran)
	}
}

func TestRefusalsToRunDoNotOfferAnExport(t *testing.T) {
	for _, name := range []string{"edges/gpt2-missing-weight", "edges/gpt2-sliding-window"} {
		m, r := openModel(t, ModelOptions{}, fixture.Load(t, name).Paths()...)
		if m != nil {
			r = m.Score(t.Context(), ScoreOptions{IDs: []int{1, 2}})
		}
		if !strings.Contains(r.Error, "use it with the code") || len(r.Questions) > 0 {
			t.Errorf("%s: %q asks %v", name, r.Error, r.Questions)
		}
	}
}
