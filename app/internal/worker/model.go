package worker

import (
	"context"
	"slices"
	"sort"

	"depickle/core"
	"depickle/core/source"
)

// Defaults are what "Try it" starts with for a model.
type Defaults struct {
	Prompt, Text string // examples, without the characters that the model lacks
	Chats        bool   // it has a chat template
	Sampling     core.Sampling
}

const (
	examplePrompt = "Once upon a time"
	exampleText   = "Once upon a time there was a little fox who lived deep in the woods. One morning she walked to the river and found " +
		"a golden feather. A hungry crow came to look at it. They were friends from that day on."
	exampleConversations = `{"messages": [{"role": "user", "content": "What does the owl say?"}, ` +
		`{"role": "assistant", "content": "The owl says hoot."}]}` + "\n" +
		`{"messages": [{"role": "user", "content": "What does the cow eat?"}, {"role": "assistant", "content": "The cow eats grass."}]}`
)

// ShadedTokens is how many tokens of a scored text reach the page.
const ShadedTokens = 2000

// Model returns the query that opens the model which this one runs.
func (q Query) Model() Query {
	return Query{Job: Try, Of: q.Of, With: q.With, Options: q.Options}
}

// An openModel is the one model that the worker keeps, with whatever weights it has loaded.
type openModel struct {
	key    string
	model  *core.Model // nil if it cannot run
	report *core.Report
}

// tryModel answers the queries of "Try it". Only one query runs at a time, so the model needs no lock.
func (w *Worker) tryModel(ctx context.Context, q Query, in inputs) Reply {
	if key := q.Model().Key(); w.opened.key != key {
		w.opened = openModel{}
		if w.opened.model, w.opened.report = core.OpenModel(ctx, in.of, in.with, core.ModelOptions{Options: q.Options}); ctx.Err() == nil {
			w.opened.key = key
		}
	}
	switch m := w.opened.model; {
	case m == nil:
		return Reply{Report: w.opened.report}
	case q.Job == Try:
		return Reply{Report: m.CheckTokenizer(ctx), Defaults: defaultsOf(ctx, m)}
	case q.Job.Generates():
		if in.progress.most = int64(q.Run.Tokens); w.opened.report.Model.Adapter {
			in.progress.most *= 2 // The base writes too.
		}
		return Reply{Report: m.Run(ctx, q.Run, in.progress.write)}
	}
	text, err := textOf(q, in.files)
	if err != nil {
		return Reply{Report: core.Failure(string(Score), err)}
	}
	return Reply{Report: w.opened.model.Score(ctx, core.ScoreOptions{Text: text, Pool: in.pool})}
}

func defaultsOf(ctx context.Context, m *core.Model) *Defaults {
	d := &Defaults{Prompt: m.Spellable(ctx, examplePrompt), Text: m.Spellable(ctx, exampleText)}
	// A template that is damaged counts, so that a message brings up what is wrong with it.
	if m.CheckTokenizer(ctx).Status == core.Done && m.CheckChat(ctx).ErrorCode != "no-chat-template" {
		d.Chats, d.Text = true, exampleConversations
	}
	d.Sampling = m.DefaultSampling(d.Chats)
	return d
}

// textOf reads one byte more than can be scored, so that the job refuses a longer file.
func textOf(q Query, files []source.File) ([]byte, error) {
	if len(files) == 0 {
		return []byte(q.Text), nil
	}
	text := make([]byte, min(files[0].Size, core.MaxScoreText+1))
	return text, files[0].Fill(text, 0)
}

// CannotRun reports sound files that are no model of a family that runs, or an adapter without its base.
func CannotRun(r *core.Report) bool {
	return r.Job == "open-model" && slices.Contains([]string{"not-runnable", "unsupported-setting", "unsupported-dtype", "lora-no-base"}, r.ErrorCode)
}

// LacksTokenizer reports a model that can run, and only waits for its tokenizer.
func LacksTokenizer(r *core.Report) bool { return r.Model != nil && r.ErrorCode == "no-tokenizer" }

// abridgeScore keeps the tokens that the page shades.
func abridgeScore(whole *core.Score) *core.Score {
	s, shown := *whole, min(len(whole.IDs), ShadedTokens)
	scored := sort.Search(len(s.Logprobs), func(i int) bool { return whole.Place(i) >= shown })
	s.IDs, s.Pieces, s.Logprobs, s.Scored = nil, s.Pieces[:min(shown, len(s.Pieces))], s.Logprobs[:scored], s.Scored[:min(scored, len(s.Scored))]
	if s.Base != nil {
		s.Base = new(*s.Base)
		s.Base.Logprobs = nil
	}
	return &s
}
