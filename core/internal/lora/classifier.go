package lora

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A classifier records what a model gained and lost by the head that its adapter brought along.
type classifier struct {
	newHead []*slot
	oldHead []tensor.Named
	prefix  string // what was put before the names of the body
	labels  int64  // 0 unless config.json got new labels
}

func under(name string, modules []string) bool {
	return slices.ContainsFunc(modules, func(module string) bool { return strings.HasPrefix(name, module+".") })
}

// taskOf returns the ending of the name of the class that an adapter was trained in, if that is a classifier.
func taskOf(config adapter.Config) string {
	tasks := map[string]string{"SEQ_CLS": hf.SequenceTask, "TOKEN_CLS": hf.TokenTask}
	return cmp.Or(tasks[config.Text("task_type")], hf.TaskOf(config.Text("auto_mapping", "base_model_class")))
}

// headOf returns the tensors of a classifier's head, and the number of its labels.
func (m *merged) headOf(a *selection, ownBase bool) (head []tensor.Named, labels int64) {
	from := a.companions()
	if ownBase {
		from = a.entries
	}
	for _, e := range from {
		if name := a.plainName(e.key); under(name, hf.ClassifierModules) && !e.key.Part.IsLoRA() && a.owns(e.key) {
			head = append(head, tensor.Named{Name: name, Tensor: e.Tensor})
			if hf.HasRowPerLabel(name) && len(e.Shape()) == 2 {
				labels = e.Shape()[0]
			}
		}
	}
	return head, labels
}

// becomeClassifier makes the model the classifier that the adapter was trained in. Its base,
// or a full state's config.json, is usually that of the model that training started from.
func (m *merged) becomeClassifier(a *selection, ownBase bool) error {
	const mostLabels = 1 << 17
	head, labels := m.headOf(a, ownBase)
	if labels < 1 || labels > mostLabels || m.modelType() == "" || m.config.Get("auto_map").IsSet() {
		return nil
	}
	f, known := hf.ClassifierOf(m.modelType())
	task, own := taskOf(a.config), hf.TaskOf(m.class())
	named := labels == int64(m.config.Get("id2label").Len())
	switch {
	case known && task != "" && task != own && (!ownBase || m.hasBody(f)):
		if err := m.changeHead(f, task, head); err != nil {
			return err
		}
	case own != "" && cmp.Or(task, own) == own:
		if named || labels == 2 && !m.config.Get("id2label").IsSet() {
			return nil
		}
		m.replaceHead(nil, head)
	case own == "" && (!ownBase || !hf.IsPretraining(m.class())):
		return nil // If the base lacks the head, the adapter will not match.
	}
	if m.labels = labels; !named || !ownBase {
		m.nameLabels()
	}
	return nil
}

// hasBody is false for a model that was saved without a head, and so without the prefix.
func (m *merged) hasBody(f hf.Classifier) bool {
	return slices.ContainsFunc(m.slots, func(s *slot) bool { return strings.HasPrefix(s.name, f.Body) })
}

// changeHead puts a classifier's head in place of the one that the base was pretrained with.
func (m *merged) changeHead(f hf.Classifier, task string, head []tensor.Named) error {
	if !m.hasBody(f) {
		m.addPrefix(f.Body, f.Drops)
	}
	m.replaceHead(f.Drops, head)
	needs := f.Needs(task)
	if needs != "" && m.byName[needs+".weight"] == nil {
		return diag.Errorf("lora-classifier", "Merge the full training state, or train with that layer in modules_to_save.",
			"the classifier also has the layer %s, which neither the base nor the adapter holds: training started it from random values", needs)
	}
	m.config = with(m.config, "architectures", tree.Sequence(tree.List, tree.Of(f.Stem+task)))
	return nil
}

// replaceHead drops some modules and the layer for other labels, and makes room for the head in the dtype of the body.
func (m *merged) replaceHead(drops []string, head []tensor.Named) {
	m.slots = slices.DeleteFunc(m.slots, func(s *slot) bool {
		module, _ := splitLeaf(s.name)
		fits := func(t tensor.Named) bool { return t.Name == s.name && slices.Equal(t.Shape(), s.base.Shape()) }
		if !under(s.name, drops) && (!hf.HasRowPerLabel(module+".weight") || slices.ContainsFunc(head, fits)) {
			return false
		}
		delete(m.byName, s.name)
		m.oldHead = append(m.oldHead, tensor.Named{Name: s.name, Tensor: s.base})
		return true
	})
	m.findVocabulary()
	body := slices.IndexFunc(m.slots, func(s *slot) bool { return len(s.base.Shape()) == 2 && s.base.DType().IsFloat() })
	for _, t := range head {
		if m.byName[t.Name] == nil && body >= 0 {
			m.newHead = append(m.newHead, m.add(&slot{name: t.Name, base: tensor.Zeros(m.slots[body].base.DType(), t.Shape())}))
		}
	}
}

// nameLabels names the labels as transformers does by default.
func (m *merged) nameLabels() {
	names, ids := tree.NewDict(), tree.NewDict()
	for id := range m.labels {
		name := fmt.Sprint("LABEL_", id)
		names.Put(strconv.FormatInt(id, 10), name)
		ids.Put(name, id)
	}
	m.config = with(with(m.config, "id2label", names), "label2id", ids)
	if m.config.Get("num_labels").Exists() {
		m.config = with(m.config, "num_labels", m.labels)
	}
}

var (
	classifierAdded = diag.Template{
		Code: "lora-classifier", Severity: diag.Warning,
		Message: "The adapter was trained as a classifier, so the result is one, with %s. It does not record their names or the padding token.",
	}
	classUnknown = diag.Template{
		Code: "lora-class", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "The result is a classifier, and config.json names another class (%s).",
		Fix:     "Load it with the class that it was trained in, such as AutoModelForSequenceClassification.",
	}
)

func (j *job) noteClassifier(m *merged, config adapter.Config) {
	if m.labels == 0 {
		return
	}
	j.note(classifierAdded, human.Count(m.labels, "label"))
	if own := hf.TaskOf(m.class()); own == "" || cmp.Or(taskOf(config), own) != own {
		j.note(classUnknown, human.Clip(cmp.Or(m.class(), "none"), 80))
	}
}
