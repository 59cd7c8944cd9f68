package model

import (
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

const llamaType = "llama"

// A llama is a state dict that has some trainer's names for a Llama, and nothing else.
type llama struct {
	Layout
	trainer  *train.Trainer
	settings train.Llama
}

func recogniseLlama(s stateDict) (*Layout, error) {
	trainer, settings := train.OfLlama(s.checkpoint, s.weights)
	if trainer == nil {
		return nil, s.nanochat()
	}
	l := &llama{trainer: trainer, settings: settings}
	l.Layout = Layout{
		stateDict: s, family: "Llama", origin: trainer.Name, embedding: "embed_tokens.weight", fill: l.fill,
		prefix: "model.", ownName: settings.Names.Own,
	}
	if trainer == train.Unknown {
		l.origin = "Meta's names"
	}
	foreign, modelType := l.sort(l.roleOf), s.given.Get("model_type")
	switch {
	case len(settings.Foreign) > 0:
		return nil, notLlama(settings.Source + " has " + human.List(settings.Foreign, 4))
	case len(foreign) > 0:
		return nil, notLlama("it also has " + human.List(foreign, 3))
	case settings.Source == "" && modelType.IsSet() && modelType.String() != llamaType:
		return nil, notLlama("config.json says that it is a " + human.Clip(modelType.String(), 60))
	}
	return &l.Layout, nil
}

func notLlama(reason string) error {
	return diag.Errorf("not-llama", "Use it with the code that trained it.",
		"this resembles a Llama, but %s. LlamaForCausalLM would compute something else", reason)
}

// nanochat names the model that is most often taken for a Llama. Its names are no trainer's for one.
func (s stateDict) nanochat() error {
	isLandmark := func(t tensor.Named) bool { return strings.HasSuffix(t.Name, "transformer.h.0.attn.c_q.weight") }
	if !slices.ContainsFunc(s.weights.Tensors, isLandmark) {
		return nil
	}
	return notLlama("it has the layout of nanochat, whose norms, MLP and residual stream are its own")
}

func (l *llama) roleOf(name string) string {
	switch {
	case l.trainer.IsAmongWeights(name):
		return stateRole
	case l.settings.Names.Tables.MatchString(name):
		return constantRole
	}
	return l.settings.Names.Role(name)
}

// projections are the queries, the keys and the values of a layer.
var projections = [3]string{"self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"}

func (l *llama) fill(ctx context.Context, conversion *conversion) error {
	c := &llamaConfig{conversion: conversion, llama: l}
	if err := c.settle(ctx); err != nil {
		return err
	}
	c.write()
	wanted := c.file.Get(hf.TieKey)
	if !l.has(hf.Head) && wanted != tree.Of(true) && !l.settings.AlwaysTied {
		return l.missing(hf.Head, "If its head is the embedding, add a config.json that sets tie_word_embeddings.")
	}
	// Without the heads, neither the order of the rows nor the cut of a fused projection is known.
	if c.Unresolved = c.unanswered(); c.heads != 0 {
		if _, err := l.checkBody(c.expected()); err != nil {
			return err
		}
		c.addBody()
	}
	c.Describe(Added, hf.ConfigName, "config.json is written from "+strings.Join(append([]string{"the shapes"}, c.read...), " and ")+".")
	return l.addHead(ctx, conversion, wanted)
}

// expected lists the parameters of the body as they are stored.
func (c *llamaConfig) expected() (expected []hf.Parameter) {
	for _, p := range trainedParameters(c.Config.Node, "LlamaModel") {
		switch which := slices.Index(projections[:], withinLayer(p.Name)); {
		case which < 0 || !c.settings.Names.Fused:
			expected = append(expected, p)
		case which == 0:
			name := strings.TrimSuffix(p.Name, projections[0]) + train.FusedQKV
			expected = append(expected, hf.Parameter{Name: name, Shape: tensor.Shape{c.queries + 2*c.keys, c.width}})
		}
	}
	return expected
}

func (c *llamaConfig) addBody() {
	var all, split, reordered []tensor.Named
	add := func(role string, p part, steps ...tensor.Transform) {
		if c.settings.AdjacentPairs && slices.Contains(projections[:2], withinLayer(role)) {
			steps = append(steps, tensor.Unpair{Rows: c.headSize})
			reordered = append(reordered, tensor.Named{Name: c.prefix + role, Tensor: tensor.Chain(steps).Apply(p.Tensor)})
		}
		c.add(c.prefix+role, p, steps...)
	}
	for _, role := range c.body {
		p := c.parts[role]
		all = append(all, p.Named)
		if block, isFused := strings.CutSuffix(role, train.FusedQKV); isFused {
			split = append(split, p.Named)
			for i, cut := range c.cuts(p.Name) {
				add(block+projections[i], p, cut)
			}
		} else {
			add(role, p)
		}
	}
	const example = "layers.0.self_attn.o_proj.weight"
	c.Change(Renamed, "names", fmt.Sprintf("The tensors get the names of transformers: %s becomes %s, and so on.", c.parts[example].Name, c.prefix+example), all)
	c.Change(Changed, "fused projections", "Each layer's fused projection is split into queries, keys and values.", split)
	c.Change(Changed, "rotary order",
		"In each head of the queries and keys, the even rows go before the odd ones: that is how transformers pairs them.", reordered)
	c.Change(LeftOut, "rotary tables", "The rotary tables are constants that transformers makes itself.", c.constants)
	c.Change(LeftOut, "training state", "The training state is needed only to resume training.", c.state)
}

// cuts returns where the queries, the keys and the values lie in the fused projection of that name.
func (c *llamaConfig) cuts(name string) []tensor.Rows {
	queries, keys := c.queries, c.keys
	if strings.HasSuffix(name, train.GroupedQKV) {
		queries, keys = queries/c.keyHeads, c.headSize
	}
	group := queries + 2*keys
	return []tensor.Rows{
		{From: 0, To: queries, Of: group}, {From: queries, To: queries + keys, Of: group}, {From: queries + keys, To: group, Of: group},
	}
}

// readRotaryTable returns what older torchtitan's freqs_cis shows. Its row for position 1 holds one turn
// for each pair of a head, by the angle theta^(-pair/pairs). That gives the head size, and theta.
func (l *llama) readRotaryTable(ctx context.Context, queries int64) (train.Llama, error) {
	at := slices.IndexFunc(l.constants, func(t tensor.Named) bool {
		return strings.HasSuffix(t.Name, "freqs_cis") && t.DType() == tensor.C64 && len(t.Shape()) == 2 && t.Shape()[0] > 1
	})
	if at < 0 {
		return train.Llama{}, nil
	}
	table := l.constants[at]
	pairs := table.Shape()[1]
	const mostPairs = 4096
	if pairs == 0 || pairs > mostPairs || queries%(2*pairs) != 0 {
		return train.Llama{}, nil
	}
	shown := train.Llama{Source: table.Name, Heads: queries / (2 * pairs), Context: table.Shape()[0]}
	rows, err := table.Head(ctx, tensor.C64.Bytes(2*pairs))
	if err != nil {
		return shown, fmt.Errorf("tensor %s: %w", table.Name, err)
	}
	part := func(i int64) float64 {
		return float64(math.Float32frombits(binary.LittleEndian.Uint32(rows[4*(2*pairs+i):])))
	}
	angles := make([]float64, pairs)
	for i := range pairs {
		angles[i] = math.Atan2(part(2*i+1), part(2*i))
	}
	if theta, ok := rotaryBase(angles); ok {
		shown.Stated = train.Numerics{Theta: theta, Scaling: train.Scaling{Kind: train.Unscaled}}
	}
	return shown, nil
}

// frequenciesRuleOut holds a base against Meta's rope.freqs, whose 16 bits are too few to give one.
func (l *llama) frequenciesRuleOut(ctx context.Context, theta float64) (ruledOut bool) {
	for _, t := range l.constants {
		if t.Name != "rope.freqs" {
			continue
		}
		// A table that cannot be read rules out nothing, and is not written.
		_ = t.Values(tensor.WithoutProgress(ctx), func(first int64, angles []float64) {
			for i, angle := range angles {
				ratio := angle * math.Pow(theta, float64(first+int64(i))/float64(t.Elements()))
				ruledOut = ruledOut || angle > 0 && math.Abs(ratio-1) > 0.02
			}
		})
	}
	return ruledOut
}

// rotaryBase returns the roundest base that gives all the angles, to float32's precision. Scaled ones have none.
func rotaryBase(angles []float64) (theta float64, ok bool) {
	pairs := float64(len(angles))
	if pairs < 2 {
		return 0, false
	}
	estimate := math.Pow(angles[len(angles)-1], -pairs/(pairs-1))
	for digits := range 7 {
		theta, _ = strconv.ParseFloat(strconv.FormatFloat(estimate, 'e', digits, 64), 64)
		fits := theta > 1
		for i, angle := range angles {
			fits = fits && math.Abs(angle*math.Pow(theta, float64(i)/pairs)-1) < 3e-6
		}
		if fits {
			return theta, true
		}
	}
	return 0, false
}
