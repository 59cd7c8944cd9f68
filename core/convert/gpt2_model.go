package convert

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/tensor"
	"depickle/internal/human"
)

const (
	headName      = "lm_head.weight"
	embeddingName = "wte.weight"
	landmark      = "h.0.attn.c_attn.weight"
)

// A gpt2 is a state dict that has GPT-2's names and nothing else.
type gpt2 struct {
	sizes
	origin  origin
	prefix  string                    // "transformer.", or empty
	linear  bool                      // the blocks are made of nn.Linear, not of Conv1D
	tensors map[string]*tensor.Tensor // by name without the prefix
	order   []string                  // of tensors, as the file has them
	head    *tensor.Tensor            // nil if there is none
	masks   []tensor.Named

	headIsEmbedding bool // the embedding was saved under the head's name alone
}

type sizes struct{ vocab, positions, width, inner, layers int64 }

// A parameter is one tensor that GPT2LMHeadModel expects.
type parameter struct {
	name   string
	shape  tensor.Shape
	conv1D bool // a weight that nn.Linear stores the other way round
}

func (s sizes) parameters() []parameter {
	all := []parameter{{name: embeddingName, shape: tensor.Shape{s.vocab, s.width}}, {name: "wpe.weight", shape: tensor.Shape{s.positions, s.width}}}
	module := func(name string, weight ...int64) {
		all = append(all,
			parameter{name: name + ".weight", shape: weight, conv1D: len(weight) == 2},
			parameter{name: name + ".bias", shape: weight[len(weight)-1:]})
	}
	for layer := range s.layers {
		block := fmt.Sprintf("h.%d.", layer)
		module(block+"ln_1", s.width)
		module(block+"attn.c_attn", s.width, 3*s.width)
		module(block+"attn.c_proj", s.width, s.width)
		module(block+"ln_2", s.width)
		module(block+"mlp.c_fc", s.width, s.inner)
		module(block+"mlp.c_proj", s.inner, s.width)
	}
	module("ln_f", s.width)
	return all
}

var (
	parameterName = regexp.MustCompile(`^(?:(?:wte|wpe)\.weight|(?:ln_f|h\.(0|[1-9]\d{0,3})\.(?:ln_[12]|attn\.c_attn|attn\.c_proj|mlp\.c_fc|mlp\.c_proj))\.(?:weight|bias))$`)
	maskName      = regexp.MustCompile(`^h\.\d+\.attn\.(?:masked_)?bias$`)
)

// recognise returns the GPT-2 that the tensors make up. If they only resemble one, doubt says why.
func recognise(c *checkpoint.Checkpoint, weights *checkpoint.Weights, given checkpoint.Node) (_ *gpt2, doubt string) {
	tensors := weights.Tensors
	at := slices.IndexFunc(tensors, func(t tensor.Named) bool { return strings.TrimPrefix(t.Name, "transformer.") == landmark })
	if modelType := given.Get("model_type"); at < 0 || modelType.IsSet() && modelType.String() != "gpt2" && given.Get("architectures").IsSet() {
		return nil, ""
	}
	m := &gpt2{origin: originOf(c, weights, given), prefix: strings.TrimSuffix(tensors[at].Name, landmark), tensors: map[string]*tensor.Tensor{}}
	if sign := m.origin.otherCode(given); sign != "" {
		return nil, sign
	}
	if foreign := m.sort(tensors); len(foreign) > 0 {
		return nil, "it also has " + human.List(foreign, 3)
	}
	if m.tensors[embeddingName] == nil && m.head != nil {
		m.tensors[embeddingName], m.order = m.head, append(m.order, embeddingName)
		m.head, m.headIsEmbedding = nil, true
	}
	if doubt := m.measure(); doubt != "" {
		return nil, doubt
	}
	return m, ""
}

// findInside returns the start of the names under which a larger model holds a GPT-2.
func findInside(tensors []tensor.Named) (prefix string, found bool) {
	for _, t := range tensors {
		if prefix, found = strings.CutSuffix(t.Name, ".transformer."+landmark); found {
			return prefix, true
		}
	}
	return "", false
}

// sort files each tensor as a parameter, a mask or the head, and returns the names that are none of these.
func (m *gpt2) sort(tensors []tensor.Named) (foreign []string) {
	for _, t := range tensors {
		name, prefixed := strings.CutPrefix(t.Name, m.prefix)
		switch match := parameterName.FindStringSubmatch(name); {
		case t.Name == headName && m.head == nil:
			m.head = t.Tensor
		case prefixed && maskName.MatchString(name):
			m.masks = append(m.masks, t)
		case prefixed && match != nil && m.tensors[name] == nil:
			m.tensors[name], m.order = t.Tensor, append(m.order, name)
			layer, _ := strconv.ParseInt(match[1], 10, 64)
			m.layers = max(m.layers, layer+1)
		default:
			foreign = append(foreign, t.Name)
		}
	}
	return foreign
}

// measure reads the sizes off the shapes. The layout comes from c_attn, once for
// the whole model, because attn.c_proj is square and cannot tell.
func (m *gpt2) measure() (doubt string) {
	var shapes []tensor.Shape
	for _, name := range []string{embeddingName, "wpe.weight", landmark, "h.0.mlp.c_fc.weight"} {
		t := m.tensors[name]
		if t == nil || len(t.Shape()) != 2 || t.Elements() == 0 || !t.DType().IsFloat() {
			return "it has no floating-point matrix " + m.prefix + name
		}
		shapes = append(shapes, t.Shape())
	}
	m.vocab, m.width, m.positions = shapes[0][0], shapes[0][1], shapes[1][0]
	switch attention, mlp := shapes[2], shapes[3]; {
	case slices.Equal(attention, tensor.Shape{3 * m.width, m.width}):
		m.linear, m.inner = true, mlp[0]
	case slices.Equal(attention, tensor.Shape{m.width, 3 * m.width}):
		m.inner = mlp[1]
	default:
		return fmt.Sprintf("its c_attn has the shape %s, which is not three times the width of %d", attention, m.width)
	}
	return ""
}

// predictTie says whether the head is the embedding, as far as the headers know.
func (m *gpt2) predictTie() (tied, known bool) {
	embedding := m.tensors[embeddingName]
	switch {
	case m.head == nil || m.head.Identity() == embedding.Identity():
		return true, true
	case m.head.DType() != embedding.DType() || !slices.Equal(m.head.Shape(), embedding.Shape()) || m.head.Err() != nil:
		return false, true
	}
	return m.head.Checksum() == embedding.Checksum(), m.head.Checksum() != 0 && embedding.Checksum() != 0
}
