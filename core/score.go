package core

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"depickle/core/internal/nn"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tokenizer"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// ScoreOptions say what to score.
type ScoreOptions struct {
	// Text is as a file holds it: UTF-8, or what its byte order mark says. Of conversations in JSON, the assistant's turns are scored.
	Text []byte `json:"text,omitempty"`
	IDs  []int  `json:"ids,omitempty"` // in place of a text; nothing is added to them
	// Like is another model's score, whose tokens are taken in place of a text. It is for a model that has no tokenizer.
	Like *Score `json:"-"`
	// Window is how many tokens the model sees at once. The default is in [ModelFacts].
	Window int   `json:"window,omitempty"`
	Pool   *Pool `json:"-"`
}

// MaxScoreText is the most bytes of a text that can be scored.
const MaxScoreText = 8 << 20

// A Likelihood says how well one model predicts a text.
type Likelihood struct {
	Tokens     int         `json:"tokens"` // of a text all, though nothing predicts the first; of conversations the assistant's
	Loss       float64     `json:"loss"`   // minus the mean of Logprobs
	Perplexity diag.Number `json:"perplexity"`
	// Logprobs[i] is the natural log of the probability of the token at [Score.Place](i). Its negative is that token's surprise.
	Logprobs []float32 `json:"logprobs"`
}

// A Score is a model's likelihood of a text, and what to hold it against.
type Score struct {
	Likelihood
	Summary string   `json:"summary"`
	IDs     []int    `json:"ids"`
	Pieces  []string `json:"pieces,omitempty"` // the text of each token, if there is a tokenizer

	// Conversations counts those that were scored. Then IDs has one after another, and Scored the places of the assistant's tokens.
	Conversations int   `json:"conversations,omitempty"`
	Scored        []int `json:"scored,omitempty"`

	Guessing float64      `json:"guessing"`           // the loss of giving every token the same chance
	Recorded *diag.Number `json:"recorded,omitempty"` // the loss that the checkpoint holds

	Window          int     `json:"window"`
	Rule            string  `json:"rule"` // how the text went into windows
	TokensPerSecond float64 `json:"tokens_per_second,omitempty"`

	Base   *Likelihood `json:"base,omitempty"` // without the adapter
	Change *Change     `json:"change,omitempty"`

	texts     []nn.Text
	tokenizer *tokenizer.Tokenizer // or nil
}

// Place returns where in IDs and Pieces the token of Logprobs[i] is.
func (s *Score) Place(i int) int {
	if s.Conversations > 0 {
		return s.Scored[i]
	}
	return i + 1
}

// Score measures how well the model predicts a text, and its base too if it has an adapter.
// It loads no weights, so its memory does not grow with the model.
func (m *Model) Score(ctx context.Context, options ScoreOptions) *Report {
	return m.job(ctx, "score", func(ctx context.Context, r *Report) error {
		if !options.Pool.Leads() {
			return m.helpToScore(ctx, options.Pool)
		}
		s, err := m.newScore(ctx, r, options)
		if err != nil {
			return err
		}
		if err := m.check(ctx); err != nil {
			return err
		}
		withBase, work := m.baseReads(r, s.IDs), m.network.ScoringWork(s.Window, s.texts...)
		if withBase {
			work += m.base.ScoringWork(s.Window, s.texts...)
		}
		if _, err := tensor.Broadcast(ctx, options.Pool, scoring{s.Window, s.texts, withBase}); err != nil {
			return err
		}
		tensor.StartStage(ctx, "Scoring", work)
		start := time.Now()
		if err := s.measure(ctx, options.Pool, m.network, &s.Likelihood); err != nil {
			return err
		}
		s.TokensPerSecond = perSecond(len(s.IDs), start)
		if s.tokenizer != nil {
			s.Pieces = s.tokenizer.Pieces(s.IDs)
		}
		if withBase {
			s.Base = new(Likelihood)
			if err := s.measure(ctx, options.Pool, m.base, s.Base); err != nil {
				return err
			}
			s.Change = s.change()
		}
		s.Summary = s.summary()
		r.Score, r.Findings = s, append(r.Findings, m.judge(s)...)
		return nil
	})
}

