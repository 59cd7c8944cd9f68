package lora

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

const modelConfigName = "config.json"

// A slot is one tensor of the merged model.
type slot struct {
	name string
	base *tensor.Tensor
	// replacement is the adapter's whole tensor, which takes the base's place.
	replacement *tensor.Tensor
	// private says that it comes from modules_to_save, so a tied tensor does not see it.
	private bool
	// shared is the adapter's copy of the base tensor, which a tied tensor does see.
	shared *tensor.Tensor
	// module updates this weight, or this bias if isBias.
	module *module
	isBias bool
}

// start returns the tensor before any low-rank update.
func (s *slot) start() *tensor.Tensor {
	if s.replacement != nil {
		return s.replacement
	}
	return s.base
}

func (s *slot) touched() bool { return s.replacement != nil || s.module != nil }

// A merged is a base with an adapter fitted to it.
type merged struct {
	slots  []*slot
	byName map[string]*slot
	config checkpoint.Node // its config.json, or absent
	vocabulary
	classifier

	match    Match
	misfits  []string // the mismatched, with their shapes
	untied   []*slot  // tensors that were tied and now differ
	orphaned string   // the first name that was looked for in vain
}

func newModel(base *state) (*merged, error) {
	config, err := base.JSON(modelConfigName)
	if err != nil {
		return nil, err
	}
	m := &merged{byName: map[string]*slot{}, config: config, match: newMatch()}
	for _, e := range base.entries {
		if e.key.Part.IsLoRA() || e.key.Part == adapter.Saved {
			continue
		}
		name := base.plainName(e.key)
		if m.byName[name] != nil {
			return nil, diag.Errorf("duplicate-name", "Save the state again from one model.", "%s has two tensors that would both be called %s", base.Name, human.Clip(name, 200))
		}
		m.add(&slot{name: name, base: e.Tensor})
	}
	m.findVocabulary()
	return m, nil
}

func newMatch() Match {
	return Match{Missing: []string{}, Unexpected: []string{}, Mismatched: []string{}}
}

func (m *merged) add(s *slot) *slot {
	m.slots, m.byName[s.name] = append(m.slots, s), s
	return s
}

// class returns the model's class in transformers, or "".
func (m *merged) class() string {
	class, _ := m.config.Get("architectures").At(0).Text()
	return class
}

func (m *merged) modelType() string {
	modelType, _ := m.config.Get("model_type").Text()
	return modelType
}

// vocabSize reads config.json, where a multimodal model keeps its text options one level down.
func (m *merged) vocabSize() checkpoint.Node {
	const name = "vocab_size"
	if value := m.config.Get(name); value.IsSet() {
		return value
	}
	return m.config.Get("text_config", name)
}

func (m *merged) setOption(name string, value any) {
	text := m.config.Get("text_config")
	if text.Kind() == tree.Dict {
		text = with(text, name, value)
		m.config = with(m.config, "text_config", text)
	}
	if m.config.Kind() == tree.Dict && (m.config.Get(name).Exists() || text.Kind() != tree.Dict || name == tieOption) {
		m.config = with(m.config, name, value)
	}
}

// with returns a copy of a dict in which a key has a new value.
func with(dict tree.Node, key string, value any) tree.Node {
	changed := tree.Copy(dict)
	changed.Put(key, value)
	return tree.Of(changed)
}
