package lora

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"depickle/core/finding"
	"depickle/core/internal/remark"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
)

const scoreName = "score.weight"

// scorable matches the language models whose classifier in transformers is the same
// body, with score in place of lm_head. Others have poolers or dense layers that no file may hold.
var scorable = regexp.MustCompile(`^(Llama|Mistral|Qwen2|Qwen3|Gemma|Gemma2|Phi3)ForCausalLM$`)

var classifierAdded = remark.Kind{
	Code: "lora-classifier", Severity: finding.Warning,
	Message: "The adapter was trained as a classifier, so the result is one: %s takes the place of lm_head. It does not record the names of its labels or the padding token.",
}

// becomeClassifier gives a language model the head that a SEQ_CLS adapter brings along.
func (m *model) becomeClassifier(a *adapter) {
	class, _ := m.config.Get("architectures").At(0).Text()
	family := scorable.FindStringSubmatch(class)
	if family == nil || a.config.Text("task_type") != "SEQ_CLS" || m.config.Get("auto_map").IsSet() || len(m.embeddings) != 1 || m.byName[scoreName] != nil {
		return
	}
	companions, embedding := a.companions(), m.embeddings[0].base
	i := slices.IndexFunc(companions, func(e entry) bool { return a.plainName(e.key) == scoreName })
	if i < 0 {
		return
	}
	const mostLabels = 1 << 17
	shape := companions[i].Shape()
	if len(shape) != 2 || shape[0] < 1 || shape[0] > mostLabels || shape[1] != embedding.Shape()[1] {
		return
	}
	if m.head != nil {
		m.slots = slices.DeleteFunc(m.slots, func(s *slot) bool { return s == m.head })
		delete(m.byName, m.head.name)
		m.droppedHead, m.head = []tensor.Named{{Name: m.head.name, Tensor: m.head.base}}, nil
	}
	m.classifier = m.add(&slot{name: scoreName, base: tensor.Zeros(embedding.DType(), shape)})
	m.config = classifierConfig(m.config, family[1], shape[0])
}

// classifierConfig names the labels as transformers does by default.
func classifierConfig(base tree.Node, family string, labels int64) tree.Node {
	config, names, ids := tree.Copy(base), tree.NewDict(), tree.NewDict()
	for id := range labels {
		name := fmt.Sprint("LABEL_", id)
		names.Put(strconv.FormatInt(id, 10), name)
		ids.Put(name, id)
	}
	config.Put("architectures", tree.Sequence(tree.List, tree.Of(family+"ForSequenceClassification")))
	config.Put("id2label", names)
	config.Put("label2id", ids)
	if base.Get("num_labels").Exists() {
		config.Put("num_labels", labels)
	}
	return tree.Of(config)
}
