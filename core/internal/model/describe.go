package model

import (
	"context"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Describe returns the model that weights are: in a trainer's layout, or already in that of transformers,
// which convert has no need to rewrite. The config, which may be absent, stands in for the checkpoint's config.json.
func Describe(
	ctx context.Context, c *checkpoint.Checkpoint, weights *checkpoint.Weights, config tree.Node, answers Answers,
) (*Model, []diag.Diagnostic, error) {
	weights, _ = Unwrap(weights)
	weights, outside := Inside(c, weights)
	m, findings, err := source{checkpoint: c, weights: weights, given: config}.describe(ctx, answers)
	if len(outside) > 0 {
		findings = append(findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "outside-the-model", Path: human.Clip(outside[0].Name, 300),
			Message: "The model runs without the " + human.Count(len(outside), "tensor") + " beside it in the module that trained it.",
			Fix:     "If that module computes with them, run it with its own code.",
		})
	}
	return m, findings, err
}

func (s source) describe(ctx context.Context, answers Answers) (*Model, []diag.Diagnostic, error) {
	layout, doubt := s.recognise()
	if layout != nil {
		m, findings, err := layout.Model(ctx, answers)
		return m, findings, WithoutExport(err)
	}
	if known, ok := hf.FamilyOf(s.given); ok && known.Family != hf.GPT2 {
		m, err := s.asTransformers(ctx, known)
		return m, nil, err
	}
	return nil, nil, s.explainUnknown(doubt)
}

const onlyKnownFamilies = "Only GPT-2, Llama, Mistral, Qwen2 and Qwen3 can run here."

func (s source) explainUnknown(doubt *diag.Diagnostic) error {
	const code, fixElsewhere = "not-runnable", onlyKnownFamilies + " Run it with the code that trained it."
	modelType := s.given.Get("model_type")
	switch {
	case doubt != nil:
		return explainDoubt(doubt, fixElsewhere)
	case modelType.IsSet():
		return diag.Errorf(code, fixElsewhere, "its config gives the model_type %s", tree.Repr(modelType, 60))
	}
	return diag.Errorf(code, onlyKnownFamilies+" If it is one of them, add its config.json.",
		"the names of these weights are of no known model, and no config says what it is")
}

func (s source) asTransformers(ctx context.Context, config hf.Config) (*Model, error) {
	for class := range s.given.Get("auto_map").Children() {
		if class.String() == "AutoModelForCausalLM" {
			return nil, diag.Errorf("unsupported-setting", "Run it with transformers, if you trust that code.",
				"its config names code of its own (auto_map), which may compute something else than %s", config.Family.Causal)
		}
	}
	m := &Model{Family: config.Family, Config: s.given, Prefix: config.Family.Prefix}
	if s.tensor(config.Family.Embedding) != nil {
		m.Prefix = ""
	}
	for _, t := range s.weights.Tensors {
		if t.Name == hf.Head {
			m.Head = t
		} else {
			m.Tensors = append(m.Tensors, Tensor{Name: t.Name, Source: t.Tensor})
		}
	}
	if !config.Bool("tie_word_embeddings") {
		return m, nil
	}
	embedding := tensor.Named{Name: m.EmbeddingName(), Tensor: s.tensor(m.EmbeddingName())}
	if embedding.Tensor == nil {
		if m.Head.Tensor != nil { // Of two tied names, safetensors keeps only one.
			m.Tensors, m.Tied = append(m.Tensors, Tensor{Name: embedding.Name, Source: m.Head.Tensor}), true
		}
		return m, nil
	}
	var err error
	m.Tied, err = expectTie(ctx, m.Head, embedding)
	return m, err
}

func (s source) tensor(name string) *tensor.Tensor {
	if i := slices.IndexFunc(s.weights.Tensors, func(t tensor.Named) bool { return t.Name == name }); i >= 0 {
		return s.weights.Tensors[i].Tensor
	}
	return nil
}

// explainDoubt keeps the first sentence of a doubt, since the rest is about exporting.
func explainDoubt(doubt *diag.Diagnostic, fix string) error {
	reason, _, _ := strings.Cut(doubt.Message, ". ")
	if doubt.Question != nil {
		return diag.Asking(diag.Errorf("not-runnable", "Select that path to run it.",
			"only a part of this is a model that can run: %s", human.Clip(doubt.Path, 300)), doubt.Question)
	}
	return diag.Errorf("not-runnable", fix, "%s", strings.TrimSuffix(reason, "."))
}
