package core

import (
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
)

// MayRun reports whether a checkpoint looks like a model of a family that runs. It reads no tensor, and [OpenModel] has the last word.
func MayRun(c *checkpoint.Checkpoint) bool {
	if c.Main == nil || c.Err() != nil {
		return false
	}
	config, _ := c.JSON("config.json") // Opening the model tells if it is damaged.
	if _, known := hf.FamilyOf(config); known {
		return true
	}
	const most = 4 // A file may hold any number of candidates.
	candidates := c.Candidates()
	return slices.ContainsFunc(append([]string{""}, candidates[:min(len(candidates), most)]...), func(path string) bool {
		weights, err := c.Weights(path)
		if err != nil {
			return false
		}
		weights, _ = model.Unwrap(weights)
		weights, _ = model.Inside(c, weights)
		layout, doubt := model.Recognise(c, weights)
		return layout != nil || doubt != nil && doubt.Question != nil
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