// scoring is what the leader of a pool tells its helpers, which then need no tokenizer.
type scoring struct {
	Window   int
	Texts    []nn.Text
	WithBase bool
}

func (m *Model) helpToScore(ctx context.Context, pool *Pool) error {
	s, err := tensor.Broadcast(ctx, pool, scoring{})
	if err == nil {
		_, err = m.network.ScoreWith(ctx, pool, s.Window, s.Texts...)
	}
	if err == nil && s.WithBase {
		_, err = m.base.ScoreWith(ctx, pool, s.Window, s.Texts...)
	}
	return err
}

func (m *Model) newScore(ctx context.Context, r *Report, options ScoreOptions) (*Score, error) {
	s := &Score{Guessing: math.Log(float64(m.facts.Vocabulary)), Window: cmp.Or(options.Window, m.facts.Window)}
	if s.Window < 1 || s.Window > m.facts.Context {
		return nil, diag.Errorf("bad-option", "Give a number from 1 to the model's context of "+human.Int(m.facts.Context)+".",
			"the window cannot be %d tokens", s.Window)
	}
	text, err := decodeText(options.Text)
	switch like := options.Like; {
	case err != nil:
	case like != nil:
		s.IDs, s.Conversations, s.Scored, s.texts, s.tokenizer = like.IDs, like.Conversations, like.Scored, like.texts, like.tokenizer
	case tokenizer.HoldsConversations(text):
		err = m.takeConversations(ctx, r, s, text)
	default:
		err = m.takeText(ctx, r, s, text, options.IDs)
	}
	if err := cmp.Or(err, m.checkIDs(s.IDs)); err != nil {
		return nil, err
	}
	longest := len(slices.MaxFunc(s.texts, func(a, b nn.Text) int { return len(a.IDs) - len(b.IDs) }).IDs)
	if options.Window == 0 && s.Conversations > 0 { // In training, a turn saw all those before it.
		s.Window = max(s.Window, m.network.WindowUpTo(longest))
	}
	if need := m.network.ActivationBytes(min(s.Window, len(s.IDs))); options.Window != 0 && need > m.facts.Budget {
		return nil, diag.Errorf("too-large", "Give a smaller window.",
			"a window of %s tokens needs %s of memory, and the budget is %s", human.Int(s.Window), human.Bytes(need), human.Bytes(m.facts.Budget))
	}
	s.Rule = s.windowRule(longest)
	if m.recorded != nil && m.recorded.Finite() {
		s.Recorded = m.recorded
	}
	return s, nil
}

// recordsOfJSON is how a data set starts.
var recordsOfJSON = regexp.MustCompile(`^\s*(\[\s*)?\{\s*"[^"]*"\s*:`)

func (m *Model) takeText(ctx context.Context, r *Report, s *Score, text string, given []int) error {
	ids, t, err := m.encode(ctx, r, text, given)
	if err != nil {
		return err
	}
	if len(ids) < 2 {
		return diag.Errorf("text-too-short", "Give a longer one.",
			"the text has %s, and it takes two to predict one from the other", human.Count(len(ids), "token"))
	}
	s.IDs, s.texts, s.tokenizer = ids, []nn.Text{{IDs: ids}}, t
	const fix = `To score a model's answers, give records with "messages".`
	if recordsOfJSON.MatchString(text) {
		r.Findings = append(r.Findings, diag.Warnf("json-as-text", fix,
			"This JSON holds no conversations, so it is scored as a text, with its keys and brackets."))
	} else if text != "" && t.Template != nil {
		r.Findings = append(r.Findings, diag.Infof("chat-template", fix, "This model has a chat template, which a plain text does not go through."))
	}
	return nil
}

