package core

import (
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/model"
	"depickle/core/internal/nn"
)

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

// CheckTokenizer says beforehand what any text would bring up: that the tokenizer is missing or assumed, or has a chat template.
func (m *Model) CheckTokenizer(ctx context.Context) *Report {
	return m.job(ctx, "check-tokenizer", func(_ context.Context, r *Report) error {
		words, err := m.tokenizer()
		if err != nil {
			return err
		}
		r.Findings = append(r.Findings, words.Findings...)
		if words.Template != nil {
			r.Findings = append(r.Findings, chatTemplate.At(""))
		}
		return nil
	})
}

// Spellable returns a text without the characters that the model has no token for.
func (m *Model) Spellable(text string) string {
	words, err := m.tokenizer()
	if err != nil {
		return text
	}
	return strings.Map(func(character rune) rune {
		if !words.Spells(context.TODO(), character) {
			return -1
		}
		return character
	}, text)
}
