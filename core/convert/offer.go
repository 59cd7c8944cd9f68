package convert

import (
	"context"

	"depickle/core/checkpoint"
	"depickle/core/internal/model"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// Offer reports whether the weights are in a layout that becomes a transformers folder only
// with [Options.To], and whether they are whole and their files answer every question.
func Offer(ctx context.Context, c *checkpoint.Checkpoint, weights *checkpoint.Weights) (offered, ready bool) {
	weights, _ = model.Unwrap(weights)
	layout, _ := model.Recognise(c, weights)
	if layout == nil || !layout.Optional() {
		return false, false
	}
	m, _, err := layout.Model(ctx, model.Answers{})
	return true, err == nil && m.Unanswered == nil
}

// offerFolder says that there is more to be had than a copy.
func (j *job) offerFolder(ctx context.Context, layout model.Layout) {
	if _, _, err := layout.Model(ctx, model.Answers{}); diag.CodeOf(err) == "missing-rank" {
		return // Opening has warned of that.
	}
	j.note(diag.Diagnostic{
		Severity: diag.Info, Code: "transformers-possible",
		Message: "This is a " + layout.Kind() + ". It keeps its own names and layout, which transformers does not load.",
		Fix:     "To get a folder for transformers, ask for one (--to transformers).", Question: diag.Ask(option.To, option.ToTransformers),
	})
}

// noteUnusedAnswers names the settings that were given for a config that is not written, or has no place for them.
func (j *job) noteUnusedAnswers(layout model.Layout, doubt *diag.Diagnostic) {
	unused := func(message string) {
		j.note(diag.Diagnostic{Severity: diag.Info, Code: "unused-option", Message: message})
	}
	isLlama := layout != nil && layout.Optional()
	hasLlamaSettings := j.options.answers() != model.Answers{NHead: j.options.NHead, Activation: j.options.Activation}
	switch {
	case isLlama && !j.wantsTransformers() && (hasLlamaSettings || j.options.NHead != 0):
		unused("The model's settings are not used, because no config is written.")
	case !isLlama && hasLlamaSettings:
		unused("The rotary settings and the epsilon are not used, because this is no Llama in a trainer's layout.")
	}
	if (layout == nil || isLlama) && j.options.Activation != "" {
		unused("The activation is not used, because this is no GPT-2.")
	}
	if layout == nil && doubt == nil && j.options.NHead != 0 {
		unused("The head count is not used, because this is no GPT-2 or Llama in a trainer's layout.")
	}
}
