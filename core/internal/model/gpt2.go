package model

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

func (g *gpt2) Model(ctx context.Context, answers Answers) (*Model, []diag.Diagnostic, error) {
	if err := g.checkShapes(); err != nil {
		return nil, nil, err
	}
	config, err := g.newConfig(ctx, answers)
	if err != nil {
		return nil, config.findings, err
	}
	m := &Model{
		Family: hf.GPT2, Trainer: g.origin.trainer, Prefix: g.prefix, Unanswered: config.unanswered, ConfigChanges: config.changes,
	}
	if g.head != nil {
		m.Head = tensor.Named{Name: hf.Head, Tensor: g.head}
	}
	if m.Tied, err = expectTie(ctx, m.Head, tensor.Named{Name: m.EmbeddingName(), Tensor: g.embedding()}); err != nil {
		return nil, config.findings, err
	}
	if tied, stated := config.fields.Get("tie_word_embeddings").Bool(); stated && !tied {
		m.Tied = false
	}
	if !m.Tied && g.head == nil {
		return nil, config.findings, refuseOrPlain("missing-tensor", "",
			"the config says that the head is not tied, but one of %s and %s is missing", hf.Head, m.EmbeddingName())
	}
	m.Config = config.node(m.Tied)
	g.addTensors(m)
	return m, append(config.findings, g.noteHeadOutside()...), nil
}

// checkShapes refuses a GPT-2 that is incomplete or contradicts itself.
func (g *gpt2) checkShapes() error {
	check := func(name string, t *tensor.Tensor, want tensor.Shape) error {
		if !slices.Equal(t.Shape(), want) || !t.DType().IsFloat() {
			return refuseOrPlain("wrong-shape", "",
				"%s is %s %s, but the rest of this GPT-2 calls for floats of shape %s", name, t.DType(), t.Shape(), want)
		}
		return nil
	}
	inSomeLayer := map[string]bool{}
	for name := range g.tensors {
		inSomeLayer[withinLayer(name)] = true
	}
	for _, p := range g.GPT2Sizes.Parameters() {
		t := g.tensors[p.Name]
		if p.Conv1D && g.linear {
			p.Shape = tensor.Shape{p.Shape[1], p.Shape[0]}
		}
		switch {
		case t != nil:
			if err := check(g.prefix+p.Name, t, p.Shape); err != nil {
				return err
			}
		case !strings.HasSuffix(p.Name, ".bias") || inSomeLayer[withinLayer(p.Name)]: // bias=False holds for all layers alike.
			return refuseOrPlain("missing-tensor", "", "this GPT-2 is incomplete: %s is missing", g.prefix+p.Name)
		}
	}
	if g.head != nil {
		return check(hf.Head, g.head, tensor.Shape{g.Vocab, g.Width})
	}
	return nil
}

func withinLayer(name string) string {
	_, _, rest, _ := tensor.SplitLayer(name)
	return rest
}

func (g *gpt2) addTensors(m *Model) {
	var transposed, zeros []tensor.Named
	for _, name := range g.order {
		t := Tensor{Name: g.prefix + name, Source: g.tensors[name]}
		if parsed, _ := hf.ParseGPT2Name(name); parsed.Conv1D && g.linear {
			t.Transform = tensor.Transpose{}
			transposed = append(transposed, tensor.Named{Name: t.Name, Tensor: t.Source})
		}
		m.Tensors = append(m.Tensors, t)
	}
	for _, p := range g.GPT2Sizes.Parameters() {
		if g.tensors[p.Name] == nil {
			weight := g.tensors[strings.TrimSuffix(p.Name, "bias")+"weight"]
			bias := tensor.Named{Name: g.prefix + p.Name, Tensor: tensor.Zeros(weight.DType(), p.Shape)}
			m.Tensors, zeros = append(m.Tensors, Tensor{Name: bias.Name, Source: bias.Tensor}), append(zeros, bias)
		}
	}
	if g.headIsEmbedding {
		m.change(export.Renamed, "embedding", "The tied embedding was saved as "+hf.Head+" alone, and gets its own name back.",
			[]tensor.Named{{Name: m.EmbeddingName(), Tensor: g.embedding()}})
	}
	m.change(export.Transposed, "linear weights",
		"Attention and MLP weights go from nn.Linear's layout to that of transformers' Conv1D.", transposed)
	m.change(export.Added, "zero biases", "The model has no biases here. GPT2LMHeadModel needs them, and zeros change nothing.", zeros)
	m.change(export.LeftOut, "causal masks", "The causal masks are constants that transformers makes itself.", g.masks)
	if len(g.masks) > 0 {
		m.Checks = append(m.Checks, g.checkMasks)
	}
}

// checkMasks makes sure that leaving the masks out changes nothing: a model
// trained with a sliding window has the same names, and another mask.
func (g *gpt2) checkMasks(ctx context.Context) (export.Check, error) {
	seen := map[uint32]bool{}
	for _, mask := range g.masks {
		checksum := mask.Checksum()
		if mask.Elements() <= 1 || checksum != 0 && seen[checksum] { // masked_bias is a scalar.
			continue
		}
		seen[checksum] = true
		causal, err := isCausal(tensor.WithoutProgress(ctx), mask.Tensor)
		if err != nil {
			return export.Check{}, fmt.Errorf("tensor %s: %w", mask.Name, err)
		}
		if !causal {
			return export.Check{}, refuseOrPlain("not-causal", "",
				"%s is not the plain causal mask, so GPT2LMHeadModel would attend differently", mask.Name)
		}
	}
	return export.Check{
		Title: "Masks are causal", Detail: "The masks that were left out are the plain lower triangle that transformers builds.",
	}, nil
}

func isCausal(ctx context.Context, mask *tensor.Tensor) (bool, error) {
	side := mask.Shape()[len(mask.Shape())-1]
	causal := mask.Elements() == side*side
	err := mask.Values(ctx, func(first int64, values []float64) {
		row, column := first/side, first%side
		for _, value := range values {
			causal = causal && (column <= row && value == 1 || column > row && value == 0)
			if column++; column == side {
				row, column = row+1, 0
			}
		}
	})
	return causal, err
}
