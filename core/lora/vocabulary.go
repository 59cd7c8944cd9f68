package lora

import (
	"slices"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/remark"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A vocabulary is the tensors that have a row for each token.
type vocabulary struct {
	embeddings []*slot // one, in all but encoder-decoder and some multimodal models
	head       *slot   // nil while it is not stored and the adapter has no need of it
	headAdded  bool    // the base left it out, as tied
}

func (m *model) findVocabulary() {
	var bySize, heads []*slot
	size, _ := m.option("vocab_size").Int()
	for _, s := range m.slots {
		switch module, leaf := splitLeaf(s.name); {
		case leaf != "weight" || len(s.base.Shape()) != 2 || inLayer(module):
		case namesHead(module):
			heads = append(heads, s)
		case namesOneOf(module, embeddingNames):
			m.embeddings = append(m.embeddings, s)
		case s.base.Shape()[0] == size:
			bySize = append(bySize, s)
		}
	}
	if len(m.embeddings) == 0 {
		m.embeddings = bySize
	}
	if sized := lists.Where(m.embeddings, func(s *slot) bool { return s.base.Shape()[0] == size }); len(sized) > 0 {
		m.embeddings = sized
	}
	for _, s := range heads {
		if len(m.embeddings) > 0 && s.base.Shape()[0] == m.embeddings[0].base.Shape()[0] {
			m.head = s
		}
	}
}

// perToken reports whether a tensor has an entry for each token of the base's vocabulary.
func (m *model) perToken(s *slot) bool {
	if s == m.head || slices.Contains(m.embeddings, s) {
		return true
	}
	module, leaf := splitLeaf(s.name)
	isBias := leaf == "final_logits_bias" || leaf == "bias" && (namesHead(module) || strings.HasSuffix(module, "predictions"))
	return isBias && len(m.embeddings) > 0 && s.base.Elements() == m.embeddings[0].base.Shape()[0]
}

// mayResize reports whether a replacement differs from its base only in the number of tokens.
func (m *model) mayResize(s *slot) bool {
	have, want := s.base.Shape(), s.replacement.Shape()
	return m.perToken(s) && len(have) == len(want) && len(have) > 0 && want[0] > 0 && slices.Equal(have[1:], want[1:])
}

var resized = remark.Kind{
	Code: "lora-vocabulary", Severity: finding.Info,
	Message: "The vocabulary changes from %s to %s tokens.",
	Fix:     "Use the tokenizer that the adapter was trained with.",
}

// resize makes sure that all of the model agrees on the vocabulary, config.json included.
func (j *job) resize(m *model, ownBase bool) error {
	changed := slices.IndexFunc(m.slots, func(s *slot) bool { return !slices.Equal(s.start().Shape(), s.base.Shape()) })
	declared, _ := m.option("vocab_size").Int()
	var before, after int64
	switch {
	case changed >= 0:
		before, after = m.slots[changed].base.Shape()[0], m.slots[changed].start().Shape()[0]
	case ownBase && declared > 0 && len(m.embeddings) == 1 && m.head != nil && m.head.base.Shape()[0] != declared:
		before, after = declared, m.head.base.Shape()[0] // The config is the base's, from before training.
	default:
		return nil
	}
	for _, s := range m.slots {
		if m.perToken(s) && s.base.Elements() > 0 && slices.Contains(s.base.Shape(), before) && !slices.Contains(s.start().Shape(), after) {
			return finding.Problemf("lora-vocabulary", "Resize the base with resize_token_embeddings and save it, or save the adapter with that tensor in modules_to_save.",
				"the adapter changes the vocabulary from %s to %s tokens, and has no new %s", human.Int(before), human.Int(after), s.name)
		}
	}
	if declared > 0 && declared != before {
		return finding.Problemf("lora-vocabulary", "Resize the base with resize_token_embeddings and save it.",
			"the adapter changes the vocabulary, and config.json's vocab_size (%d) is not the embedding's size (%d), so its new value is unknown", declared, before)
	}
	if declared > 0 {
		m.setOption("vocab_size", after)
	}
	j.note(resized, human.Int(before), human.Int(after))
	return nil
}
