package core

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Ranking says which checkpoint of a run predicts a text best.
type Ranking struct {
	Summary     string   `json:"summary"`
	Checkpoints []Ranked `json:"checkpoints"` // by rising step
	Best        Ranked   `json:"best"`
	// Clear is set if the best is ahead of the next by more than chance would explain.
	Clear bool `json:"clear"`
}

// Ranked is one checkpoint's loss, or why it has none.
type Ranked struct {
	Path  string       `json:"path"`
	Step  *int64       `json:"step"`
	Loss  *diag.Number `json:"loss"`
	Error string       `json:"error,omitempty"`
}

// Rank scores each checkpoint of a run on one text. If they are adapters it takes their base, and otherwise nil.
// It fails only if none can be scored. A model at the top of the run's folder is scored too, as by [Model.Score].
func Rank(ctx context.Context, base *checkpoint.Checkpoint, of *Run, model ModelOptions, text ScoreOptions) *Report {
	return run(ctx, "score", []*checkpoint.Checkpoint{base}, func(ctx context.Context, r *Report) error {
		r.Runs, r.Findings = []*Run{of}, append(r.Findings, of.findings()...)
		k := &ranker{base: base, model: model, text: text}
		rows, failures := make([]Ranked, len(of.Checkpoints)), make([]*Report, len(of.Checkpoints))
		// One that has no tokenizer gets a second turn, with the tokens of another.
		for turn := range 2 {
			for i, s := range of.Checkpoints {
				if turn == 0 || k.first != nil && failures[i] != nil && failures[i].ErrorCode == "no-tokenizer" {
					rows[i], failures[i] = k.rank(withinPass(ctx, "Scoring", i, len(rows)), s)
				}
				if ctx.Err() != nil {
					return ctx.Err()
				}
			}
		}
		if k.first == nil {
			r.Findings = append(r.Findings, failures[0].Findings...)
			return failures[0].cause
		}
		for _, row := range rows {
			if row.Error != "" {
				r.Findings = append(r.Findings, diag.Warnf("not-scored", "", "It cannot be scored. %s", row.Error).At(row.Path))
			}
		}
		r.Ranking, r.Findings = k.conclude(rows), append(r.Findings, k.leaders[0].findings...)
		all := slices.Concat(of.Checkpoints, of.LeftOut)
		if top := slices.IndexFunc(all, func(s *Saved) bool { return s.Path == of.Name && s.shapes != 0 }); top >= 0 {
			if m, _ := k.open(ctx, all[top]); m != nil {
				own := m.Score(ctx, text)
				r.Summary, r.Model, r.Score = own.Summary, own.Model, own.Score
			}
		}
		return ctx.Err()
	})
}

type ranker struct {
	base  *checkpoint.Checkpoint
	model ModelOptions
	text  ScoreOptions

	first   *Score   // whose tokens all others have to share
	loaded  *Model   // holds the base
	leaders []leader // the best two so far
}

type leader struct {
	Ranked
	logprobs []float32
	findings []diag.Diagnostic
}

// open returns nil, and the report that says why, for a checkpoint that cannot run.
func (k *ranker) open(ctx context.Context, s *Saved) (*Model, *Report) {
	c, err := s.Open(ctx)
	if err != nil {
		return nil, Failure("score", err)
	}
	if k.base == nil {
		return OpenModel(ctx, c, nil, k.model)
	}
	m, report := OpenModel(ctx, k.base, c, k.model)
	if m != nil && k.loaded != nil {
		m.store.Share(&k.loaded.store)
	}
	return m, report
}

// rank returns a checkpoint's row and, if it has no loss, the report that says why.
func (k *ranker) rank(ctx context.Context, s *Saved) (Ranked, *Report) {
	row := Ranked{Path: s.Path, Step: s.Step}
	m, r := k.open(ctx, s)
	if m != nil {
		r = m.job(ctx, "score", func(ctx context.Context, r *Report) error { return k.score(ctx, r, m, s) })
	}
	if r.Status != Done {
		// An adapter's error only points to its findings.
		if row.Error = r.Error; r.ErrorCode == "lora-faulty" && len(r.Findings) > 0 {
			row.Error = r.Findings[0].Message
		}
		return row, r
	}
	row.Loss, k.first = new(diag.Number(r.Score.Loss)), cmp.Or(k.first, r.Score)
	k.leaders = append(k.leaders, leader{row, r.Score.Logprobs, r.Findings})
	slices.SortStableFunc(k.leaders, func(a, b leader) int { return cmp.Compare(*a.Loss, *b.Loss) })
	k.leaders = k.leaders[:min(len(k.leaders), 2)]
	return row, nil
}

func (k *ranker) score(ctx context.Context, r *Report, m *Model, s *Saved) error {
	text := k.text
	if !s.hasTokenizer { // It would read the base's again, or find none.
		text.Like = k.first
	}
	score, err := m.newScore(ctx, r, text)
	if err = cmp.Or(err, m.check(ctx)); err != nil {
		return err
	}
	if k.first != nil && (!slices.Equal(score.IDs, k.first.IDs) || !slices.Equal(score.Scored, k.first.Scored)) {
		return diag.Errorf("other-tokens", "Score it by itself.", "its tokenizer cuts the text differently, so its loss cannot be held against the others")
	}
	// A base that fits the budget is read once. A larger one goes by layer by layer for each adapter.
	if k.base != nil && m.facts.TooLarge == "" {
		if err := m.store.Load(ctx); err != nil {
			return err
		}
		k.loaded = cmp.Or(k.loaded, m)
	}
	tensor.StartStage(ctx, "Scoring", m.network.ScoringWork(score.Window, score.texts...))
	if err := score.measure(ctx, nil, m.network, &score.Likelihood); err != nil {
		return err
	}
	r.Score, r.Findings = score, append(r.Findings, m.judge(score)...)
	return nil
}

func (k *ranker) conclude(rows []Ranked) *Ranking {
	best := k.leaders[0]
	ranking := &Ranking{Checkpoints: rows, Best: best.Ranked}
	ranking.Summary = fmt.Sprintf("%s has the lowest loss on this text: %.3f over %s.", best.Path, *best.Loss, human.Count(k.first.Tokens, "token"))
	if len(k.leaders) == 1 {
		ranking.Summary += " No other could be scored."
		return ranking
	}
	next := k.leaders[1]
	gaps := make([]float64, len(best.logprobs))
	for i := range gaps {
		gaps[i] = float64(best.logprobs[i] - next.logprobs[i])
	}
	if ranking.Clear = float64(*next.Loss-*best.Loss) > marginOfMean(gaps); ranking.Clear {
		ranking.Summary += fmt.Sprintf(" That is clearly better than the next, %s, with %.3f.", next.Path, *next.Loss)
	} else {
		ranking.Summary += fmt.Sprintf(" That is not clearly better than %s, with %.3f. A longer text may tell them apart.", next.Path, *next.Loss)
	}
	return ranking
}
