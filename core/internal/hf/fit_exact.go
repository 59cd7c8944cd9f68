package hf

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// checkExactly reports false, having done nothing, if the class is not one whose every tensor is known.
func (r *FitResult) checkExactly(config Config, tensors []tensor.Named) bool {
	f := config.Family
	class := cmp.Or(r.Class, likelyClass(config, tensors))
	heads, known := config.Heads(class)
	if !known {
		return false
	}
	// transformers adds or removes the body's prefix as the class needs it.
	prefix := ""
	if hasPrefix(tensors, f.Prefix) || len(heads) > 0 && !hasBareBody(config, tensors) {
		prefix = f.Prefix
	}
	expected := config.Body()
	for i := range expected {
		expected[i].Name = prefix + expected[i].Name
	}
	r.Class = class
	r.compare(append(expected, heads...), tensors, f)
	if config.Bool("tie_word_embeddings") {
		r.allowTie(prefix+f.Embedding, class == f.Causal && hasPrefix(tensors, Head))
	}
	if prefix == "" && len(heads) > 0 && hasPrefix(tensors, heads[0].Name) {
		r.only5 = fmt.Sprintf("The names of the body lack their prefix %q, although there is a head.", f.Prefix)
	}
	if r.hasFaults() {
		r.reject()
		return true
	}
	r.Verdict = diag.Fits
	r.Summary = fmt.Sprintf("The names and shapes are exactly those that %s expects for its config.json.", class)
	return true
}

// allowTie lets either of two tied tensors stand for both.
func (r *FitResult) allowTie(embedding string, hasHead bool) {
	spare := Head
	if hasHead && slices.Contains(r.Missing, embedding) {
		spare, r.only5 = embedding, "The tied embedding is stored only under the head's name."
	}
	r.Missing = slices.DeleteFunc(r.Missing, func(name string) bool { return name == spare })
}

func (r *FitResult) compare(expected []Parameter, tensors []tensor.Named, f *Family) {
	shapes := make(map[string]tensor.Shape, len(expected))
	for _, p := range expected {
		shapes[p.Name] = p.Shape
	}
	for _, t := range tensors {
		shape, isExpected := shapes[t.Name]
		delete(shapes, t.Name)
		switch {
		case !isExpected && !f.IsBuffer(t.Name):
			r.Unexpected = append(r.Unexpected, t.Name)
		case !isExpected:
		case !slices.Equal(t.Shape(), shape):
			r.addMisshaped(t, shape.String())
		case !t.DType().IsFloat() && !strings.HasPrefix(string(t.DType()), "F8"):
			r.addMisshaped(t, "floats: it holds "+t.DType().Torch())
		}
	}
	for _, p := range expected {
		if _, absent := shapes[p.Name]; absent {
			r.Missing = append(r.Missing, p.Name)
		}
	}
}

// likelyClass stands in for the architectures of a config that was saved without its model.
func likelyClass(config Config, tensors []tensor.Named) string {
	f := config.Family
	switch {
	case hasPrefix(tensors, "score.bias") || hasPrefix(tensors, "classifier."):
		return f.Stem + TokenTask
	case hasPrefix(tensors, ScoreWeight):
		return f.Stem + SequenceTask
	case hasBareBody(config, tensors) && !hasPrefix(tensors, Head):
		return f.Stem + "Model"
	}
	return f.Causal
}

func hasPrefix(tensors []tensor.Named, prefix string) bool {
	return slices.ContainsFunc(tensors, func(t tensor.Named) bool { return strings.HasPrefix(t.Name, prefix) })
}

func hasBareBody(config Config, tensors []tensor.Named) bool {
	return hasPrefix(tensors, config.Family.Embedding)
}
