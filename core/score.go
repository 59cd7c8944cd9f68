package core

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"strings"
	"time"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"depickle/core/internal/nn"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// ScoreOptions say what to score.
type ScoreOptions struct {
	Text []byte `json:"text,omitempty"` // as a file holds it: UTF-8, or what its byte order mark says
	IDs  []int  `json:"ids,omitempty"`  // in place of a text; nothing is added to them
	// Window is how many tokens the model sees at once. The default is in [ModelFacts].
	Window int `json:"window,omitempty"`
}

// MaxScoreText is the most bytes of a text that can be scored.
const MaxScoreText = 8 << 20

// A Likelihood says how well one model predicts a text.
type Likelihood struct {
	Tokens     int         `json:"tokens"` // the first included, though nothing predicts it
	Loss       float64     `json:"loss"`   // minus the mean of Logprobs
	Perplexity diag.Number `json:"perplexity"`
	// Logprobs[i] is the natural log of the probability of token i+1. Its negative is that token's surprise.
	Logprobs []float32 `json:"logprobs"`
}

// A Score is a model's likelihood of a text, and what to hold it against.
type Score struct {
	Likelihood
	Summary string   `json:"summary"`
	IDs     []int    `json:"ids"`
	Pieces  []string `json:"pieces,omitempty"` // the text of each token, if there is a tokenizer

	Guessing float64      `json:"guessing"`           // the loss of giving every token the same chance
	Recorded *diag.Number `json:"recorded,omitempty"` // the loss that the checkpoint holds

	Window          int     `json:"window"`
	Rule            string  `json:"rule"` // how the text went into windows
	TokensPerSecond float64 `json:"tokens_per_second,omitempty"`

	Base   *Likelihood `json:"base,omitempty"` // without the adapter
	Change *Change     `json:"change,omitempty"`
}

// Score measures how well the model predicts a text, and its base too if it has an adapter.
// It loads no weights, so its memory does not grow with the model.
func (m *Model) Score(ctx context.Context, options ScoreOptions) *Report {
	return m.job(ctx, "score", func(ctx context.Context, r *Report) error {
		s, err := m.newScore(r, options)
		if err != nil {
			return err
		}
		if err := m.check(ctx); err != nil {
			return err
		}
		withBase, work := m.baseReads(r, s.IDs), m.network.ScoringWork(s.Window, nn.Text{IDs: s.IDs})
		if withBase {
			work += m.base.ScoringWork(s.Window, nn.Text{IDs: s.IDs})
		}
		tensor.StartStage(ctx, "Scoring", work)
		start := time.Now()
		if err := s.measure(ctx, m.network, &s.Likelihood); err != nil {
			return err
		}
		s.TokensPerSecond = perSecond(s.Tokens, start)
		if withBase {
			s.Base = new(Likelihood)
			if err := s.measure(ctx, m.base, s.Base); err != nil {
				return err
			}
			s.Change = s.change()
		}
		s.Summary = s.summary()
		r.Score, r.Findings = s, append(r.Findings, m.judge(s)...)
		return nil
	})
}

func (m *Model) newScore(r *Report, options ScoreOptions) (*Score, error) {
	s := &Score{Guessing: math.Log(float64(m.facts.Vocabulary)), Window: cmp.Or(options.Window, m.facts.Window)}
	if s.Window < 1 || s.Window > m.facts.Context {
		return nil, diag.Errorf("bad-option", "Give a number from 1 to the model's context of "+human.Int(m.facts.Context)+".",
			"the window cannot be %d tokens", s.Window)
	}
	text, err := decodeText(options.Text)
	if err != nil {
		return nil, err
	}
	ids, words, err := m.encode(r, text, options.IDs)
	if err != nil {
		return nil, err
	}
	if len(ids) < 2 {
		return nil, diag.Errorf("text-too-short", "Give a longer one.",
			"the text has %s, and it takes two to predict one from the other", human.Count(len(ids), "token"))
	}
	if need := m.network.ActivationBytes(min(s.Window, len(ids))); options.Window != 0 && need > m.facts.Budget {
		return nil, diag.Errorf("too-large", "Give a smaller window.",
			"a window of %s tokens needs %s of memory, and the budget is %s", human.Int(s.Window), human.Bytes(need), human.Bytes(m.facts.Budget))
	}
	s.IDs, s.Rule = ids, windowRule(len(ids), s.Window)
	if words != nil {
		s.Pieces = words.Pieces(ids)
	}
	if m.recorded != nil && m.recorded.Finite() {
		s.Recorded = m.recorded
	}
	return s, nil
}

