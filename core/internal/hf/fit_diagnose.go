package hf

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A diagnosis is the likely cause of a misfit, and its remedy.
type diagnosis struct {
	cause, fix string
	question   *diag.Question
}

var (
	adapterInside = diagnosis{
		cause: "The names are PEFT's: the model is still wrapped for its adapter.",
		fix:   "Merge the adapter into it, or extract the adapter and load that on the base model.",
	}
	innerWrappers = diagnosis{
		cause: "The model was saved while torch.compile, FSDP or activation checkpointing wrapped it.",
		fix:   "Converting it to a transformers folder takes their marks out of the names.",
	}
	linearLayout = diagnosis{
		cause: "Its matrices are in nn.Linear's layout, and transformers wants them transposed.",
		fix:   "Converting it to a transformers folder transposes them.",
	}
	otherNames = diagnosis{
		cause: "Hardly a name is one that the class has, so these weights were probably saved by other code, or for another config.",
		fix:   "Check that config.json belongs to them, or load them with the code that trained them.",
	}
	resized = diagnosis{
		cause: "Probably the vocabulary was resized after config.json was saved.",
		fix:   "Use the config.json that was saved with these weights, or set its vocab_size to the embedding's rows.",
	}
	otherConfig = diagnosis{
		cause: "Probably config.json describes another model.",
		fix:   "Use the config.json that was saved with these weights.",
	}
	headMissing = diagnosis{
		cause: "Probably the head was tied to the embedding, or only the model's body was saved.",
		fix:   "If it was tied, set tie_word_embeddings to true in config.json. Otherwise get the whole model.",
	}
	partOfModel = diagnosis{
		cause: "Probably this is one part of a model, or a save that left out its frozen weights.",
		fix:   "Give all the model's files together. transformers would fill the gaps with random values.",
	}
	cutShort = diagnosis{
		cause: "The save or the download was cut short.",
		fix:   "Load it over an earlier checkpoint of the run, with strict=False, or get the file again.",
	}
	someExperts = diagnosis{
		cause: "Experts are missing. Probably it was trained with expert parallelism, and this is what one rank held.",
		fix:   "Gather the experts of all ranks before saving, or give all the model's files together.",
	}
	doubled = diagnosis{
		cause: "A parameter is stored under two names, and transformers would take either.",
		fix:   "Check that the files are from one save, or select one model.", question: diag.Ask(option.Select),
	}
	noModel = diagnosis{
		cause: "Probably config.json was edited by hand, or the model was changed after its config was made.",
		fix:   "Correct those keys in config.json.",
	}
)

func diagnose(r *FitResult, config tree.Node, tensors []tensor.Named) diagnosis {
	has := slices.ContainsFunc[[]string]
	switch {
	case has(r.Unexpected, func(name string) bool { return strings.HasPrefix(name, adapter.Wrapper) || adapter.MayBeLoRA(name) }):
		return adapterInside
	case has(r.Unexpected, func(name string) bool { return tensor.WrapperIn(name) != "" }):
		return innerWrappers
	}
	m := r.match
	head := m.class.Head + ".weight"
	if prefixes := prefixesOf(m, config, tensors); len(prefixes) > 0 {
		return wrapped(prefixes)
	}
	switch {
	case len(m.refusals) > 0:
		return noModel
	case len(m.doubled) > 0:
		return doubled
	case m.hasTransposed():
		return linearLayout
	case 2*len(r.Unexpected) > len(tensors) && len(r.Missing) > 0:
		return otherNames
	case m.isResized():
		return resized
	case len(r.Misshaped)+len(m.surplus) > 0:
		return otherConfig
	case slices.Equal(r.Missing, []string{head}):
		return headMissing
	case !has(r.Missing, func(name string) bool { return !strings.Contains(name, "experts.") }):
		return someExperts
	}
	return partOfModel
}

func wrapped(prefixes []string) diagnosis {
	if len(prefixes) > 1 {
		return diagnosis{
			cause: "It holds several such models, under " + human.List(prefixes, 4) + ".",
			fix:   "Select the one that you want.", question: diag.Ask(option.Select),
		}
	}
	return diagnosis{
		cause:    fmt.Sprintf("The model lies under %q, as the attribute of a module that trained it.", human.Clip(prefixes[0], 100)),
		fix:      "Ask for a transformers folder (--to transformers), which removes that prefix.",
		question: diag.Ask(option.To, option.ToTransformers),
	}
}

