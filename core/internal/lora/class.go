package lora

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// This file follows what an adapter changes beyond single weights: the model's class, its ties and its vocabulary.

// taskEndings are how the classes that PEFT's task_type stands for end.
var taskEndings = map[string][]string{
	"CAUSAL_LM": {"ForCausalLM", "LMHeadModel"}, "SEQ_2_SEQ_LM": {"ForConditionalGeneration"}, "QUESTION_ANS": {"ForQuestionAnswering"},
	"SEQ_CLS": {"ForSequenceClassification"}, "TOKEN_CLS": {"ForTokenClassification"},
}

// trainedClass returns the class that the adapter records, or else the base's.
func (am *adaptedModel) trainedClass(config adapter.Config) *hf.Class {
	names, endings := hf.ClassNames(am.Config.Node), taskEndings[config.Text("task_type")]
	i := slices.IndexFunc(names, func(name string) bool {
		return name == config.Text("auto_mapping", "base_model_class") ||
			slices.ContainsFunc(endings, func(ending string) bool { return strings.HasSuffix(name, ending) })
	})
	if i < 0 || names[i] == am.class.Name || am.class.Guessed {
		return am.class
	}
	class, _ := hf.ClassNamed(am.Config.Node, names[i])
	return class
}

// takeHead makes the model the class that the adapter was trained in, if the adapter holds that class's head or changes it.
// A base, or a full state's config.json, is usually that of the model that training started from.
func (am *adaptedModel) takeHead(a *selection) error {
	held, named := map[string]*tensor.Tensor{}, map[string]bool{}
	for _, e := range a.nonLoRATensors() {
		held[e.Key.Name], named[e.Key.Name] = e.Tensor, true
	}
	for _, m := range a.modules {
		named[join(m.Name, "weight")] = true
	}
	class := am.trainedClass(a.config)
	var last *hf.Parameter // of the head's matrices that the adapter holds
	for i, p := range class.Parameters {
		if t := held[p.Name]; t != nil && len(t.Shape()) == 2 && len(p.Shape) == 2 && class.HasHead() && !strings.HasPrefix(p.Name, class.Prefix) {
			last = &class.Parameters[i]
		}
	}
	gainsLMHead := class.Head != "" && !am.class.HasHead() && (named[class.Head+".weight"] || named[class.Embedding+".weight"])
	if !gainsLMHead && (class.Head != "" || last == nil) {
		return nil
	}
	if strings.HasSuffix(class.Name, "Classification") {
		labels := held[last.Name].Shape()[0]
		if labels > mostLabels || labels < 1 || labels == last.Shape[0] && class == am.class {
			return nil
		}
		if beside, _ := a.Config(); labels != int64(beside.Node.Get("id2label").Len()) {
			am.nameLabels(labels)
		}
		class, _ = hf.ClassNamed(am.Config.Node, class.Name)
	}
	return am.changeClass(class, held)
}

// changeClass drops what the class has no use for, and makes room for the head that the adapter holds, in the dtype of the body.
func (am *adaptedModel) changeClass(class *hf.Class, held map[string]*tensor.Tensor) error {
	am.Config = am.Config.With("architectures", tree.Sequence(tree.List, tree.Of(class.Name)))
	am.setClass(class)
	dtype := tensor.F32
	am.slots = slices.DeleteFunc(am.slots, func(s *slot) bool {
		if inLayer(s.Name) && s.base.DType().IsFloat() && len(s.base.Shape()) == 2 {
			dtype = s.base.DType()
		}
		own := held[s.loaded]
		otherLabels := own != nil && class.Head == "" && !strings.HasPrefix(s.loaded, class.Prefix) && !slices.Equal(own.Shape(), s.base.Shape())
		if s.loaded == "" && !inLayer(s.Name) || otherLabels {
			am.dropped = append(am.dropped, s.asStored())
			return true
		}
		return false
	})
	am.setClass(class)
	for _, p := range class.Parameters {
		switch {
		case am.pieces[p.Name] != nil || p.Buffer || inLayer(p.Name):
		case held[p.Name] != nil:
			zeros := tensor.Zeros(dtype, held[p.Name].Shape())
			am.add(&slot{Param: model.Param{Name: p.Name, Source: zeros}, base: zeros, loaded: p.Name, isNew: true})
		case !strings.HasPrefix(p.Name, class.Prefix) || strings.Contains(p.Name, "pooler."):
			layer, _ := splitLeaf(p.Name)
			return diag.Errorf("lora-classifier", "Merge the full training state, or train with that layer in modules_to_save.",
				"%s also has the layer %s, which neither the base nor the adapter holds: training started it from random values", class.Name, layer)
		}
	}
	return nil
}

