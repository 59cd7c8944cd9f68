package model

import (
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/finding"
	"depickle/core/internal/model/family"
	"depickle/core/internal/model/fit"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
	"depickle/internal/human"
)

const configName = "config.json"

// Open returns the causal language model that weights are, in a trainer's layout or in that
// of transformers, and inside any wrapper. It refuses one that is not whole, or has a question open.
func Open(ctx context.Context, c *checkpoint.Checkpoint, weights *checkpoint.Weights, answers Answers) (*Model, []finding.Finding, error) {
	given, err := c.JSON(configName)
	if err != nil {
		return nil, nil, err
	}
	weights, _ = Unwrap(weights)
	weights, _ = Inside(c, weights)
	layout, _ := Recognise(c, weights)
	if layout == nil {
		m, err := Native(given, weights.Tensors)
		return m, nil, err
	}
	m, findings, err := layout.Model(ctx, answers)
	if err == nil && m.Unanswered != nil {
		return nil, nil, m.Unanswered
	}
	return m, findings, err
}

// Native returns the model that tensors are under the names of transformers, with this config.json.
func Native(config tree.Node, tensors []tensor.Named) (*Model, error) {
	const code, fix = "unknown-model", "Only GPT-2, Llama, Mistral, Qwen2 and Qwen3 language models are known well enough."
	known, isKnown := family.Of(config)
	verdict := fit.Check(config, tensors)
	switch {
	case !config.Get("model_type").IsSet():
		return nil, finding.Problemf(code, "Add the model's config.json. "+fix, "no config says what model this is, and its names do not tell")
	case !isKnown:
		return nil, finding.Problemf(code, fix, "this model is of the type %s", human.Clip(config.Get("model_type").String(), 60))
	case verdict.Verdict == finding.DoesNotFit:
		return nil, verdict.Refusal()
	case verdict.Verdict == finding.FitNotChecked:
		return nil, finding.Problemf(code, fix, "this is no plain %s. %s", known.Family.Name, strings.TrimSuffix(verdict.Summary, "."))
	}
	m := &Model{Family: known.Family, Config: config, Tied: known.Bool("tie_word_embeddings")}
	hasTiedHead := m.Tied && verdict.Class == known.Family.Stem+"Model"
	if verdict.Class != known.Family.Causal && !hasTiedHead {
		return nil, finding.Problemf(code, fix, "this is a %s, which has no head that predicts tokens", verdict.Class)
	}
	for _, t := range tensors {
		switch {
		case t.Name == family.Head:
			m.Head = t
		case !m.Family.IsBuffer(t.Name):
			m.Tensors = append(m.Tensors, Tensor{Name: t.Name, Source: t.Tensor})
		}
		if strings.HasPrefix(t.Name, m.Family.Prefix) {
			m.Prefix = m.Family.Prefix
		}
	}
	if !slices.ContainsFunc(m.Tensors, func(t Tensor) bool { return t.Name == m.EmbeddingName() }) { // It is stored as the tied head.
		m.Tensors = append(m.Tensors, Tensor{Name: m.EmbeddingName(), Source: m.Head.Tensor})
	}
	return m, nil
}

// FitOfLayout judges a model in a trainer's layout by what it converts to.
func FitOfLayout(ctx context.Context, layout Layout) *fit.Result {
	m, _, err := layout.Model(ctx, Answers{})
	if err != nil {
		fault := finding.FromError(finding.Warning, "", err)
		if slices.Contains([]string{"missing-tensor", "wrong-shape", "config-mismatch", "missing-rank"}, fault.Code) {
			return fit.Faulty(fault.Message)
		}
		return fit.NotChecked("", fault.Message)
	}
	if m.Unanswered != nil {
		return fit.NotChecked(m.Family.Causal, finding.FromError(finding.Info, "", m.Unanswered).Message)
	}
	var tensors []tensor.Named
	for _, t := range m.Tensors {
		tensors = append(tensors, tensor.Named{Name: t.Name, Tensor: t.Value()})
	}
	if m.Head.Tensor != nil {
		tensors = append(tensors, tensor.Named{Name: family.Head, Tensor: m.Head.Tensor})
	}
	verdict := fit.Check(m.Config, tensors)
	if verdict.IsWhole() {
		verdict.Summary = "In its trainer's layout it has all that " + verdict.Class + " needs, and it can be converted to that."
	}
	return verdict
}
