package model

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A gpt2 is a state dict that has GPT-2's names and nothing else.
type gpt2 struct {
	stateDict
	gpt2Sizes
	origin  origin
	prefix  string                    // the family's, or empty
	linear  bool                      // the blocks are made of nn.Linear, not of Conv1D
	tensors map[string]*tensor.Tensor // by name without the prefix
	order   []string                  // of tensors, as the file has them
	head    *tensor.Tensor            // nil if there is none
	masks   []tensor.Named

	headIsEmbedding bool // the embedding was saved under the head's name alone
}

// gpt2Sizes settle every shape of a GPT-2.
type gpt2Sizes struct{ Vocab, Positions, Width, Inner, Layers int64 }

// expected lists the parameters of the body, without its prefix.
func (s gpt2Sizes) expected() []hf.Parameter {
	config := tree.NewDict()
	config.Put("model_type", gpt2Type)
	for key, size := range map[string]int64{
		"vocab_size": s.Vocab, "n_positions": s.Positions, "n_embd": s.Width, "n_inner": s.Inner, "n_layer": s.Layers, "n_head": 1,
	} {
		config.Put(key, size)
	}
	return trainedParameters(tree.Of(config), "GPT2Model")
}

func recogniseGPT2(s stateDict) (Layout, error) {
	tensors := s.weights.Tensors
	at := slices.IndexFunc(tensors, func(t tensor.Named) bool {
		return strings.TrimPrefix(t.Name, hf.GPT2Prefix) == hf.GPT2Landmark
	})
	modelType := s.given.Get("model_type")
	isAnotherClass := modelType.IsSet() && modelType.String() != gpt2Type && s.given.Get("architectures").IsSet()
	if at < 0 || isAnotherClass {
		return nil, s.gpt2Inside()
	}
	prefix := strings.TrimSuffix(tensors[at].Name, hf.GPT2Landmark)
	from := originOf(s)
	if from.name == minGPT {
		s.given = tree.Node{}
	}
	g := &gpt2{stateDict: s, origin: from, prefix: prefix, tensors: map[string]*tensor.Tensor{}}
	if doubt := g.read(); doubt != "" {
		return nil, diag.Errorf("not-gpt2", "Load it with the code that trained it.", "this resembles GPT-2, but %s", doubt)
	}
	return g, nil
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

// read sorts and measures the tensors, or says why they are no GPT-2.
func (g *gpt2) read() (doubt string) {
	if sign := g.origin.otherCode(g.given); sign != "" {
		return sign
	}
	if foreign := g.sort(); len(foreign) > 0 {
		return "it also has " + human.List(foreign, 3)
	}
	if g.embedding() == nil && g.head != nil {
		g.tensors[hf.GPT2Embedding], g.order = g.head, append(g.order, hf.GPT2Embedding)
		g.head, g.headIsEmbedding = nil, true
	}
	return g.measure()
}

func (g *gpt2) embedding() *tensor.Tensor { return g.tensors[hf.GPT2Embedding] }

// sort files each tensor as a parameter, a mask or the head, and returns the names that are none of these.
func (g *gpt2) sort() (foreign []string) {
	for _, t := range g.weights.Tensors {
		name, prefixed := strings.CutPrefix(t.Name, g.prefix)
		parsed, isParameter := hf.ParseGPT2Name(name)
		switch {
		case t.Name == hf.Head && g.head == nil:
			g.head = t.Tensor
		case prefixed && hf.IsGPT2Mask(name):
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
	for _, name := range []string{hf.GPT2Embedding, "wpe.weight", hf.GPT2Landmark, "h.0.mlp.c_fc.weight"} {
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

func (g *gpt2) Kind() string { return "GPT-2 (" + g.origin.name + ")" }

func (*gpt2) IsGPT2() bool { return true }

func (g *gpt2) Parameters() (count int64) {
	for _, t := range g.tensors {
		count += t.Elements()
	}
	if tied, known := predictTie(g.head, g.embedding()); known && !tied {
		count += g.head.Elements()
	}
	return count
}

const gpt2Type = "gpt2"

func (g *gpt2) Model(ctx context.Context, answers option.Options) (*Model, error) {
	if err := g.checkShapes(); err != nil {
		return nil, err
	}
	config, err := g.newConfig(ctx, answers)
	if err != nil {
		return nil, err
	}
	embedding := tensor.Named{Name: g.prefix + hf.GPT2Embedding, Tensor: g.embedding()}
	tied, err := expectTie(ctx, tensor.Named{Name: hf.Head, Tensor: g.head}, embedding)
	if err != nil {
		return nil, err
	}
	if wanted, stated := config.fields.Get(hf.TieKey).Bool(); stated && !wanted {
		tied = false
	}
	if !tied && g.head == nil {
		return nil, misfitf("missing-tensor", "", "the config says that the head is not tied, but one of %s and %s is missing", hf.Head, embedding.Name)
	}
	m := &Model{
		Title: "A Hugging Face GPT-2 model", Config: hf.NewConfig(config.node(tied)), Unresolved: config.unanswered, derived: config.derived,
		Findings: append(config.findings, g.noteHeadOutside()...),
	}
	g.addTensors(m)
	m.addHead(g.head, embedding.Name, tied)
	m.Changes = append(m.Changes, config.changes...)
	return m, nil
}

// checkShapes refuses a GPT-2 that is incomplete or contradicts itself.
func (g *gpt2) checkShapes() error {

	inSomeLayer := map[string]bool{}
	for name := range g.tensors {
		inSomeLayer[withinLayer(name)] = true
	}
	for _, p := range g.expected() {
		t := g.tensors[p.Name]
		if p.Conv1D && g.linear {
			p.Shape = tensor.Shape{p.Shape[1], p.Shape[0]}
		}
		switch {
		case t != nil:
			if err := checkShape("GPT-2", tensor.Named{Name: g.prefix + p.Name, Tensor: t}, p.Shape); err != nil {
				return err
			}
		case !strings.HasSuffix(p.Name, ".bias") || inSomeLayer[withinLayer(p.Name)]: // bias=False holds for all layers alike.
			return missingTensor("GPT-2", g.prefix+p.Name, "")
		}
	}
	if g.head != nil {
		return checkShape("GPT-2", tensor.Named{Name: hf.Head, Tensor: g.head}, tensor.Shape{g.Vocab, g.Width})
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
		t := Param{Name: g.prefix + name, Source: g.tensors[name]}
		if parsed, _ := hf.ParseGPT2Name(name); parsed.Conv1D && g.linear {
			t.Transform = tensor.Transpose{}
			transposed = append(transposed, tensor.Named{Name: t.Name, Tensor: t.Source})
		}
		m.Params = append(m.Params, t)
	}
	for _, p := range g.expected() {
		if g.tensors[p.Name] == nil {
			weight := g.tensors[strings.TrimSuffix(p.Name, "bias")+"weight"]
			bias := tensor.Named{Name: g.prefix + p.Name, Tensor: tensor.Zeros(weight.DType(), p.Shape)}
			m.Params, zeros = append(m.Params, Param{Name: bias.Name, Source: bias.Tensor}), append(zeros, bias)
		}
	}
	if g.headIsEmbedding {
		m.Change(Renamed, "embedding", "The tied embedding was saved as "+hf.Head+" alone, and gets its own name back.",
			[]tensor.Named{{Name: g.prefix + hf.GPT2Embedding, Tensor: g.embedding()}})
	}
	m.Change(Transposed, "linear weights",
		"Attention and MLP weights go from nn.Linear's layout to that of transformers' Conv1D.", transposed)
	m.Change(Added, "zero biases", "The model has no biases here. GPT2LMHeadModel needs them, and zeros change nothing.", zeros)
	m.Change(LeftOut, "causal masks", "The causal masks are constants that transformers makes itself.", g.masks)
	if len(g.masks) > 0 {
		m.Checks = append(m.Checks, g.checkMasks)
	}
}

// checkMasks makes sure that leaving the masks out changes nothing.
func (g *gpt2) checkMasks(ctx context.Context) (Check, error) {
	return Check{
		Title: "Masks are causal", Detail: "The masks that were left out are the plain lower triangle that transformers builds.",
	}, CheckCausal(ctx, g.masks)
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