const mostLabels = 1 << 17

// nameLabels names the labels as transformers does by default.
func (am *adaptedModel) nameLabels(labels int64) {
	names, ids := tree.NewDict(), tree.NewDict()
	for id := range labels {
		name := fmt.Sprint("LABEL_", id)
		names.Put(strconv.FormatInt(id, 10), name)
		ids.Put(name, id)
	}
	am.Config = am.Config.With("id2label", names).With("label2id", ids)
	if am.Config.Node.Get("num_labels").Exists() {
		am.Config = am.Config.With("num_labels", labels)
	}
	am.Note(diag.Warnf("lora-classifier", "To keep those, put the config.json of the trained model beside the adapter.",
		"The adapter was trained as a classifier, so the result is one, with %s. It does not record their names or the padding token.",
		human.Count(labels, "label")))
}

// prefixBody gives a base that was saved without a head the names that it has beside one. transformers 4 refuses a file that mixes the two.
func (am *adaptedModel) prefixBody() {
	prefix, isOfHead := am.class.Prefix, func(s *slot) bool { return s.loaded != "" && !strings.HasPrefix(s.loaded, am.class.Prefix) }
	if removed, ok := strings.CutSuffix(string(am.rename), "="); ok && am.class.Guessed && strings.Count(removed, ".") == 1 {
		prefix, isOfHead = removed, func(s *slot) bool { return s.implied } // The adapter was trained with the head, so its names have the prefix.
	} else if !am.class.HasHead() || am.Config.IsMultimodal() {
		return
	}
	if !slices.ContainsFunc(am.slots, isOfHead) || slices.ContainsFunc(am.slots, func(s *slot) bool { return strings.HasPrefix(s.Name, prefix) }) {
		return
	}
	var renamed []tensor.Named
	for _, s := range am.slots {
		if !isOfHead(s) && (s.loaded != "" || inLayer(s.Name)) {
			s.Name = prefix + s.Name
			renamed = append(renamed, s.asStored())
		}
	}
	am.Change(model.Renamed, "the body", fmt.Sprintf("The base's names get the prefix %q, as in a model with a head.", prefix), renamed)
}

// followTies makes each tied tensor what it was in the adapted model: an update or a module's own copy
// changes one of them, and a new base weight all of them. Where they then differ, the model is untied.
func (am *adaptedModel) followTies(ctx context.Context, config adapter.Config) error {
	ctx = tensor.WithoutProgress(ctx)
	am.joinHeadBias()
	for _, group := range lists.GroupBy(am.slots, am.tieOf) {
		if len(group) < 2 || !slices.ContainsFunc(group, (*slot).touched) {
			continue
		}
		parted, err := am.followTie(ctx, group, config)
		if err != nil {
			return err
		}
		if !parted {
			continue
		}
		switch byClass := slices.ContainsFunc(group, func(s *slot) bool { return s.tiedTo != nil }); {
		case !byClass || am.Config.ModelType() == "":
			am.Note(diag.Warnf("lora-untied", "Load the result into a model that does not tie them, or one will overwrite the other.",
				"These weights were tied, and the adapter makes them differ: %s.", slotNames(group)))
		case len(group) > 2 || !slices.Contains(group, am.head):
			return diag.Errorf("lora-tied", "Keep the adapter separate, or untie the base in transformers, save it, and merge into that.",
				"the adapter changes one of the tied weights %s, and %s does not set them all apart, or changes the arithmetic", slotNames(group), hf.TieKey)
		default:
			am.untied = true
			am.Note(diag.Infof("lora-untied", "", "%s was tied to %s, and the adapter makes them differ. Both are written, with %s: false.",
				group[1].Name, group[0].Name, hf.TieKey))
		}
	}
	if am.untied {
		am.Tie, am.Config = nil, am.Config.WithText(hf.TieKey, false).With(hf.TieKey, false)
	}
	return nil
}

// tieOf is equal for tensors that are one in the loaded model: by its class, or as one storage in a state.
func (am *adaptedModel) tieOf(s *slot) any {
	if s == am.head && s.tiedTo == nil && am.Config.ModelType() != "" && !slices.ContainsFunc(am.slots, func(o *slot) bool { return o.tiedTo == s }) {
		return s
	}
	return s.storage()
}

