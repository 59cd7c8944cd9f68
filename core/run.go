package core

import (
	"context"
	"errors"
	"slices"
	"time"
	"unicode/utf8"

	"depickle/core/internal/nn"
	"depickle/core/internal/tokenizer"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Generation is what a model wrote.
type Generation struct {
	InputIDs  []int  `json:"input_ids"`
	OutputIDs []int  `json:"output_ids"` // the new ones, with the one that ended the text
	Text      string `json:"text"`       // of the new ones, without that one; empty without a tokenizer
	// Ended is "length", "end-of-text" or "stopped".
	Ended string `json:"ended"`
	// TokensPerSecond counts from the first new token on, so it leaves out loading and the prompt.
	TokensPerSecond float64 `json:"tokens_per_second,omitempty"`

	Messages []Message `json:"messages,omitempty"`      // the conversation that Text answers
	Cached   int       `json:"cached_tokens,omitempty"` // how many of InputIDs were kept from the turn before
	Sampling Sampling  `json:"sampling"`

	Base *Generation `json:"base,omitempty"`
}

const (
	endedByLength = "length"
	endedByModel  = "end-of-text"
	endedByUser   = "stopped"
)

// Run generates text, after loading the weights unless an earlier call has. It calls onText, if that is not nil, for each
// new token with the text that it adds. Cancelling the context stops it with the text so far, and leaves the weights loaded.
// A conversation's next turn computes only the tokens that are new.
func (m *Model) Run(ctx context.Context, options RunOptions, onText func(text string, base bool)) *Report {
	return m.job(ctx, "run", func(ctx context.Context, r *Report) error {
		g, err := m.newGenerator(ctx, r, options)
		if err != nil {
			return err
		}
		if err := m.check(ctx); err != nil {
			return err
		}
		if err := m.store.Load(ctx); err != nil {
			return err
		}
		if onText == nil {
			onText = func(string, bool) {}
		}
		r.Run, err = g.generate(ctx, m.network, func(text string) { onText(text, false) })
		if err == nil && options.WithBase && r.Run.Ended != endedByUser && m.baseReads(r, g.prompt) {
			r.Run.Base, err = g.generate(ctx, m.base, func(text string) { onText(text, true) })
		}
		return err
	})
}

// A generator is a request that has passed every check.
type generator struct {
	options   RunOptions
	sampling  Sampling
	prompt    []int
	tokenizer *tokenizer.Tokenizer // or nil
	endTokens []int
}

func (m *Model) newGenerator(ctx context.Context, r *Report, options RunOptions) (*generator, error) {
	isChat := len(options.Messages) > 0
	sampling, err := options.over(m.generation.sampling(isChat))
	if err != nil {
		return nil, err
	}
	g := &generator{options: options, sampling: sampling, endTokens: m.generation.endTokens}
	if isChat {
		g.prompt, g.tokenizer, err = m.chatPrompt(ctx, r, options)
	} else {
		g.prompt, g.tokenizer, err = m.encode(ctx, r, options.Prompt, options.IDs)
	}
	if err != nil {
		return nil, err
	}
	if g.tokenizer != nil {
		g.endTokens = slices.Concat(g.endTokens, g.tokenizer.EOS)
	}
	r.Findings = append(r.Findings, m.generation.notApplied()...)
	if options.Prompt != "" && g.tokenizer.Template != nil && !inPage {
		r.Findings = append(r.Findings, diag.Infof("chat-template", "To talk to it, give a message instead (--message).",
			"This model has a chat template, which a prompt does not go through."))
	}

	if options.WithBase && m.base == nil && !inPage {
		r.Findings = append(r.Findings, diag.Warnf("no-adapter", "Give the base and its adapter.",
			"There is no adapter to leave out, so the text is generated only once."))
	}

	switch context := m.facts.Context; {
	case len(g.prompt) > context:
		r.Findings = append(r.Findings, diag.Warnf("prompt-cut", "",
			"The prompt has %s tokens, and the model sees only the last %s.", human.Int(len(g.prompt)), human.Int(context)))
		g.prompt = g.prompt[len(g.prompt)-context:]
	case len(g.prompt) == 0 && g.tokenizer.BOS >= 0 && g.tokenizer.BOS < m.facts.Vocabulary:
		g.prompt = []int{g.tokenizer.BOS}
	case len(g.prompt) == 0:
		return nil, diag.Errorf("no-prompt", "Give it a few words to go on from.",
			"the prompt is empty, and this model has no token that starts a text")
	}
	return g, m.checkBudget(len(g.prompt), options.Tokens, options.WithBase)
}

// chatPrompt renders a conversation. If that leaves the answer too little of the context, the oldest turns go, but not the system prompt.
func (m *Model) chatPrompt(ctx context.Context, r *Report, options RunOptions) ([]int, *tokenizer.Tokenizer, error) {
	if options.Prompt != "" || len(options.IDs) > 0 {
		return nil, nil, diag.Errorf("bad-option", "Give only one of them.", "there is both a conversation and a prompt")
	}
	if slices.ContainsFunc(options.Messages, func(m Message) bool { return !utf8.ValidString(m.Content) }) {
		return nil, nil, errNotText
	}
	t, err := m.needTokenizer(r)
	if err != nil {
		return nil, nil, err
	}
	messages, room := options.Messages, m.facts.Context-min(options.Tokens, m.facts.Context/4)
	for {
		ids, err := t.ChatPrompt(ctx, messages)
		if err != nil {
			return nil, nil, err
		}
		if shorter := withoutOldestTurn(messages); len(ids) > room && shorter != nil {
			messages = shorter
			continue
		}
		if len(messages) < len(options.Messages) {
			r.Findings = append(r.Findings, diag.Infof("turns-dropped", "",
				"The model sees %s tokens at once, so it no longer sees the start of this conversation.", human.Int(m.facts.Context)))
		}
		return ids, t, m.checkIDs(ids)
	}
}

// withoutOldestTurn leaves out the user's first message and what answers it. It returns nil if that is the only one.
func withoutOldestTurn(messages []Message) []Message {
	isUsers := func(m Message) bool { return m.Role == RoleUser }
	first := slices.IndexFunc(messages, isUsers)
	next := slices.IndexFunc(messages[first+1:], isUsers)
	if next < 0 {
		return nil
	}
	return slices.Concat(messages[:first], messages[first+1+next:])
}

func (g *generator) generate(ctx context.Context, network *nn.Network, onText func(string)) (*Generation, error) {
	out := &Generation{
		InputIDs: g.prompt, OutputIDs: []int{}, Ended: endedByLength,
		Messages: g.options.Messages, Cached: network.Cached(g.prompt), Sampling: g.sampling,
	}
	decode, flush := g.decoder()
	var text []byte
	var first time.Time
	for id, err := range network.Generate(ctx, g.prompt, g.options.Tokens, g.sampler()) {
		if errors.Is(err, context.Canceled) {
			out.Ended = endedByUser
			break
		} else if err != nil {
			return nil, err
		}
		if len(out.OutputIDs) == 0 {
			first = time.Now()
		}
		out.TokensPerSecond = perSecond(len(out.OutputIDs), first)
		out.OutputIDs = append(out.OutputIDs, id)
		if slices.Contains(g.endTokens, id) {
			out.Ended = endedByModel
			break
		}
		piece := decode(id)
		text = append(text, piece...)
		onText(piece)
	}
	rest := flush()
	if rest != "" {
		onText(rest)
	}
	out.Text = string(text) + rest
	return out, nil
}

// decoder goes on from a prompt, but starts an answer as a text of its own.
func (g *generator) decoder() (next func(id int) string, flush func() string) {
	if g.tokenizer == nil {
		return func(int) string { return "" }, func() string { return "" }
	}
	before := g.prompt
	if len(g.options.Messages) > 0 {
		before = nil
	}
	stream := g.tokenizer.Stream(before)
	return stream.Next, stream.Flush
}

// sampler never draws the rows that only pad an embedding, since they have no text.
func (g *generator) sampler() func([]float32) int {
	sample := g.sampling.Sampler(g.prompt)
	if len(g.options.IDs) > 0 || g.sampling.Temperature == 0 {
		return sample
	}
	return func(logits []float32) int { return sample(logits[:min(len(logits), g.tokenizer.Size())]) }
}

// perSecond is 0 if the clock has not moved, which a browser's need not.
func perSecond(count int, since time.Time) float64 {
	if elapsed := time.Since(since); elapsed > 0 {
		return float64(count) / elapsed.Seconds()
	}
	return 0
}

// PrepareGPT2Tokenizer does ahead of time what the first job that needs GPT-2's built-in tokenizer would wait for.
func PrepareGPT2Tokenizer() { tokenizer.PrepareGPT2() }