func (m *Model) takeConversations(ctx context.Context, r *Report, s *Score, text string) error {
	conversations, err := tokenizer.ReadConversations(text)
	if err != nil {
		return err
	}
	t, err := m.needTokenizer(r)
	if err != nil {
		return err
	}
	s.tokenizer = t
	var unanswered []string
	for _, c := range conversations {
		all, err := t.AssistantTurns(ctx, c)
		if err != nil {
			return err
		}
		scored := len(s.Scored)
		for _, turns := range all {
			for i, isAssistants := range turns.Assistant {
				if isAssistants {
					s.Scored = append(s.Scored, len(s.IDs)+i)
				}
			}
			s.IDs = append(s.IDs, turns.IDs...)
			s.texts = append(s.texts, nn.Text{IDs: turns.IDs, Scored: turns.Assistant})
		}
		if len(s.IDs) > MaxScoreText {
			return diag.Errorf("text-too-long", "Score a part of them.", "the conversations make more than %s tokens", human.Int(MaxScoreText))
		}
		if len(s.Scored) == scored {
			unanswered = append(unanswered, strconv.Itoa(c.Line))
		}
	}
	if s.Conversations = len(conversations) - len(unanswered); s.Conversations == 0 {
		return diag.Errorf("text-too-short", "Give conversations with the assistant's answers.", "the assistant answers in none of these conversations")
	}
	if len(unanswered) > 0 {
		r.Findings = append(r.Findings, diag.Warnf("no-assistant-turn", "",
			"Left out, because the assistant does not answer: %s (line %s).", human.Count(len(unanswered), "conversation"), human.List(unanswered, 8)))
	}
	return nil
}

var errNotText = diag.Errorf("not-text", "Save it as plain text in UTF-8.", "this is not text in UTF-8")

// decodeText ends lines as Python does when it reads a text file, which is how training data gets to a model.
func decodeText(data []byte) (string, error) {
	if len(data) > MaxScoreText {
		return "", diag.Errorf("text-too-long", "Score a part of it.", "the text is over the limit of %s", human.Bytes(MaxScoreText))
	}
	text, err := source.Bytes("", data).Text()
	if err != nil || !utf8.Valid(text) || slices.Contains(text, 0) {
		return "", errNotText
	}
	return strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(string(text)), nil
}

func (s *Score) windowRule(longest int) string {
	const overlap = "that overlap by half. Each token is scored once, and past the first window it follows at least half a window of others."
	switch fits := longest <= s.Window+1; {
	case s.Conversations > 0 && fits:
		return "Each turn of the assistant is scored with its end token, after all turns before it."
	case s.Conversations > 0:
		return fmt.Sprintf("Only the assistant's turns are scored. A long conversation goes in windows of %s %s", human.Count(s.Window, "token"), overlap)
	case fits:
		return "The text fits one window, so each token is scored after all those before it."
	}
	return fmt.Sprintf("The text goes in %s windows of %s %s", human.Int(nn.Passes(s.Window, s.texts...)), human.Count(s.Window, "token"), overlap)
}

func (s *Score) measure(ctx context.Context, pool *Pool, network *nn.Network, l *Likelihood) (err error) {
	if l.Logprobs, err = network.ScoreWith(ctx, pool, s.Window, s.texts...); err != nil {
		return err
	}
	for _, logprob := range l.Logprobs {
		l.Loss -= float64(logprob) / float64(len(l.Logprobs))
	}
	l.Tokens, l.Perplexity = cmp.Or(len(s.Scored), len(s.IDs)), diag.Number(math.Exp(l.Loss))
	return nil
}

func (s *Score) summary() string {
	over := human.Count(s.Tokens, "token")
	if s.Conversations > 0 {
		over += " of the assistant in " + human.Count(s.Conversations, "conversation")
	}
	summary := fmt.Sprintf("The loss is %.3f over %s. Guessing would give %.3f", s.Loss, over, s.Guessing)
	if s.Recorded != nil {
		summary += fmt.Sprintf(", and the checkpoint recorded %.3f", float64(*s.Recorded))
	}
	return summary + "."
}

