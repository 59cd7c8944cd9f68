package model

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A gpt2 is a state dict that has GPT-2's names and nothing else.
type gpt2 struct {
	source
	hf.GPT2Sizes
	origin  origin
	prefix  string                    // the family's, or empty
	linear  bool                      // the blocks are made of nn.Linear, not of Conv1D
	tensors map[string]*tensor.Tensor // by name without the prefix
	order   []string                  // of tensors, as the file has them
	head    *tensor.Tensor            // nil if there is none
	masks   []tensor.Named

	headIsEmbedding bool // the embedding was saved under the head's name alone
}

func recogniseGPT2(s source) (Layout, *diag.Diagnostic) {
	tensors := s.weights.Tensors
	at := slices.IndexFunc(tensors, func(t tensor.Named) bool {
		return strings.TrimPrefix(t.Name, hf.GPT2.Prefix) == hf.GPT2Landmark
	})
	modelType := s.given.Get("model_type")
	isAnotherClass := modelType.IsSet() && modelType.String() != hf.GPT2.ModelType && s.given.Get("architectures").IsSet()
	if at < 0 || isAnotherClass {
		return nil, s.gpt2Inside()
	}
	prefix := strings.TrimSuffix(tensors[at].Name, hf.GPT2Landmark)
	g := &gpt2{source: s, origin: originOf(s), prefix: prefix, tensors: map[string]*tensor.Tensor{}}
	if doubt := g.read(); doubt != "" {
		return nil, &diag.Diagnostic{
			Severity: diag.Warning, Code: "not-gpt2",
			Message: "This resembles GPT-2, but " + doubt + ". It is exported unchanged, and is not checked against GPT2LMHeadModel.",
			Fix:     "Load it with the code that trained it.",
		}
	}
	return g, nil
}

// gpt2Inside points to the GPT-2 that a larger model holds, if there is one.
func (s source) gpt2Inside() *diag.Diagnostic {
	landmark := "." + hf.GPT2.Prefix + hf.GPT2Landmark
	for _, t := range s.weights.Tensors {
		if prefix, found := strings.CutSuffix(t.Name, landmark); found {
			path := human.Clip(strings.TrimPrefix(s.weights.Path+"."+s.weights.Prefix+prefix, "."), 300)
			return &diag.Diagnostic{
				Severity: diag.Info, Code: "gpt2-inside", Path: path, Basis: diag.Heuristic,
				Message: "This part looks like a GPT-2. With the rest around it, it is exported unchanged.",
				Fix:     "Select that path to get a model that transformers loads.", Question: diag.Ask(option.Select, path),
			}
		}
	}
	return nil
}

// read sorts and measures the tensors, or says why they are no GPT-2.
func (g *gpt2) read() (doubt string) {
	if sign := g.origin.otherCode(g.given); sign != "" {
		return sign
	}
	if foreign := g.sort(); len(foreign) > 0 {
		return "it also has " + human.List(foreign, 3)
	}
	if g.embedding() == nil && g.head != nil {
		g.tensors[hf.GPT2.Embedding], g.order = g.head, append(g.order, hf.GPT2.Embedding)
		g.head, g.headIsEmbedding = nil, true
	}
	return g.measure()
}

func (g *gpt2) embedding() *tensor.Tensor { return g.tensors[hf.GPT2.Embedding] }

// sort files each tensor as a parameter, a mask or the head, and returns the names that are none of these.
func (g *gpt2) sort() (foreign []string) {
	for _, t := range g.weights.Tensors {
		name, prefixed := strings.CutPrefix(t.Name, g.prefix)
		parsed, isParameter := hf.ParseGPT2Name(name)
		switch {
		case t.Name == hf.Head && g.head == nil:
			g.head = t.Tensor
		case prefixed && hf.GPT2.IsBuffer(name):
			g.masks = append(g.masks, t)
		case prefixed && isParameter && g.tensors[name] == nil:
			g.tensors[name], g.order = t.Tensor, append(g.order, name)
			g.Layers = max(g.Layers, parsed.Layer+1)
		default:
			foreign = append(foreign, t.Name)
		}
	}
	return foreign
}

// measure reads the sizes and the layout off the shapes.
func (g *gpt2) measure() (doubt string) {
	var shapes []tensor.Shape
	for _, name := range []string{hf.GPT2.Embedding, "wpe.weight", hf.GPT2Landmark, "h.0.mlp.c_fc.weight"} {
		t := g.tensors[name]
		if t == nil || len(t.Shape()) != 2 || t.Elements() == 0 || !t.DType().IsFloat() {
			return "it has no floating-point matrix " + g.prefix + name
		}
		shapes = append(shapes, t.Shape())
	}
	g.Vocab, g.Width, g.Positions = shapes[0][0], shapes[0][1], shapes[1][0]
	switch attention, mlp := shapes[2], shapes[3]; {
	case slices.Equal(attention, tensor.Shape{3 * g.Width, g.Width}):
		g.linear, g.Inner = true, mlp[0]
	case slices.Equal(attention, tensor.Shape{g.Width, 3 * g.Width}):
		g.Inner = mlp[1]
	default:
		return fmt.Sprintf("its c_attn has the shape %s, which is not three times the width of %d", attention, g.Width)
	}
	return ""
}

func (g *gpt2) Kind() string { return hf.GPT2.Name + " (" + g.origin.name + ")" }

func (*gpt2) Optional() bool { return false }

func (g *gpt2) Parameters() (count int64) {
	for _, t := range g.tensors {
		count += t.Elements()
	}
	if tied, known := predictTie(g.head, g.embedding()); known && !tied {
		count += g.head.Elements()
	}
	return count
}