func slotNames(slots []*slot) (names nameList) {
	for _, s := range slots {
		names = append(names, s.Name)
	}
	return names
}

// followTie reports whether the tensors of one tie end up different.
func (am *adaptedModel) followTie(ctx context.Context, group []*slot, config adapter.Config) (parted bool, err error) {
	// Only their values show that they were tied, if each is stored. A base that contradicts its config must not undo the merge.
	for _, s := range group {
		if equal, err := equalTensors(ctx, s.base, group[0].base); err != nil || !equal {
			return am.Config.ModelType() != "", about(s.Name, err)
		}
	}
	updated := lists.Where(group, func(s *slot) bool { return s.module != nil && !s.isBias })
	if config.TiesTargets() && len(updated) > 0 && len(updated) < len(group) {
		return false, diag.Errorf("lora-option", "Save the adapter again with PEFT, which writes the update for each side.",
			"%s sets ensure_weight_tying, and of the tied weights only %s has an update", config.Source(), updated[0].Name)
	}
	var shared *tensor.Tensor
	for _, s := range group {
		shared = cmp.Or(shared, s.shared)
	}
	for _, s := range group {
		if s.replacement = cmp.Or(s.replacement, shared); slices.Contains(group, am.embedding) && !s.private {
			s.tokens = cmp.Or(s.tokens, am.embedding.tokens)
		}
	}
	if len(updated) > 0 {
		if len(group) > 2 || !slices.Contains(updated, am.head) || !slices.Contains(updated, am.embedding) {
			return true, nil
		}
		if same, err := shareUpdate(ctx, am.head.module, am.embedding.module); err != nil || !same {
			return true, about(am.head.Name, err)
		}
	}
	for _, s := range group[1:] {
		equal, err := equalTensors(ctx, s.start(), group[0].start())
		if equal {
			equal, err = s.tokens.equal(ctx, group[0].tokens)
		}
		if !equal {
			return true, about(s.Name, err)
		}
	}
	return false, nil
}

func equalTensors(ctx context.Context, x, y *tensor.Tensor) (bool, error) {
	if x.Identity() == y.Identity() {
		return true, nil
	}
	return x.Equal(ctx, y)
}

// shareUpdate reports whether a head has the update of the embedding that it is tied to, as
// ensure_weight_tying arranges: each of its factors is the transpose of the embedding's other one.
func shareUpdate(ctx context.Context, head, embedding *module) (bool, error) {
	isPlain := func(m *module, kind string) bool {
		return m.Kind == kind && m.isSound() && !m.DoRA && m.Scale != nil
	}
	if !isPlain(head, kindLinear) || !isPlain(embedding, kindEmbedding) || *head.Scale != *embedding.Scale {
		return false, nil
	}
	if same, err := head.A.Equal(ctx, embedding.B.Transposed()); !same {
		return false, err
	}
	return head.B.Equal(ctx, embedding.A.Transposed())
}

// headBiases returns the bias of the head, and the other name that it has in a model like BERT. Either may be nil.
func (am *adaptedModel) headBiases() (own, other *slot) {
	if parent, likeBERT := strings.CutSuffix(am.class.Head, ".decoder"); likeBERT {
		other = am.holding(parent + ".bias")
	}
	return am.holding(am.class.Head + ".bias"), other
}

// joinHeadBias writes the bias that such a head computes with under both names.
// transformers 4 makes the two one parameter whatever the config says, and either may win.
func (am *adaptedModel) joinHeadBias() {
	if own, other := am.headBiases(); other != nil && own.touched() {
		other.replacement, other.module, other.isBias = own.start(), own.module, own.isBias
	}
}

// checkUnknownHead finds fault with a new embedding where nothing shows whether a head shares it.
func (am *adaptedModel) checkUnknownHead() {
	if !am.class.Guessed || am.head != nil || am.embedding == nil || am.embedding.module == nil && !am.embedding.private {
		return
	}
	doubt := diag.Warnf("lora-maybe-tied", "", "The adapter changes %s, and it is unknown whether the model ties its head to that.",
		human.Clip(am.embedding.Name, 200)).By(diag.NotChecked)
	if tied, _ := am.Config.Node.Get(hf.TieKey).Bool(); tied {
		doubt.Severity, doubt.Fix = diag.Error, "Untie the base in transformers, save it, and merge into that."+orAnyway("it has no head")
		doubt = doubt.Ask(option.Strict, "false")
	}
	am.Note(doubt)
}

