package lora

import (
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A vocabulary is the tensors that have a row for each token.
type vocabulary struct {
	embeddings []*slot // one, in all but encoder-decoder and some multimodal models
	head       *slot   // nil while it is not stored and the adapter has no need of it
	headAdded  bool    // the base left it out, as tied
	headBias   *slot   // the head's bias, if the base left that out
}

func (m *merged) findVocabulary() {
	m.vocabulary = vocabulary{}
	var bySize, heads []*slot
	size, _ := m.vocabSize().Int()
	likeHead := func(s *slot) bool {
		head := m.byName["lm_head.weight"]
		return head != nil && slices.Equal(s.base.Shape(), head.base.Shape())
	}
	for _, s := range m.slots {
		switch module, leaf := splitLeaf(s.name); {
		case leaf != "weight" || len(s.base.Shape()) != 2 || inLayer(module):
		case hf.NamesHead(module):
			heads = append(heads, s)
		case hf.NamesEmbedding(module):
			m.embeddings = append(m.embeddings, s)
		case s.base.Shape()[0] == size || likeHead(s):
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
func (m *merged) perToken(s *slot) bool {
	if s == m.head || slices.Contains(m.embeddings, s) {
		return true
	}
	module, leaf := splitLeaf(s.name)
	isBias := leaf == "final_logits_bias" || leaf == "bias" && (hf.NamesHead(module) || strings.HasSuffix(module, "predictions"))
	return isBias && len(m.embeddings) > 0 && s.base.Elements() == m.embeddings[0].base.Shape()[0]
}

// mayResize reports whether a replacement differs from its base only in the number of tokens.
func (m *merged) mayResize(s *slot) bool {
	have, want := s.base.Shape(), s.replacement.Shape()
	return m.perToken(s) && len(have) == len(want) && len(have) > 0 && want[0] > 0 && slices.Equal(have[1:], want[1:])
}

// outgrown returns the number of tokens that the weights have, if config.json declares another. Otherwise it is 0.
func (m *merged) outgrown() int64 {
	declared, _ := m.vocabSize().Int()
	fits := func(s *slot) bool {
		return len(s.base.Shape()) == 2 && s.base.Shape()[0] == declared && !inLayer(s.name)
	}
	differs := func(s *slot) bool { return s.base.Shape()[0] != m.embeddings[0].base.Shape()[0] }
	if declared <= 0 || len(m.embeddings) == 0 || slices.ContainsFunc(m.slots, fits) || slices.ContainsFunc(m.embeddings, differs) {
		return 0
	}
	return m.embeddings[0].base.Shape()[0]
}

// findResized holds a full state against the config.json that came with base. As in
// PEFT's save_pretrained, a resized embedding and head belong to the adapter.
func (a *selection) findResized(base *state) error {
	if _, given := base.File(modelConfigName); !given || a.role != RoleFull {
		return nil
	}
	m, err := newModel(a.state)
	if err != nil {
		return err
	}
	if m.config, err = base.JSON(modelConfigName); err != nil {
		return err
	}
	m.findVocabulary()
	a.resized = map[string]bool{}
	if m.outgrown() == 0 {
		return nil
	}
	isShared := func(s *slot) bool { return strings.HasSuffix(s.name, "shared.weight") }
	for _, s := range m.slots {
		// An encoder and a decoder only repeat the embedding that they share.
		repeated := slices.Contains(m.embeddings, s) && !isShared(s) && slices.ContainsFunc(m.embeddings, isShared)
		a.resized[s.name] = m.perToken(s) && !repeated
	}
	return nil
}

// padLogitsBias grows the buffer of BART and its kin as resize_token_embeddings does. PEFT never saves it.
func (m *merged) padLogitsBias(before, after int64) {
	s := m.byName["final_logits_bias"]
	if s == nil || s.touched() || after <= before || !slices.Equal(s.base.Shape(), tensor.Shape{1, before}) {
		return
	}
	s.replacement = tensor.Gather(s.base.DType(), tensor.Shape{1, after}, []tensor.Piece{
		{Offset: []int64{0, 0}, Tensor: s.base},
		{Offset: []int64{0, before}, Tensor: tensor.Zeros(s.base.DType(), tensor.Shape{1, after - before})},
	})
}

var resized = diag.Template{
	Code: "lora-vocabulary", Severity: diag.Info,
	Message: "The vocabulary changes from %s to %s tokens.",
	Fix:     "Use the tokenizer that the adapter was trained with.",
}

// resize makes sure that all of the model agrees on the vocabulary, config.json included.
func (j *job) resize(m *merged, ownBase bool) error {
	changed := slices.IndexFunc(m.slots, func(s *slot) bool { return !slices.Equal(s.start().Shape(), s.base.Shape()) })
	declared, _ := m.vocabSize().Int()
	var before, after int64
	switch {
	case changed >= 0:
		before, after = m.slots[changed].base.Shape()[0], m.slots[changed].start().Shape()[0]
	case ownBase && m.outgrown() > 0:
		before, after = declared, m.outgrown() // The config is the base's, from before training.
	default:
		return nil
	}
	m.padLogitsBias(before, after)
	for _, s := range m.slots {
		if m.perToken(s) && s.base.Elements() > 0 && slices.Contains(s.base.Shape(), before) && !slices.Contains(s.start().Shape(), after) {
			return diag.Errorf("lora-vocabulary", "Resize the base with resize_token_embeddings and save it, or save the adapter with that tensor in modules_to_save.",
				"the adapter changes the vocabulary from %s to %s tokens, and has no new %s", human.Int(before), human.Int(after), s.name)
		}
	}
	if declared > 0 && declared != before {
		return diag.Errorf("lora-vocabulary", "Resize the base with resize_token_embeddings and save it.",
			"the adapter changes the vocabulary, and config.json's vocab_size (%d) is not the embedding's size (%d), so its new value is unknown", declared, before)
	}
	if declared > 0 {
		m.setOption("vocab_size", after)
	}
	if decoder, _ := m.config.Get("decoder_vocab_size").Int(); decoder == before { // Marian's
		m.setOption("decoder_vocab_size", after)
	}
	j.note(resized, human.Int(before), human.Int(after))
	return nil
}
