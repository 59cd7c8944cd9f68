package model

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

const gpt2Family, gpt2Type = "GPT-2", "gpt2"

// A gpt2 is a state dict that has GPT-2's names and nothing else.
type gpt2 struct {
	Layout
	train.GPT2
	vocab, positions, width, inner int64
	linear                         bool // the blocks are made of nn.Linear, not of Conv1D
}

func recogniseGPT2(s stateDict) (*Layout, error) {
	tensors := s.weights.Tensors
	at := slices.IndexFunc(tensors, func(t tensor.Named) bool {
		return strings.TrimPrefix(t.Name, hf.GPT2Prefix) == hf.GPT2Landmark
	})
	modelType := s.given.Get("model_type")
	isAnotherClass := modelType.IsSet() && modelType.String() != gpt2Type && s.given.Get("architectures").IsSet()
	if at < 0 || isAnotherClass {
		return nil, s.gpt2Inside()
	}
	g := &gpt2{GPT2: train.OfGPT2(s.checkpoint.Root(), s.module(), s.given)}
	g.Layout = Layout{
		stateDict: s, family: gpt2Family, origin: g.Name, embedding: hf.GPT2Embedding, fill: g.fill,
		prefix:  strings.TrimSuffix(tensors[at].Name, hf.GPT2Landmark),
		ownName: func(role string) string { return g.prefix + role },
	}
	if doubt := cmp.Or(g.OtherCode(), g.read()); doubt != "" {
		return nil, diag.Errorf("not-gpt2", "Load it with the code that trained it.", "this resembles GPT-2, but %s", doubt)
	}
	return &g.Layout, nil
}

// gpt2Inside points to the GPT-2 that a larger model holds, if there is one.
func (s stateDict) gpt2Inside() error {
	landmark := "." + hf.GPT2Prefix + hf.GPT2Landmark
	for _, t := range s.weights.Tensors {
		if prefix, found := strings.CutSuffix(t.Name, landmark); found {
			path := human.Clip(strings.TrimPrefix(s.weights.Path+"."+s.weights.Prefix+prefix, "."), 300)
			err := diag.Errorf("gpt2-inside", "Select that path to get a model that transformers loads.", "only a part of this looks like a GPT-2: %s", path)
			return diag.Asking(err, diag.Ask(option.Select, path))
		}
	}
	return nil
}

func (g *gpt2) roleOf(name string) string {
	role, prefixed := strings.CutPrefix(name, g.prefix)
	switch _, isParameter := hf.ParseGPT2Name(role); {
	case name == hf.Head || prefixed && isParameter:
		return role
	case prefixed && hf.IsGPT2Mask(role):
		return constantRole
	}
	return ""
}

// read sorts and measures the tensors, or says why they are no GPT-2.
func (g *gpt2) read() (doubt string) {
	if foreign := g.sort(g.roleOf); len(foreign) > 0 {
		return "it also has " + human.List(foreign, 3)
	}
	if !g.has(g.embedding) && g.has(hf.Head) {
		g.parts[g.embedding], g.body = g.parts[hf.Head], append(g.body, g.embedding)
		delete(g.parts, hf.Head)
	}
	shapes, lacking := g.matrices(g.embedding, "wpe.weight", hf.GPT2Landmark, "h.0.mlp.c_fc.weight")
	if lacking != "" {
		return "it has no floating-point matrix " + g.prefix + lacking
	}
	g.vocab, g.width, g.positions = shapes[0][0], shapes[0][1], shapes[1][0]
	switch attention, mlp := shapes[2], shapes[3]; {
	case slices.Equal(attention, tensor.Shape{3 * g.width, g.width}):
		g.linear, g.inner = true, mlp[0]
	case slices.Equal(attention, tensor.Shape{g.width, 3 * g.width}):
		g.inner = mlp[1]
	default:
		return fmt.Sprintf("its c_attn has the shape %s, which is not three times the width of %d", attention, g.width)
	}
	return ""
}

// expected lists the parameters of the body, in the shapes that they are stored in.
func (g *gpt2) expected() []hf.Parameter {
	expected := trainedParameters(hf.Dict("model_type", gpt2Type, "n_head", 1,
		"vocab_size", g.vocab, "n_positions", g.positions, "n_embd", g.width, "n_inner", g.inner, "n_layer", g.layers), "GPT2Model")
	for _, p := range expected {
		if p.Conv1D && g.linear {
			slices.Reverse(p.Shape)
		}
	}
	return expected
}