// judge notes a loss within a tenth of guessing, or one that has lost half of what training recorded as gained.
func (m *Model) judge(s *Score) []diag.Diagnostic {
	const near = 0.9
	trained := s.Recorded != nil && float64(*s.Recorded) < near*s.Guessing
	switch {
	case s.Loss > near*s.Guessing:
		return []diag.Diagnostic{diag.Warnf("near-guessing", m.likelyCauses(trained),
			"The model predicts this text hardly better than guessing, if at all: its loss is %.2f, and guessing gives %.2f.",
			s.Loss, s.Guessing).By(diag.Heuristic)}
	case trained && s.Loss > (float64(*s.Recorded)+s.Guessing)/2:
		return []diag.Diagnostic{diag.Infof("above-recorded", m.likelyCauses(trained),
			"The loss of %.2f is much nearer to guessing than the %.2f that the checkpoint recorded.", s.Loss, float64(*s.Recorded)).By(diag.Heuristic)}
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

// A Change is what an adapter does to the loss on one text.
type Change struct {
	Loss float64 `json:"loss"` // the adapted model's less the base's, so below 0 is better
	// Margin is half the width of a 95% confidence interval around Loss, for more text of the same kind. It is NaN for too short a text.
	Margin diag.Number `json:"margin"`
	// Verdict is "better", "worse", or "unclear" if the interval holds 0.
	Verdict string `json:"verdict"`
	Summary string `json:"summary"`
	// Tokens are those whose surprise changed most, either way, the largest change first.
	Tokens []ChangedToken `json:"tokens"`
}

// A ChangedToken is one token's log-probability without the adapter and with it.
type ChangedToken struct {
	Index   int     `json:"index"` // in the score's IDs and Pieces
	Text    string  `json:"text"`
	Base    float32 `json:"base"`
	Adapted float32 `json:"adapted"`
}

func (s *Score) change() *Change {
	rises := make([]float64, len(s.Logprobs))
	for i, logprob := range s.Logprobs {
		rises[i] = float64(s.Base.Logprobs[i] - logprob)
	}
	c := &Change{Loss: s.Loss - s.Base.Loss, Margin: diag.Number(marginOfMean(rises)), Verdict: "unclear", Tokens: s.mostChanged(rises)}
	direction, verdict := "lowers", "better"
	if c.Loss > 0 {
		direction, verdict = "raises", "worse"
	}
	change := fmt.Sprintf("%s the loss from %.3f to %.3f", direction, s.Base.Loss, s.Loss)
	by := fmt.Sprintf(", by %.3f ± %.3f", math.Abs(c.Loss), float64(c.Margin))
	switch {
	case len(c.Tokens) == 0:
		c.Summary = "The adapter changes nothing on this text."
	case !c.Margin.Finite():
		c.Summary = "Too little text to tell: the adapter " + change + ", which could be chance."
	case math.Abs(c.Loss) <= float64(c.Margin):
		c.Summary = "No clear difference: the adapter " + change + by + ", which could be chance. A longer text would tell."
	default:
		c.Summary, c.Verdict = "The model is "+verdict+" with the adapter, which "+change+by+".", verdict
	}
	return c
}

func (s *Score) mostChanged(rises []float64) []ChangedToken {
	const shown = 10
	var order []int
	for i, rise := range rises {
		if rise != 0 {
			order = append(order, i)
		}
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(math.Abs(rises[b]), math.Abs(rises[a])) })
	tokens := []ChangedToken{}
	for _, i := range order[:min(len(order), shown)] {
		token := ChangedToken{Index: s.Place(i), Base: s.Base.Logprobs[i], Adapted: s.Logprobs[i]}
		if s.Pieces != nil {
			token.Text = s.Pieces[token.Index]
		}
		tokens = append(tokens, token)
	}
	return tokens
}

// studentT holds the 97.5th percentile of Student's t, by degrees of freedom from 2 on.
var studentT = []float64{
	4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
	2.201, 2.179, 2.160, 2.145, 2.131, 2.120, 2.110, 2.101, 2.093,
}

// marginOfMean uses batch means. Neighbouring tokens rise and fall together, so it takes √n runs of them, at most 20, as the samples.
func marginOfMean(values []float64) float64 {
	runs := min(int(math.Sqrt(float64(len(values)))), len(studentT)+2)
	if runs < 3 {
		return math.NaN()
	}
	whole, squares := mean(values), 0.0
	for i := range runs {
		deviation := mean(values[i*len(values)/runs:(i+1)*len(values)/runs]) - whole
		squares += deviation * deviation
	}
	return studentT[runs-3] * math.Sqrt(squares/float64(runs*(runs-1)))
}

func mean(values []float64) (sum float64) {
	for _, v := range values {
		sum += v
	}
	return sum / float64(len(values))
}