// logitsBias is a buffer of BART and its kin. resize_token_embeddings pads it, and PEFT never saves it.
const logitsBias = "final_logits_bias"

// vocabulary returns the embedding, the head and its biases, as far as the model has them.
func (am *adaptedModel) vocabulary() []*slot {
	bias, other := am.headBiases()
	return lists.Where([]*slot{am.embedding, am.head, bias, other}, func(s *slot) bool { return s != nil })
}

// perToken reports whether a tensor has an entry for each token.
func (am *adaptedModel) perToken(s *slot) bool {
	return s.Name == logitsBias || slices.ContainsFunc(am.vocabulary(), func(own *slot) bool { return own.storage() == s.storage() })
}

// mayResize reports whether a replacement differs from its base only in the number of tokens.
func (am *adaptedModel) mayResize(s *slot) bool {
	have, want := s.base.Shape(), s.start().Shape()
	return am.perToken(s) && len(have) == len(want) && len(have) > 0 && want[0] > 0 && slices.Equal(have[1:], want[1:])
}

// rows returns the size of the vocabulary that the base's weights have, or 0.
func (am *adaptedModel) rows() int64 {
	if am.embedding == nil || len(am.embedding.base.Shape()) != 2 {
		return 0
	}
	return am.embedding.base.Shape()[0]
}

// resize makes sure that all of the model agrees on the vocabulary, config.json included.
func (am *adaptedModel) resize(ownBase bool) error {
	declared, before, after := am.Config.VocabSize(), am.rows(), am.rows()
	if i := slices.IndexFunc(am.slots, func(s *slot) bool { return !slices.Equal(s.start().Shape(), s.base.Shape()) }); i >= 0 {
		before, after = am.slots[i].base.Shape()[0], am.slots[i].start().Shape()[0]
	} else if ownBase && declared > 0 && after > 0 {
		before = declared // The config is the base's, from before training.
	}
	if before == after {
		return nil
	}
	if s := am.byName[logitsBias]; s != nil && !s.touched() && after > before && slices.Equal(s.base.Shape(), tensor.Shape{1, before}) {
		s.replacement = tensor.Concat(1, s.base, tensor.Zeros(s.base.DType(), tensor.Shape{1, after - before}))
	}
	for _, s := range am.slots {
		if slices.Contains(s.base.Shape(), before) && !slices.Contains(s.start().Shape(), after) && am.perToken(s) {
			return diag.Errorf("lora-vocabulary",
				"Resize the base with resize_token_embeddings and save it, or save the adapter with that tensor in modules_to_save.",
				"the adapter changes the vocabulary from %s to %s tokens, and has no new %s", human.Int(before), human.Int(after), s.Name)
		}
	}
	if declared > 0 && declared != before {
		return diag.Errorf("lora-vocabulary", "Resize the base with resize_token_embeddings and save it.",
			"the adapter changes the vocabulary, and config.json's vocab_size (%d) is not the embedding's size (%d), so its new value is unknown", declared, before)
	}
	if declared > 0 {
		am.Config = am.Config.WithText("vocab_size", after)
	}
	if am.Config.Int("decoder_vocab_size") == before { // Marian's
		am.Config = am.Config.With("decoder_vocab_size", after)
	}
	am.Note(diag.Infof("lora-vocabulary", "Use the tokenizer that the adapter was trained with.",
		"The vocabulary changes from %s to %s tokens.", human.Int(before), human.Int(after)))
	return nil
}

// findResized holds a full state against its base's config. As in PEFT's save_pretrained, a resized embedding and head belong to the adapter.
func (a *selection) findResized(base hf.Config) {
	a.keepVocabularyIf(base, func(rows int64) bool { return base.VocabSize() > 0 && rows != base.VocabSize() })
}

// keepVocabularyIf counts a full state's embedding and head among the adapter's tensors, if their size calls for that.
// It returns that size, or 0 if there is no such embedding.
func (a *selection) keepVocabularyIf(config hf.Config, isResized func(rows int64) bool) int64 {
	if a.role != RoleFull {
		return 0
	}
	own, _ := a.baseModel() // The config that it could not read is replaced.
	own.Config = config
	am := newAdaptedModel(own, "")
	if am.rows() > 0 && isResized(am.rows()) {
		a.resized = slotNames(am.vocabulary())
	}
	return am.rows()
}
