package lora

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

const tieOption = "tie_word_embeddings"

// configTies reports whether transformers may tie the head to the embedding.
// It leaves the option out of config.json when that is true.
func (m *merged) configTies() bool {
	tied, given := m.tieSetting()
	return tied || !given && m.config.Get("model_type").IsSet()
}

// tieSetting reads the option, which a multimodal model has twice. transformers 4 goes by the one in
// text_config, and transformers 5 ties if either says so.
func (m *merged) tieSetting() (tied, given bool) {
	top, givenAtTop := m.config.Get(tieOption).Bool()
	text, givenInText := m.config.Get("text_config", tieOption).Bool()
	lacksHead := m.head == nil || m.headAdded
	if m.config.Get("text_config").Len() > 0 && !givenInText && !top && lacksHead {
		return false, false // The text model's default may be to tie, and the missing head says that it is.
	}
	return top || text, givenAtTop || givenInText
}

// unstoredHead adds the head that a tied base leaves out, if name can be that head's.
func (m *merged) unstoredHead(name string) *slot {
	prefix, isHead := strings.CutSuffix(name, cmp.Or(hf.OwnHeadName(m.class()), "lm_head")+".weight")
	if !isHead || m.head != nil || len(m.embeddings) != 1 || !m.configTies() {
		return nil
	}
	if rest, ok := strings.CutPrefix(m.embeddings[0].name, prefix); !ok || prefix != "" && strings.Count(rest, ".") < 2 {
		return nil
	}
	if prefix == "" && strings.HasPrefix(m.embeddings[0].name, "language_model.model.") {
		name = "language_model." + name
	}
	m.head, m.headAdded = m.add(&slot{name: name, base: m.embeddings[0].base}), true
	return m.head
}

// unstoredBias adds the bias of a head like BERT's, which the tie makes the same as its parent's.
func (m *merged) unstoredBias(name string) *slot {
	parent, ok := strings.CutSuffix(name, ".decoder.bias")
	own := m.byName[parent+".bias"]
	if !ok || own == nil || m.byName[name] != nil || !m.configTies() {
		return nil
	}
	m.headBias = m.add(&slot{name: name, base: own.base, replacement: own.replacement})
	return m.headBias
}

// keepHead gives a tied head that is not stored a slot, so that it keeps its weight while the embedding changes.
func (m *merged) keepHead(config adapter.Config) error {
	class := m.class()
	if class == "" || hf.LacksHead(class) { // The adapter may have been trained with a head on top.
		class = cmp.Or(config.Text("auto_mapping", "base_model_class"), class)
		if config.Text("task_type") == "CAUSAL_LM" {
			class += "ForCausalLM"
		}
	}
	switch {
	case hf.LacksHead(class), m.unstoredHead(hf.OwnHeadName(class)+".weight") != nil:
		return nil
	case hf.TiesLMHead(class, m.embeddings[0].name) && m.unstoredHead("lm_head.weight") != nil:
		return nil
	}
	return cannotUntie("depickle does not know what this architecture calls its head")
}

func cannotUntie(reason string) error {
	return diag.Errorf("lora-tied", "Keep the adapter separate, or untie the base in transformers, save it, and merge into that.",
		"the adapter changes one of two tied weights, and they cannot be untied: %s", reason)
}

func (m *merged) prepareToUntie(config adapter.Config) error {
	ownChange := func(s *slot) bool { return s != nil && (s.module != nil || s.private) }
	embeddingChanges := slices.ContainsFunc(m.embeddings, ownChange)
	parting := m.configTies() && (embeddingChanges || ownChange(m.head))
	switch seq2seq, _ := m.config.Get("is_encoder_decoder").Bool(); {
	case seq2seq && hf.OwnHeadName(m.class()) == "" && (embeddingChanges || parting):
		return cannotUntie("an encoder-decoder model shares its embedding more widely, and tie_word_embeddings may change its arithmetic")
	case m.configTies() && len(m.embeddings) == 0 && ownChange(m.byName["lm_head.weight"]) && m.vocabSize().IsSet():
		return cannotUntie("the base stores only the head, and the name of its embedding is unknown")
	case parting && m.head == nil:
		return m.keepHead(config)
	case parting && len(m.embeddings) > 1:
		return cannotUntie("the model has several embeddings, and it is unknown which the head shares")
	}
	return nil
}

