package model

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// What transformers calls a Llama and its parts.
const (
	llamaType, llamaClass       = "llama", "LlamaForCausalLM"
	llamaPrefix, llamaEmbedding = "model.", "embed_tokens.weight"
)

// A llama is a state dict that has some trainer's names for a Llama, and nothing else.
type llama struct {
	stateDict
	trainer  *train.Trainer
	settings train.Llama

	parts  []llamaPart // in the file's order
	layers int64
	head   tensor.Named
	tables []tensor.Named
	state  []tensor.Named
}

// A llamaPart is a tensor under its own name, with its place in transformers' model.
type llamaPart struct {
	tensor.Named
	block string // "layers.3.", or empty
	role  string // the rest of the name, or a kind of fused projection
}

func recogniseLlama(s stateDict) (Layout, error) {
	l := &llama{stateDict: s}
	l.trainer, l.settings = train.OfLlama(s.checkpoint, s.weights)
	if l.trainer == nil {
		return nil, s.nanochat()
	}
	foreign := l.sort()
	modelType := s.given.Get("model_type")
	switch {
	case len(l.settings.Foreign) > 0:
		return nil, notLlama(l.settings.Source + " has " + human.List(l.settings.Foreign, 4))
	case len(foreign) > 0:
		return nil, notLlama("it also has " + human.List(foreign, 3))
	case l.settings.Source == "" && modelType.IsSet() && modelType.String() != llamaType:
		return nil, notLlama("config.json says that it is a " + human.Clip(modelType.String(), 60))
	}
	return l, nil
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

// sort files each tensor, and returns the names that have no place.
func (l *llama) sort() (foreign []string) {
	taken := map[string]bool{}
	for _, t := range l.weights.Tensors {
		part := l.place(t.Name)
		part.Named = t
		switch {
		case slices.ContainsFunc(l.settings.State, func(start string) bool { return strings.HasPrefix(t.Name, start) }):
			l.state = append(l.state, t)
		case l.settings.Names.Tables.MatchString(t.Name):
			l.tables = append(l.tables, t)
		case part.role == "" || taken[part.block+part.role]:
			foreign = append(foreign, t.Name)
		case part.role == hf.Head:
			l.head = t
		default:
			l.parts = append(l.parts, part)
		}
		taken[part.block+part.role] = true
	}
	return foreign
}

// place returns a part without a role for a name that is not the trainer's.
func (l *llama) place(name string) llamaPart {
	names := l.settings.Names
	rest, inLayer := strings.CutPrefix(name, names.Layers)
	if !inLayer {
		return llamaPart{role: names.Top[name]}
	}
	number, rest, _ := strings.Cut(rest, ".")
	layer, err := strconv.ParseInt(number, 10, 64)
	if err != nil || layer < 0 || layer >= hf.MaxLayers {
		return llamaPart{}
	}
	l.layers = max(l.layers, layer+1)
	return llamaPart{block: fmt.Sprintf("layers.%d.", layer), role: names.InLayer[rest]}
}

// part returns the first part that has one of the names, or one without a tensor.
func (l *llama) part(names ...string) llamaPart {
	if i := slices.IndexFunc(l.parts, func(p llamaPart) bool { return slices.Contains(names, p.block+p.role) }); i >= 0 {
		return l.parts[i]
	}
	return llamaPart{}
}

// ownName returns what the trainer calls a tensor that is missing.
func (l *llama) ownName(name string) string {
	start, names := "", l.settings.Names.Top
	if rest, inLayer := strings.CutPrefix(name, "layers."); inLayer {
		number, role, _ := strings.Cut(rest, ".")
		start, name, names = l.settings.Names.Layers+number+".", role, l.settings.Names.InLayer
	}
	var spellings []string
	for own, role := range names {
		if role == name || role == train.StackedQKV && slices.Contains(projections[:], name) {
			spellings = append(spellings, own)
		}
	}
	return start + slices.MinFunc(spellings, func(a, b string) int { return cmp.Compare(len(a), len(b)) })
}

func (l *llama) Kind() string {
	if l.trainer == train.Unknown {
		return "Llama (Meta's names)"
	}
	return "Llama (" + l.trainer.Name + ")"
}

func (*llama) IsGPT2() bool { return false }

func (l *llama) Parameters() (count int64) {
	for _, p := range l.parts {
		count += p.Elements()
	}
	if embedding := l.part(llamaEmbedding); l.head.Tensor != nil && embedding.Tensor != nil {
		if tied, known := predictTie(l.head.Tensor, embedding.Tensor); !tied || !known {
			count += l.head.Elements()
		}
	}
	return count
}

// projections are the queries, the keys and the values of a layer.
var projections = [3]string{"self_attn.q_proj.weight", "self_attn.k_proj.weight", "self_attn.v_proj.weight"}

func (l *llama) Model(ctx context.Context, answers option.Options) (*Model, error) {
	if l.settings.Err != nil {
		return nil, l.settings.Err
	}
	c, err := l.newConfig(ctx, answers)
	if err != nil {
		return nil, err
	}
	tied, err := l.expectTie(ctx, c)
	if err != nil {
		return nil, err
	}
	m := &Model{Title: "A Hugging Face Llama model", Config: hf.NewConfig(c.node(tied)), Unresolved: c.unanswered(), derived: c.derived}
	if c.heads == 0 { // Neither the order of the rows nor the cut of a fused projection is known.
		return m, nil
	}
	l.addTensors(m, c)
	if err := l.checkShapes(m); err != nil {
		return nil, err
	}
	m.addHead(l.head.Tensor, llamaPrefix+llamaEmbedding, tied)
	m.Describe(Added, hf.ConfigName, "config.json is written from "+strings.Join(append([]string{"the shapes"}, c.read...), " and ")+".")
	m.Findings = c.findings()
	return m, nil
}

func (l *llama) expectTie(ctx context.Context, c *llamaConfig) (bool, error) {
	embedding := l.part(llamaEmbedding)
	tied, stated := c.given.Get(hf.TieKey).Bool()
	switch {
	case l.head.Tensor == nil && !tied && !l.settings.AlwaysTied:
		return false, missingTensor("Llama", l.ownName(hf.Head), "If its head is the embedding, add a config.json that sets tie_word_embeddings.")
	case l.head.Tensor == nil:
		return true, nil
	case !l.head.DType().IsFloat() || !slices.Equal(l.head.Shape(), embedding.Shape()):
		return false, wrongShape("Llama", l.head, embedding.Shape())
	case stated && !tied:
		return false, nil
	}
	return expectTie(ctx, l.head, embedding.Named)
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
			t := Param{Name: llamaPrefix + p.block + role, Source: p.Tensor}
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
			m.Params = append(m.Params, t)
		}
	}
	first := l.part("layers.0.self_attn.o_proj.weight")
	m.Change(Renamed, "names", fmt.Sprintf("The tensors get the names of transformers: %s becomes %s, and so on.",
		first.Name, llamaPrefix+first.block+first.role), all)
	m.Change(Changed, "fused projections", "Each layer's fused projection is split into queries, keys and values.", split)
	m.Change(Changed, "rotary order",
		"In each head of the queries and keys, the even rows go before the odd ones: that is how transformers pairs them.", reordered)
	m.Change(LeftOut, "rotary tables", "The rotary tables are constants that transformers makes itself.", l.tables)
	m.Change(LeftOut, "training state", "The training state is needed only to resume training.", l.state)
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
	byName := map[string]Param{}
	for _, t := range m.Params {
		if _, twice := byName[t.Name]; twice {
			return misfitf("duplicate-name", "", "two tensors of this Llama would both become %s", t.Name)
		}
		byName[t.Name] = t
	}
	for _, p := range trainedParameters(m.Config.Node, "LlamaModel") {
		t, found := byName[llamaPrefix+p.Name]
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
			return wrongShape("Llama", stored.Named, p.Shape)
		}
	}
	return nil
}

func (l *llama) missing(name string) error { return missingTensor("Llama", l.ownName(name), "") }