// hasTransposed reports a Conv1D whose weight is stored as that of an nn.Linear.
func (m *match) hasTransposed() bool {
	return slices.ContainsFunc(m.misshaped, func(wrong misshaped) bool {
		p := wrong.parameter
		return p.Conv1D && p.Shape[0] != p.Shape[1] && slices.Equal(wrong.shape, tensor.Shape{p.Shape[1], p.Shape[0]})
	})
}

// isResized reports whether the only wrong shapes are those with a row for each token.
func (m *match) isResized() bool {
	embedding, hasEmbedding := m.class.Parameter(m.class.Embedding + ".weight")
	return hasEmbedding && len(embedding.Shape) > 0 && len(m.misshaped) > 0 && !slices.ContainsFunc(m.misshaped, func(wrong misshaped) bool {
		wanted := wrong.parameter.Shape
		axis := slices.Index(wanted, embedding.Shape[0])
		return axis < 0 || len(wrong.shape) != len(wanted) || wrong.shape[axis] == wanted[axis]
	})
}

// Prefixes lists the starts of names below which the config's model lies whole.
func Prefixes(config tree.Node, tensors []tensor.Named) []string {
	if whyUnknowable(config, tensors) != "" {
		return nil
	}
	return prefixesOf(bestMatch(config, tensors), config, tensors)
}

func prefixesOf(m *match, config tree.Node, tensors []tensor.Named) (prefixes []string) {
	if m == nil || m.faults() == 0 {
		return nil
	}
	for _, prefix := range m.class.likelyPrefixes(tensors) {
		parent, isBody := strings.CutSuffix(prefix, m.class.Prefix)
		// The body alone fits a class whose head is tied. It counts only if no head lies beside it.
		isBesideHead := isBody && m.class.Head != "" && hasPrefix(tensors, parent+m.class.Head+".")
		if isBesideHead && !hasPrefix(tensors, prefix+m.class.Head+".") || slices.ContainsFunc(prefixes, func(outer string) bool { return strings.HasPrefix(prefix, outer) }) {
			continue
		}
		inside := Below(prefix, tensors)
		if r := check(config, inside); r.match != nil && r.Verdict != diag.DoesNotFit {
			prefixes = append(prefixes, prefix)
		}
	}
	return prefixes
}

// likelyPrefixes lists the starts of names after which the class's first parameter follows, each before the longer ones.
func (c *Class) likelyPrefixes(tensors []tensor.Named) (prefixes []string) {
	const deepest, most = 6, 16 // Each that is found costs a pass over all names.
	first := slices.IndexFunc(c.Parameters, func(p Parameter) bool { return !p.Buffer && p.TiedTo == "" })
	if first < 0 {
		return nil
	}
	l, anchor := c.newLocator(), c.Parameters[first]
	isAnchor := func(name string) bool { return name == anchor.Name || c.tiedTo(name) == anchor.Name }
	for _, t := range tensors {
		if anchor.Shape != nil && !slices.Equal(t.Shape(), anchor.Shape) || tensor.PlaceOf(t.Name).Index > 0 {
			continue
		}
		steps := strings.SplitAfterN(t.Name, ".", deepest+1)
		for depth := 1; depth < len(steps) && len(prefixes) < most; depth++ {
			prefix := strings.Join(steps[:depth], "")
			if names, _ := l.parametersOf(tensor.Named{Name: t.Name[len(prefix):]}); slices.ContainsFunc(names, isAnchor) && !slices.Contains(prefixes, prefix) {
				prefixes = append(prefixes, prefix)
			}
		}
	}
	slices.Sort(prefixes)
	return prefixes
}

// Below returns the tensors whose names start with a prefix, without it.
func Below(prefix string, tensors []tensor.Named) (inside []tensor.Named) {
	if prefix == "" {
		return tensors
	}
	for _, t := range tensors {
		if name, found := strings.CutPrefix(t.Name, prefix); found {
			inside = append(inside, tensor.Named{Name: name, Tensor: t.Tensor})
		}
	}
	return inside
}

// Beside returns the tensors that [Below] leaves out.
func Beside(prefix string, tensors []tensor.Named) []tensor.Named {
	return lists.Where(tensors, func(t tensor.Named) bool { return !strings.HasPrefix(t.Name, prefix) })
}