func (g *gpt2) fill(ctx context.Context, c *conversion) error {
	absent, err := g.checkBody(g.expected())
	if err != nil {
		return err
	}
	zeros := g.addBody(c, absent)
	config := &gpt2Config{conversion: c, gpt2: g}
	if config.write(ctx); config.err != nil {
		return config.err
	}
	config.noteAbsentBiases(zeros)
	g.noteHeadOutside(c)
	wanted := config.get(hf.TieKey)
	if wanted == tree.Of(false) && !g.has(hf.Head) {
		return misfitf("missing-tensor", "", "the config says that the head is not tied, but one of %s and %s is missing", hf.Head, g.prefix+g.embedding)
	}
	config.fail(g.addHead(ctx, c, wanted))
	config.recordRun(ctx)
	return config.err
}

// addBody returns the zeros that stand for the absent biases.
func (g *gpt2) addBody(c *conversion, absent []hf.Parameter) (zeros []tensor.Named) {
	var transposed []tensor.Named
	for _, role := range g.body {
		var transform tensor.Transform
		if parsed, _ := hf.ParseGPT2Name(role); parsed.Conv1D && g.linear {
			transform, transposed = tensor.Transpose{}, append(transposed, g.parts[role].Named)
		}
		c.add(g.prefix+role, g.parts[role], transform)
	}
	for _, bias := range absent {
		weight := g.parts[strings.TrimSuffix(bias.Name, "bias")+"weight"]
		zeros = append(zeros, tensor.Named{Name: g.prefix + bias.Name, Tensor: tensor.Zeros(weight.DType(), bias.Shape)})
	}
	c.Params = append(c.Params, Params(zeros)...)
	if embedding := g.parts[g.embedding]; embedding.Name == hf.Head {
		c.Change(Renamed, "embedding", embeddingRenamed, []tensor.Named{{Name: g.prefix + g.embedding, Tensor: embedding.Tensor}})
	}
	c.Change(Transposed, "linear weights", "Attention and MLP weights go from nn.Linear's layout to that of transformers' Conv1D.", transposed)
	c.Change(Added, "zero biases", "The model has no biases here. GPT2LMHeadModel needs them, and zeros change nothing.", zeros)
	c.Change(LeftOut, "causal masks", "The causal masks are constants that transformers makes itself.", g.constants)
	if len(g.constants) > 0 {
		c.Checks = append(c.Checks, g.checkMasks)
	}
	return zeros
}

// noteHeadOutside warns when the blocks were selected without a head that may differ from the embedding.
func (g *gpt2) noteHeadOutside(c *conversion) {
	parent, isBody := strings.CutSuffix(g.weights.Path, "transformer")
	at := slices.IndexFunc(g.weights.Other, func(t tensor.Named) bool { return t.Name == parent+hf.Head })
	if !isBody || at < 0 || g.has(hf.Head) {
		return
	}
	if tied, known := predictTie(g.weights.Other[at].Tensor, g.parts[g.embedding].Tensor); !tied || !known {
		c.Note(diag.Warnf("head-left-out", "Unless the two are tied, select the part that holds both.",
			"This head lies outside the selected part, so the export uses the embedding in its place.",
		).At(human.Clip(parent+hf.Head, 300)).Ask(option.Select))
	}
}

// checkMasks makes sure that leaving the masks out changes nothing.
func (g *gpt2) checkMasks(ctx context.Context) (Check, error) {
	const detail = "The masks that were left out are the plain lower triangle that transformers builds."
	return Check{Title: "Masks are causal", Detail: detail}, CheckCausal(ctx, g.constants)
}

// CheckCausal refuses, as not-causal, a GPT-2's mask that is not the one which transformers builds.
// A model trained with a sliding window has the same names, and another mask.
func CheckCausal(ctx context.Context, masks []tensor.Named) error {
	seen := map[uint32]bool{}
	for _, mask := range masks {
		checksum := mask.Checksum()
		if mask.Elements() <= 1 || checksum != 0 && seen[checksum] { // masked_bias is a scalar.
			continue
		}
		seen[checksum] = true
		causal, err := isCausal(tensor.WithoutProgress(ctx), mask.Tensor)
		if err != nil {
			return fmt.Errorf("tensor %s: %w", mask.Name, err)
		}
		if !causal {
			return misfitf("not-causal", "", "%s is not the plain causal mask, so GPT2LMHeadModel would attend differently", mask.Name)
		}
	}
	return nil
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