// followTies makes each tied tensor what it was in the adapted model: an update
// or a module's own copy changes one of them, and a new base weight all of them.
func (m *merged) followTies(ctx context.Context, config adapter.Config) error {
	ctx = tensor.WithoutProgress(ctx)
	if err := m.prepareToUntie(config); err != nil {
		return err
	}
	groups, err := m.tiedGroups(ctx)
	if err != nil {
		return err
	}
	for _, group := range groups {
		updated := lists.Where(group, func(s *slot) bool { return s.module != nil })
		if config.TiesTargets() && len(updated) > 0 && len(updated) < len(group) {
			return diag.Errorf("lora-option", "Save the adapter again with PEFT, which writes the update for each side.",
				"%s sets ensure_weight_tying, and of the tied weights only %s has an update", config.Source(), updated[0].name)
		}
		if err := m.followTie(ctx, group); err != nil {
			return err
		}
	}
	return nil
}

// tiedGroups lists the sets of tied tensors of which the adapter touches any.
func (m *merged) tiedGroups(ctx context.Context) (_ [][]*slot, err error) {
	identity := func(s *slot) any { return s.base.Identity() }
	if tied, given := m.tieSetting(); m.head != nil {
		embedding, shared := m.embeddings[0], false
		// Only their values show that the two were tied, if a distributed checkpoint stored each.
		if (m.configTies() || !m.config.Exists()) && (m.head.touched() || embedding.touched()) {
			if shared, err = equalTensors(ctx, m.head.base, embedding.base); err != nil {
				return nil, err
			}
			if tied && !shared { // The base contradicts its config, which must not undo the merge.
				m.untied = append(m.untied, m.head, embedding)
			}
		}
		identity = func(s *slot) any {
			switch {
			case s == m.head && shared:
				return embedding.base.Identity()
			case s == m.head && given && !tied:
				return s
			}
			return s.base.Identity()
		}
	}
	return lists.Where(lists.GroupBy(m.slots, identity), func(group []*slot) bool {
		return len(group) > 1 && slices.ContainsFunc(group, (*slot).touched)
	}), nil
}

func (m *merged) followTie(ctx context.Context, group []*slot) error {
	if i := slices.IndexFunc(group, func(s *slot) bool { return s.shared != nil }); i >= 0 {
		for _, s := range group {
			s.replacement = cmp.Or(s.replacement, group[i].shared)
		}
	}
	sameUpdate := false
	if len(group) == 2 && slices.Contains(group, m.head) && slices.Contains(group, m.embeddings[0]) {
		var err error
		if sameUpdate, err = shareUpdate(ctx, m.head.module, m.embeddings[0].module); err != nil {
			return about(m.head.name, err)
		}
	}
	for _, s := range group {
		equal, err := equalTensors(ctx, s.start(), group[0].start())
		if err != nil {
			return about(s.name, err)
		}
		if !equal || s.module != nil && !sameUpdate {
			m.untied = append(m.untied, group...)
			return nil
		}
	}
	if m.headAdded && slices.Contains(group, m.head) {
		m.slots = slices.DeleteFunc(m.slots, func(s *slot) bool { return s == m.head })
	}
	return nil
}

func equalTensors(ctx context.Context, x, y *tensor.Tensor) (bool, error) {
	if x.Identity() == y.Identity() {
		return true, nil
	}
	return x.Equal(ctx, y)
}

var (
	untiedInConfig = diag.Template{
		Code: "lora-untied", Severity: diag.Info,
		Message: "%s was tied to %s, and the adapter makes them differ. Both are written, with tie_word_embeddings: false.",
	}
	untiedWithoutConfig = diag.Template{
		Code: "lora-untied", Severity: diag.Warning,
		Message: "These weights were tied, and the adapter makes them differ: %s.",
		Fix:     "Load the result into a model that does not tie them, or one will overwrite the other.",
	}
	maybeTied = diag.Template{
		Code: "lora-maybe-tied", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "The adapter changes %s, and without config.json it is unknown whether the model ties it to its head or embedding.",
	}
)

// untie records in config.json, or else in a warning, that tied weights have parted.
func (j *job) untie(m *merged) {
	others := m.untied
	if m.configTies() && slices.Contains(m.untied, m.head) {
		m.unstoredBias(strings.TrimSuffix(m.head.name, "weight") + "bias")
		m.setOption(tieOption, false)
		j.note(untiedInConfig, m.head.name, m.embeddings[0].name)
		others = slices.DeleteFunc(slices.Clone(others), m.perToken)
	} else if !slices.Contains(m.untied, m.headBias) {
		m.slots = slices.DeleteFunc(m.slots, func(s *slot) bool { return s == m.headBias })
	}
	var names []string
	for _, s := range others {
		names = append(names, s.name)
	}
	j.noteAll(untiedWithoutConfig, names)
	if i := slices.IndexFunc(m.embeddings, (*slot).touched); i >= 0 && m.head == nil && !m.config.Exists() {
		j.note(maybeTied, human.Clip(m.embeddings[i].name, 200))
	}
}