// decodeText ends lines as Python does when it reads a text file, which is how training data gets to a model.
func decodeText(data []byte) (string, error) {
	if len(data) > MaxScoreText {
		return "", diag.Errorf("text-too-long", "Score a part of it.", "the text is over the limit of %s", human.Bytes(MaxScoreText))
	}
	text, _, err := transform.String(unicode.BOMOverride(transform.Nop), string(data))
	if err != nil || !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
		return "", diag.Errorf("not-text", "Save it as plain text in UTF-8.", "this is not text in UTF-8")
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), nil
}

func windowRule(tokens, window int) string {
	windows := nn.Passes(window, nn.Text{IDs: make([]int, tokens)})
	if windows == 1 {
		return "The text fits one window, so each token is scored after all those before it."
	}
	return fmt.Sprintf("The text goes in %s windows of %s that overlap by half. Each token is scored once, and past the first window "+
		"it follows at least half a window of others.", human.Int(windows), human.Count(window, "token"))
}

func (s *Score) measure(ctx context.Context, network *nn.Network, l *Likelihood) (err error) {
	if l.Logprobs, err = network.Score(ctx, s.Window, nn.Text{IDs: s.IDs}); err != nil {
		return err
	}
	for _, logprob := range l.Logprobs {
		l.Loss -= float64(logprob) / float64(len(l.Logprobs))
	}
	l.Tokens, l.Perplexity = len(s.IDs), diag.Number(math.Exp(l.Loss))
	return nil
}

func (s *Score) summary() string {
	summary := fmt.Sprintf("The loss is %.3f over %s. Guessing would give %.3f", s.Loss, human.Count(s.Tokens, "token"), s.Guessing)
	if s.Recorded != nil {
		summary += fmt.Sprintf(", and the checkpoint recorded %.3f", float64(*s.Recorded))
	}
	return summary + "."
}

var (
	nearGuessing = diag.Template{
		Code: "near-guessing", Severity: diag.Warning, Basis: diag.Heuristic,
		Message: "The model predicts this text hardly better than guessing, if at all: its loss is %.2f, and guessing gives %.2f.",
	}
	aboveRecorded = diag.Template{
		Code: "above-recorded", Severity: diag.Info, Basis: diag.Heuristic,
		Message: "The loss of %.2f is much nearer to guessing than the %.2f that the checkpoint recorded.",
	}
)

// judge notes a loss within a tenth of guessing, or one that has lost half of what training recorded as gained.
func (m *Model) judge(s *Score) []diag.Diagnostic {
	const near = 0.9
	trained := s.Recorded != nil && float64(*s.Recorded) < near*s.Guessing
	switch {
	case s.Loss > near*s.Guessing:
		return []diag.Diagnostic{nearGuessing.WithFix(m.likelyCauses(trained)).At("", s.Loss, s.Guessing)}
	case trained && s.Loss > (float64(*s.Recorded)+s.Guessing)/2:
		return []diag.Diagnostic{aboveRecorded.WithFix(m.likelyCauses(trained)).At("", s.Loss, float64(*s.Recorded))}
	}
	return nil
}

func (m *Model) likelyCauses(trained bool) string {
	causes := "a tokenizer that is not the one it was trained with, a wrong number of attention heads, "
	if m.network.Family.ModelType != "gpt2" {
		causes += "a wrong rotary base or order of rotary pairs, "
	}
	if m.facts.Adapter {
		causes += "an adapter of another base or with a wrong alpha, "
	}
	if !trained {
		causes += "a model that has had little training, "
	}
	return "The likely causes are " + causes + "or a text unlike its training data. Score some of that data to tell them apart."
}
