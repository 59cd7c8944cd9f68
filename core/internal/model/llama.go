package model

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
)

// projections are the queries, the keys and the values of a layer.
var projections = [3]string{"self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"}

func (l *llama) Model(ctx context.Context, answers Answers) (*Model, []diag.Diagnostic, error) {
	if l.settings.Err != nil {
		return nil, nil, l.settings.Err
	}
	c, err := l.newConfig(ctx, answers)
	if err != nil {
		return nil, nil, err
	}
	m := &Model{
		Family: hf.Llama, Trainer: l.trainer, Prefix: hf.Llama.Prefix, Unanswered: c.unanswered(), ConfigChanges: c.changes(),
	}
	if m.Tied, err = l.expectTie(ctx, c); err != nil {
		return nil, nil, err
	}
	m.Head, m.Config = tensor.Named{Name: hf.Head, Tensor: l.head.Tensor}, c.node(m.Tied)
	if c.heads == 0 { // Neither the order of the rows nor the cut of a fused projection is known.
		return m, nil, nil
	}
	l.addTensors(m, c)
	if err := l.checkShapes(m); err != nil {
		return nil, nil, err
	}
	return m, c.findings(), nil
}

func (l *llama) expectTie(ctx context.Context, c *llamaConfig) (bool, error) {
	embedding := l.part(hf.Llama.Embedding)
	tied, stated := c.given.Get("tie_word_embeddings").Bool()
	switch {
	case l.head.Tensor == nil && !tied && !l.settings.AlwaysTied:
		return false, refuseOrPlain("missing-tensor", "If its head is the embedding, add a config.json that sets tie_word_embeddings.",
			"this Llama is incomplete: %s is missing", l.ownName(hf.Head))
	case l.head.Tensor == nil:
		return true, nil
	case !l.head.DType().IsFloat() || !slices.Equal(l.head.Shape(), embedding.Shape()):
		return false, wrongShape(l.head, embedding.Shape())
	case stated && !tied:
		return false, nil
	}
	return expectTie(ctx, l.head, embedding.Named)
}

func wrongShape(t tensor.Named, want tensor.Shape) error {
	return refuseOrPlain("wrong-shape", "",
		"%s is %s %s, but the rest of this Llama calls for floats of shape %s", t.Name, t.DType(), t.Shape(), want)
}

func (l *llama) addTensors(m *Model, c *llamaConfig) {
	var all, split, reordered []tensor.Named
	for _, p := range l.parts {
		all = append(all, p.Named)
		roles, cuts := []string{p.role}, []tensor.Rows(nil)
		if p.role == train.StackedQKV || p.role == train.GroupedQKV {
			roles, cuts, split = projections[:], c.cuts(p.role), append(split, p.Named)
		}
		for i, role := range roles {
			t := Tensor{Name: m.Prefix + p.block + role, Source: p.Tensor}
			var steps tensor.Chain
			if cuts != nil {
				steps = append(steps, cuts[i])
			}
			if l.settings.AdjacentPairs && slices.Contains(projections[:2], role) {
				steps = append(steps, tensor.Unpair{Rows: c.headSize})
				reordered = append(reordered, tensor.Named{Name: t.Name, Tensor: steps.Apply(p.Tensor)})
			}
			if steps != nil {
				t.Transform = steps
			}
			m.Tensors = append(m.Tensors, t)
		}
	}
	first := l.part("layers.0.self_attn.o_proj.weight")
	m.change(export.Renamed, "names", fmt.Sprintf("The tensors get the names of transformers: %s becomes %s, and so on.",
		first.Name, m.Prefix+first.block+first.role), all)
	m.change(export.Changed, "fused projections", "Each layer's fused projection is split into queries, keys and values.", split)
	m.change(export.Changed, "rotary order",
		"In each head of the queries and keys, the even rows go before the odd ones: that is how transformers pairs them.", reordered)
	m.change(export.LeftOut, "rotary tables", "The rotary tables are constants that transformers makes itself.", l.tables)
	m.change(export.LeftOut, "training state", "The training state is needed only to resume training.", l.state)
}

// cuts returns where the queries, the keys and the values lie in a fused projection.
func (c *llamaConfig) cuts(kind string) []tensor.Rows {
	queries, keys := c.heads*c.headSize, c.keyHeads*c.headSize
	if kind == train.GroupedQKV {
		queries, keys = queries/c.keyHeads, c.headSize
	}
	group := queries + 2*keys
	return []tensor.Rows{
		{From: 0, To: queries, Of: group}, {From: queries, To: queries + keys, Of: group}, {From: queries + keys, To: group, Of: group},
	}
}

// checkShapes refuses a Llama that is incomplete or contradicts itself.
func (l *llama) checkShapes(m *Model) error {
	byName := map[string]Tensor{}
	for _, t := range m.Tensors {
		if _, twice := byName[t.Name]; twice {
			return refuseOrPlain("duplicate-name", "", "two tensors of this Llama would both become %s", t.Name)
		}
		byName[t.Name] = t
	}
	for _, p := range (hf.Config{Family: m.Family, Node: m.Config}).Body() {
		t, found := byName[m.Prefix+p.Name]
		if !found {
			return l.missing(p.Name)
		}
		if t.Source.Err() != nil {
			continue // which each job reports in its own words
		}
		if value := t.Value(); !value.DType().IsFloat() || !slices.Equal(value.Shape(), p.Shape) {
			stored := l.parts[slices.IndexFunc(l.parts, func(p llamaPart) bool { return p.Tensor == t.Source })]
			if !strings.HasSuffix(p.Name, stored.role) { // fused
				p.Shape = l.part("layers.0." + stored.role).Shape()
			}
			return wrongShape(stored.Named, p.Shape)
		}
	}
	return nil
}

func (l *llama) missing(name string) error {
	return refuseOrPlain("missing-tensor", "", "this Llama is incomplete: %s is missing", l.ownName(name))
}
