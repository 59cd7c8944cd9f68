package model

import (
	"cmp"
	"fmt"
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

// A llama is a state dict that has some trainer's names for a Llama, and nothing else.
type llama struct {
	source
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

func recogniseLlama(s source) (Layout, *diag.Diagnostic) {
	l := &llama{source: s}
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
	case l.settings.Source == "" && modelType.IsSet() && modelType.String() != hf.Llama.ModelType:
		return nil, notLlama("config.json says that it is a " + human.Clip(modelType.String(), 60))
	}
	return l, nil
}

const notLlamaCode = "not-llama"

// RefuseLookAlike turns the doubt about a Llama's look-alike into the error of a job that needs
// to know the model. It is nil for any other doubt, and for a model that brings its own code.
func RefuseLookAlike(doubt *diag.Diagnostic, config tree.Node) error {
	if doubt == nil || doubt.Code != notLlamaCode || config.Get("auto_map").IsSet() {
		return nil
	}
	return diag.Errorf(notLlamaCode, "Export it as it is, and load it with the code that trained it.",
		"%s", strings.TrimSuffix(strings.Replace(doubt.Message, "This", "this", 1), "."))
}

func notLlama(reason string) *diag.Diagnostic {
	return &diag.Diagnostic{
		Severity: diag.Info, Code: notLlamaCode,
		Message: "This resembles a Llama, but " + reason + ". LlamaForCausalLM would compute something else.",
		Fix:     "Load it with the code that trained it.",
	}
}

// nanochat names the model that is most often taken for a Llama. Its names are no trainer's for one.
func (s source) nanochat() *diag.Diagnostic {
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
		return hf.Llama.Name + " (Meta's names)"
	}
	return hf.Llama.Name + " (" + l.trainer.Name + ")"
}

func (*llama) Optional() bool { return true }

func (l *llama) Parameters() (count int64) {
	for _, p := range l.parts {
		count += p.Elements()
	}
	if embedding := l.part(hf.Llama.Embedding); l.head.Tensor != nil && embedding.Tensor != nil {
		if tied, known := predictTie(l.head.Tensor, embedding.Tensor); !tied || !known {
			count += l.head.Elements()
		}
	}
	return count
}
