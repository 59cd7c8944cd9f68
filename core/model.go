package core

import (
	"cmp"
	"context"
	"fmt"
	"runtime"
	"slices"
	"strings"
	"sync"

	"depickle/core/checkpoint"
	"depickle/core/internal/lora"
	"depickle/core/internal/model"
	"depickle/core/internal/nn"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tokenizer"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// ModelOptions say what a model is, where its files leave that open.
type ModelOptions struct {
	// Options are read as a conversion and a merge read them, but for those that only shape an output.
	option.Options
	// Budget is the most bytes that generating may hold. The default is 2 GiB in the page and 8 GiB elsewhere.
	Budget int64 `json:"budget,omitempty"`
}

// ModelFacts describe a model that can run.
type ModelFacts struct {
	Family     string `json:"family"`
	Adapter    bool   `json:"adapter"`
	Vocabulary int    `json:"vocabulary"`
	Context    int    `json:"context"` // the most tokens that it sees at once
	Window     int    `json:"window"`  // the default of [ScoreOptions]

	WeightBytes int64 `json:"weight_bytes"` // that generating holds
	Budget      int64 `json:"budget"`
	// TooLarge says why the model can score but not generate, and the way out.
	TooLarge string `json:"too_large,omitempty"`
}

// A Model generates and scores text. It reads its checkpoints as it needs them, so they have to stay open.
// Weights that it has loaded stay until it is dropped. It does one job at a time.
type Model struct {
	facts    ModelFacts
	summary  *Summary
	recorded *diag.Number // the loss in the adapter's checkpoint, or without one in the model's
	findings []diag.Diagnostic

	store         nn.Store
	network, base *nn.Network // base is nil without an adapter
	described     *model.Model
	tokenizer     func() (*tokenizer.Tokenizer, error)
	generation    generationSettings
}

// OpenModel makes a model ready to run, with an adapter if that is not nil or the model holds its own. If the model
// is nil, the report says why it cannot run. It reads an adapter, but of the model only the headers.
func OpenModel(ctx context.Context, base, adapter *checkpoint.Checkpoint, options ModelOptions) (*Model, *Report) {
	m, adapter := new(Model), adapter.AsAdapter()
	report := run(ctx, "open-model", []*checkpoint.Checkpoint{base, adapter}, func(ctx context.Context, r *Report) error {
		r.Summary = Describe(ctx, base)
		if err := m.open(ctx, r, base, adapter, options); err != nil {
			return err
		}
		r.Model, m.summary, m.recorded = &m.facts, r.Summary, r.Summary.Loss
		if adapter != nil {
			m.recorded = Describe(ctx, adapter).Loss
		}
		return nil
	})
	if report.Status != Done {
		return nil, report
	}
	m.findings = report.Findings
	return m, report
}

func (m *Model) open(ctx context.Context, r *Report, base, adapter *checkpoint.Checkpoint, options ModelOptions) error {
	models, err := withAdapter(ctx, r, base, adapter, options.Options)
	if err != nil {
		return err
	}
	for _, described := range models {
		network, err := m.store.New(described)
		if err != nil {
			return err
		}
		m.base, m.network, m.described = m.network, network, described
	}

	m.facts = ModelFacts{
		Family: m.network.Family.Name, Adapter: m.base != nil, Vocabulary: m.network.Vocabulary, Context: m.network.Context,
		Window: m.network.Window(), WeightBytes: m.store.Bytes(), Budget: cmp.Or(options.Budget, defaultBudget()),
	}
	if err := m.checkBudget(1, 1, false); err != nil {
		m.facts.TooLarge = diag.Sentence(err.Error())
	}
	sources, hints := m.described.Sources, m.described.TokenizerHints(options.Tokenizer)
	m.tokenizer = sync.OnceValues(func() (*tokenizer.Tokenizer, error) { return tokenizer.Find(hints, sources...) })
	generation, findings := readGenerationSettings(m.described.Config.Node, sources)
	m.generation, r.Findings = generation, append(r.Findings, findings...)
	return nil
}

const inPage = runtime.GOARCH == "wasm"

// WebAssembly has 4 GiB, and the garbage collector needs some of it.
func defaultBudget() int64 {
	if inPage {
		return 2 << 30
	}
	return 8 << 30
}

// checkBudget refuses to generate if that would hold more than the budget.
func (m *Model) checkBudget(prompt, tokens int, withBase bool) error {
	need := m.facts.WeightBytes + m.network.GeneratingBytes(prompt, tokens)
	if withBase && m.base != nil { // It has a cache of its own.
		need += m.base.GeneratingBytes(prompt, tokens)
	}
	if need <= m.facts.Budget {
		return nil
	}
	fix := "Score a text instead, which works at any size"
	if m.facts.WeightBytes+m.network.GeneratingBytes(1, 1) <= m.facts.Budget {
		fix = "Give a shorter prompt or ask for fewer tokens"
	}
	if inPage {
		fix += ", or use `depickle run` on the command line."
	} else {
		fix += ", or raise the budget (--max-memory)."
	}
	return diag.Errorf("too-large", fix, "this needs %s of memory to generate, %s of it for the weights, and the budget is %s",
		human.Bytes(need), human.Bytes(m.facts.WeightBytes), human.Bytes(m.facts.Budget))
}

// job gives a model's jobs the frame of all others, and what opening it found.
func (m *Model) job(ctx context.Context, name string, do func(context.Context, *Report) error) *Report {
	return run(ctx, name, nil, func(ctx context.Context, r *Report) error {
		r.Summary, r.Model, r.Findings = m.summary, &m.facts, slices.Clone(m.findings)
		return do(ctx, r)
	})
}

// check proves, once, what describing the model had to assume.
func (m *Model) check(ctx context.Context) error {
	for ; len(m.described.Checks) > 0; m.described.Checks = m.described.Checks[1:] {
		if _, err := m.described.Checks[0](ctx); err != nil {
			return err
		}
	}
	return nil
}

// MayRun reports whether a checkpoint looks like a model of a family that runs. [OpenModel] has the last word.
func MayRun(c *checkpoint.Checkpoint) bool {
	if c.Main == nil || c.Err() != nil {
		return false
	}
	if config, _ := c.Config(); nn.FamilyOf(config.Node) != nil { // Opening the model tells if it is damaged.
		return true
	}
	const most = 4 // A file may hold any number of candidates.
	candidates := c.Candidates()
	return slices.ContainsFunc(append([]string{""}, candidates[:min(len(candidates), most)]...), func(path string) bool {
		weights, err := c.Weights(path)
		if err != nil {
			return false
		}
		weights, _ = model.Inside(c, weights)
		return model.LayoutOf(c, weights) != nil
	})
}

// CheckTokenizer says beforehand what any text would bring up, such as that the tokenizer is missing or assumed.
func (m *Model) CheckTokenizer(ctx context.Context) *Report {
	return m.job(ctx, "check-tokenizer", func(_ context.Context, r *Report) error {
		_, err := m.needTokenizer(r)
		return err
	})
}

// CheckChat says beforehand whether the model takes a conversation. Without a chat template the error's code is "no-chat-template".
func (m *Model) CheckChat(ctx context.Context) *Report {
	return m.job(ctx, "check-chat", func(ctx context.Context, r *Report) error {
		_, _, err := m.chatPrompt(ctx, r, RunOptions{Messages: []Message{{Role: RoleUser, Content: m.Spellable(ctx, "Hello")}}})
		return err
	})
}

// DefaultSampling returns how the model chooses the tokens of an answer, or of what follows a prompt, unless it is told otherwise.
func (m *Model) DefaultSampling(chat bool) Sampling { return m.generation.sampling(chat) }

// Spellable returns a text without the characters that the model has no token for.
func (m *Model) Spellable(ctx context.Context, text string) string {
	t, err := m.tokenizer()
	return strings.Map(func(character rune) rune {
		if err == nil && !t.Spells(ctx, character) {
			return -1
		}
		return character
	}, text)
}

// needTokenizer reads the tokenizer when it is first needed, and reports what that found.
func (m *Model) needTokenizer(r *Report) (*tokenizer.Tokenizer, error) {
	t, err := m.tokenizer()
	if err == nil {
		r.Findings = append(r.Findings, t.Findings...)
	}
	return t, err
}

// encode returns the ids that were given, or else those of the text. The tokenizer is nil if there is none, which only ids can do without.
func (m *Model) encode(ctx context.Context, r *Report, text string, ids []int) ([]int, *tokenizer.Tokenizer, error) {
	t, err := m.needTokenizer(r)
	switch {
	case text != "" && len(ids) > 0:
		return nil, nil, diag.Errorf("bad-option", "Give only one of them.", "there is both a text and a list of ids")
	case len(ids) > 0:
		if err != nil && !tokenizer.IsNone(err) {
			r.Findings = append(r.Findings, diag.FromError(diag.Info, "", err))
		}
		return ids, t, m.checkIDs(ids)
	case err != nil && !inPage:
		return nil, nil, fmt.Errorf("%w Token ids (--ids) need no tokenizer.", err) //nolint:revive,staticcheck // It ends in the remedy, as all do.
	case err != nil:
		return nil, nil, err
	}
	if ids, err = t.Prompt(ctx, text); err != nil {
		return nil, nil, err
	}
	return ids, t, m.checkIDs(ids)
}

func (m *Model) checkIDs(ids []int) error {
	for _, id := range ids {
		if id < 0 || id >= m.facts.Vocabulary {
			return diag.Errorf("bad-ids", "Check that the ids and the tokenizer are this model's.",
				"the model has no token %d: its ids go from 0 to %d", id, m.facts.Vocabulary-1)
		}
	}
	return nil
}

// baseReads reports whether there is a base, and it has all these ids.
func (m *Model) baseReads(r *Report, ids []int) bool {
	if m.base != nil && slices.Max(ids) >= m.base.Vocabulary {
		r.Findings = append(r.Findings, diag.Infof("base-lacks-tokens", "",
			"The text has tokens that only the adapter knows, so there is no result for the base."))
		return false
	}
	return m.base != nil
}

// Families lists those that run, in words.
func Families() string { return nn.FamilyNames() }

// withAdapter returns the model as it is, and after that the adapted one if there is an adapter.
func withAdapter(ctx context.Context, r *Report, base, adapter *checkpoint.Checkpoint, options option.Options) ([]*model.Model, error) {
	options.To, options.DType = option.ToTransformers, string(tensor.F32) // In float32 no update is rounded away.
	stored, err := lora.Base(base, options)
	if err != nil {
		return nil, err
	}
	var adapted []*model.Model
	if adapter != nil || lora.Identify(base).Role == lora.RoleFull {
		m, result, err := lora.Apply(ctx, stored, adapter, options)
		if r.Findings = append(r.Findings, result.Findings...); err != nil {
			return nil, err
		}
		if fault := slices.IndexFunc(result.Findings, func(f diag.Diagnostic) bool { return f.Severity == diag.Error }); m == nil || fault >= 0 && options.IsStrict() {
			return nil, diag.Errorf("lora-faulty", result.Findings[fault].Fix, "the adapter is not run: %s", strings.TrimSuffix(result.Findings[fault].Message, "."))
		}
		if adapted = append(adapted, m); adapter == nil && stored.Config.Exists() { // The config of a full state may have been that of before training.
			stored = stored.Clone()
			stored.Config = m.Config
		}
	}
	plain, err := stored.Resolve(ctx, options)
	if err != nil {
		return nil, err
	}
	if adapted == nil {
		r.Findings = append(r.Findings, plain.Findings...)
	}
	if model.IsLookAlike(plain.Unresolved) {
		refusal := diag.Of(plain.Unresolved)
		refusal.Code = "not-runnable"
		return nil, &refusal
	}
	return append([]*model.Model{plain}, adapted...), plain.Unresolved
}
