package core

import (
	"context"
	"errors"
	"slices"
	"time"

	"depickle/core/checkpoint"
	"depickle/core/internal/nn"
	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// RunOptions say what to generate.
type RunOptions struct {
	Prompt string `json:"prompt,omitempty"`
	IDs    []int  `json:"ids,omitempty"` // in place of a prompt; nothing is added to them

	Tokens      int     `json:"tokens"`          // the most new ones
	Temperature float64 `json:"temperature"`     // 0 always takes the likeliest token
	TopK        int     `json:"top_k,omitempty"` // draw only from so many of the likeliest; 0 for all
	Seed        uint64  `json:"seed"`
	// WithBase then generates once more without the adapter, from the same seed.
	WithBase bool `json:"with_base,omitempty"`
}

// DefaultRunOptions returns all but the prompt.
func DefaultRunOptions() RunOptions { return RunOptions{Tokens: 64, Temperature: 0.8} }

const mostTokens = 1 << 20

func (o RunOptions) validate() error {
	const code = "bad-option"
	switch {
	case o.Tokens < 1 || o.Tokens > mostTokens:
		return diag.Errorf(code, "Give a number from 1 to "+human.Int(mostTokens)+".", "the number of tokens cannot be %d", o.Tokens)
	case o.Temperature < 0 || !diag.Number(o.Temperature).Finite():
		return diag.Errorf(code, "Give 0 for the likeliest text, or a number such as 0.8.", "the temperature cannot be %v", o.Temperature)
	case o.TopK < 0:
		return diag.Errorf(code, "Give a number such as 40, or 0 for all tokens.", "top-k cannot be %d", o.TopK)
	}
	return nil
}

// A Generation is what a model wrote.
type Generation struct {
	InputIDs  []int  `json:"input_ids"`
	OutputIDs []int  `json:"output_ids"` // the new ones, with the one that ended the text
	Text      string `json:"text"`       // of the new ones, without that one; empty without a tokenizer
	// Ended is "length", "end-of-text" or "stopped".
	Ended string `json:"ended"`
	// TokensPerSecond counts from the first new token on, so it leaves out loading and the prompt.
	TokensPerSecond float64 `json:"tokens_per_second,omitempty"`

	Base *Generation `json:"base,omitempty"`
}

const (
	endedByLength = "length"
	endedByModel  = "end-of-text"
	endedByUser   = "stopped"
)

// Run generates text, after loading the weights unless an earlier call has. It calls onText, if that is not nil, for each
// new token with the text that it adds. Cancelling the context stops it with the text so far, and leaves the weights loaded.
func (m *Model) Run(ctx context.Context, options RunOptions, onText func(text string, base bool)) *Report {
	return m.job(ctx, "run", func(ctx context.Context, r *Report) error {
		w, err := m.newWriter(r, options)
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
		r.Run, err = w.write(ctx, m.network, func(text string) { onText(text, false) })
		if err == nil && options.WithBase && r.Run.Ended != endedByUser && m.baseReads(r, w.prompt) {
			r.Run.Base, err = w.write(ctx, m.base, func(text string) { onText(text, true) })
		}
		return err
	})
}

// A writer is a request to generate that has passed every check.
type writer struct {
	RunOptions
	prompt    []int
	words     *tokenizer.Tokenizer // or nil
	endTokens []int
}

var promptCut = diag.Template{
	Code: "prompt-cut", Severity: diag.Warning,
	Message: "The prompt has %s tokens, and the model sees only the last %s.",
}

func (m *Model) newWriter(r *Report, options RunOptions) (*writer, error) {
	if err := options.validate(); err != nil {
		return nil, err
	}
	prompt, words, err := m.encode(r, options.Prompt, options.IDs)
	if err != nil {
		return nil, err
	}
	w := &writer{RunOptions: options, prompt: prompt, words: words, endTokens: m.endTokens}
	if words != nil {
		w.endTokens = slices.Concat(w.endTokens, words.EOS)
	}
	switch context := m.facts.Context; {
	case len(prompt) > context:
		r.Findings = append(r.Findings, promptCut.At("", human.Int(len(prompt)), human.Int(context)))
		w.prompt = prompt[len(prompt)-context:]
	case len(prompt) == 0 && words.BOS >= 0 && words.BOS < m.facts.Vocabulary:
		w.prompt = []int{words.BOS}
	case len(prompt) == 0:
		return nil, diag.Errorf("no-prompt", "Give it a few words to go on from.",
			"the prompt is empty, and this model has no token that starts a text")
	}
	return w, m.checkBudget(len(w.prompt), options.Tokens)
}

func (w *writer) write(ctx context.Context, network *nn.Network, onText func(string)) (*Generation, error) {
	g := &Generation{InputIDs: w.prompt, OutputIDs: []int{}, Ended: endedByLength}
	decode, flush := func(int) string { return "" }, func() string { return "" }
	if w.words != nil {
		stream := w.words.Stream(w.prompt)
		decode, flush = stream.Next, stream.Flush
	}
	var text []byte
	var first time.Time
	for id, err := range network.Generate(ctx, w.prompt, w.Tokens, w.sampler()) {
		if errors.Is(err, context.Canceled) {
			g.Ended = endedByUser
			break
		} else if err != nil {
			return nil, err
		}
		if len(g.OutputIDs) == 0 {
			first = time.Now()
		}
		g.TokensPerSecond = perSecond(len(g.OutputIDs), first)
		g.OutputIDs = append(g.OutputIDs, id)
		if slices.Contains(w.endTokens, id) {
			g.Ended = endedByModel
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
	g.Text = string(text) + rest
	return g, nil
}

// sampler never draws the rows that only pad an embedding, since they have no text.
func (w *writer) sampler() func([]float32) int {
	sample := nn.Sampling{Temperature: w.Temperature, TopK: w.TopK, Seed: w.Seed}.Sampler(w.prompt)
	if len(w.IDs) > 0 || w.Temperature == 0 {
		return sample
	}
	return func(logits []float32) int { return sample(logits[:min(len(logits), w.words.Size())]) }
}

// perSecond is 0 if the clock has not moved, which a browser's need not.
func perSecond(count int, since time.Time) float64 {
	if elapsed := time.Since(since); elapsed > 0 {
		return float64(count) / elapsed.Seconds()
	}
	return 0
}

// endTokens returns the eos_token_id of the first config that has one.
func endTokens(configs ...checkpoint.Node) (ids []int) {
	for _, config := range configs {
		stated := config.Get("eos_token_id")
		list, _ := tree.Ints(stated)
		if id, ok := stated.Int(); ok {
			list = []int64{id}
		}
		for _, id := range list {
			ids = append(ids, int(id))
		}
		if len(ids) > 0 {
			break
		}
	}
	return ids
}

// PrepareGPT2Tokenizer does ahead of time what the first job that needs GPT-2's built-in tokenizer would wait for.
func PrepareGPT2Tokenizer() { tokenizer.PrepareGPT2() }
