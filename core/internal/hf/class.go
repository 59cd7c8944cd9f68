package hf

import (
	"cmp"

	"depickle/core/internal/tensor"
)

// ScoreWeight is the last layer of a family's sequence classifier.
const ScoreWeight = "score.weight"

// Heads lists the parameters that a class has beside its body. It reports false for a
// class that is not known exactly. A tied head is listed, although a file may leave it out.
func (c Config) Heads(class string) (parameters []Parameter, known bool) {
	f := c.Family
	width := c.Int(f.widthKey)
	labels := cmp.Or(c.Int("num_labels"), int64(c.Node.Get("id2label").Len()), 2)
	switch class {
	case f.Stem + "Model":
		return nil, true
	case f.Causal:
		return []Parameter{{Name: Head, Shape: tensor.Shape{c.Int("vocab_size"), width}}}, true
	case f.Stem + SequenceTask:
		return []Parameter{{Name: ScoreWeight, Shape: tensor.Shape{labels, width}}}, true
	case f.Stem + TokenTask:
		parameters = []Parameter{{Name: f.tokenHead + ".weight", Shape: tensor.Shape{labels, width}}}
		if biased, stated := c.Node.Get("token_classification_bias").Bool(); biased || !stated {
			parameters = append(parameters, Parameter{Name: f.tokenHead + ".bias", Shape: tensor.Shape{labels}})
		}
		return parameters, true
	}
	return nil, false
}
