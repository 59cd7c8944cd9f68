package lora

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
)

// shareUpdate reports whether a head has the update of the embedding that it is tied to, as
// ensure_weight_tying arranges: each of its factors is the transpose of the embedding's other one.
func shareUpdate(ctx context.Context, head, embedding *module) (bool, error) {
	if head == nil || embedding == nil || !head.product || !embedding.product || head.DoRA || embedding.DoRA {
		return false, nil
	}
	sameScale := head.Scale != nil && embedding.Scale != nil && *head.Scale == *embedding.Scale
	if !sameScale || head.Kind != adapter.Linear || embedding.Kind != adapter.Embedding {
		return false, nil
	}
	same, err := head.a.Equal(ctx, embedding.b.Transposed())
	if !same {
		return false, err
	}
	return head.b.Equal(ctx, embedding.a.Transposed())
}

// joinHeadBiases writes the bias that a head like BERT's computes with under its other name too.
// transformers 4 makes the two one parameter whatever the config says, and either may win.
func (m *merged) joinHeadBiases() {
	for _, s := range m.slots {
		parent, isHead := strings.CutSuffix(s.name, ".decoder.bias")
		other := m.byName[parent+".bias"]
		if isHead && other != nil && s.touched() && m.modelType() != "" && m.perToken(other) {
			other.replacement, other.module, other.isBias = s.start(), s.module, s.isBias
		}
	}
}

// encloseBody gives a base that was saved without a head the names that it has beside one.
// transformers 4 refuses a file that mixes the two.
func (m *merged) encloseBody(config adapter.Config, rename *Rename) {
	if !m.headAdded || !slices.Contains(m.slots, m.head) || m.head.name != "lm_head.weight" {
		return
	}
	f, known := hf.ClassifierOf(m.modelType())
	if !known && rename != nil && rename.To == "" && strings.Count(rename.From, ".") == 1 {
		f.Body = rename.From // The adapter was trained with the head, so its names have the prefix.
	}
	if f.Body != "" && !m.hasBody(f) {
		m.addPrefix(f.Body, []string{"lm_head"})
	}
	class := cmp.Or(config.Text("auto_mapping", "base_model_class"), hf.WithLMHead(m.class()))
	if hf.LacksHead(m.class()) && !hf.LacksHead(class) {
		m.config = with(m.config, "architectures", tree.Sequence(tree.List, tree.Of(class)))
	}
}

// addPrefix renames all but the given modules.
func (m *merged) addPrefix(prefix string, outside []string) {
	m.prefix = prefix
	clear(m.byName)
	for _, s := range m.slots {
		if !under(s.name, outside) {
			s.name = prefix + s.name
		}
		m.byName[s.name] = s
	}
}
