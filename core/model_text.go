package core

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/nn"
	"depickle/core/internal/tokenizer"
	"depickle/internal/diag"
)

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
		if err != nil && !errors.Is(err, tokenizer.ErrNone) {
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
