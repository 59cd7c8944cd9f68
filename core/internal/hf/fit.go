package hf

import (
	"cmp"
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

// This file tells a whole model from part of one. It holds names and shapes against
// a config, and reads no tensor.

// A FitResult is a verdict, and for one of does-not-fit what to make of it.
type FitResult struct {
	diag.Fit
	cause, fix string
	question   *diag.Question
	match      *match // nil if no class was tried
}

// CheckFit gives the verdict on tensors that transformers would load with this config, which may be absent.
func CheckFit(config tree.Node, tensors []tensor.Named) *FitResult {
	r := check(config, tensors)
	if r.Verdict == diag.DoesNotFit {
		r.cause, r.fix = r.diagnose(config, tensors)
	}
	return r
}

func check(config tree.Node, tensors []tensor.Named) *FitResult {
	named := NewConfig(config).Class()
	r := NotChecked(named, whyUnknowable(config, tensors))
	if r.Summary != "" {
		return r
	}
	m := bestMatch(config, tensors)
	if m == nil {
		return checkUnknown(r, fmt.Sprintf("depickle does not know the model type %q.", human.Clip(config.Get("model_type").String(), 60)), tensors)
	}
	// A class of the user's own may hold anything. Only if most names are those of the model type do they have to be complete.
	isOwnClass := named != "" && !strings.EqualFold(named, m.class.Name)
	if isOwnClass && (m.faults() == 0 || 2*len(m.located) < len(tensors) || !m.lacksBody()) {
		return checkUnknown(r, "transformers has no class "+r.Class+" for this model type, so nothing says which tensors to expect.", tensors)
	}
	r.Class, r.match = m.class.Name, m
	if reason := m.whyUsable(tensors); reason != "" {
		r.Summary = reason
		return r
	}
	r.Missing = append(r.Missing, m.missing...)
	r.Unexpected = append(r.Unexpected, slices.Concat(m.surplus, m.used, m.unused)...)
	for _, wrong := range m.misshaped {
		r.Misshaped = append(r.Misshaped, wrong.name)
	}
	switch {
	case m.faults() > 0:
		r.reject()
	case len(m.unknown) > 0:
		r.Summary = fmt.Sprintf("Nothing contradicts its config.json, but depickle cannot tell what %s expects of %s.", r.Class, human.List(m.unknown, 3))
	case len(r.Unexpected) > 0:
		r.Verdict = diag.Fits
		r.Summary = fmt.Sprintf("%s finds every tensor that it expects for its config.json, and drops %s.", r.Class, human.List(r.Unexpected, 3))
	default:
		r.Verdict = diag.Fits
		r.Summary = fmt.Sprintf("The names and shapes are exactly those that %s expects for its config.json.", r.Class)
	}
	return r
}

// checkUnknown judges a class that the table lacks. Whatever that is, no wrapper is part of it.
func checkUnknown(r *FitResult, reason string, tensors []tensor.Named) *FitResult {
	r.Summary = reason
	for _, t := range tensors {
		if isWrapped(t.Name) {
			r.Unexpected = append(r.Unexpected, t.Name)
		}
	}
	if len(r.Unexpected) > 0 {
		r.reject()
	}
	return r
}

// NotChecked returns that verdict. The reason is a sentence.
func NotChecked(class, reason string) *FitResult {
	return &FitResult{Fit: diag.Fit{
		Verdict: diag.FitNotChecked, Class: human.Clip(class, 120), Summary: reason,
		Missing: []string{}, Unexpected: []string{}, Misshaped: []string{},
	}}
}

// OfAdapter returns the verdict on an adapter, which is no model by itself.
func OfAdapter() *FitResult {
	return NotChecked("", "It is an adapter, which the LoRA jobs check against its base.")
}

// Incomplete returns the verdict on a model that is known to lack these tensors, such as from its index.
func Incomplete(config tree.Node, missing []string) *FitResult {
	r := NotChecked(NewConfig(config).Class(), "")
	r.Missing, r.cause, r.fix = missing, causePart, fixPart
	r.reject()
	return r
}

// CutShort returns the verdict on what survives of a model that has lost these tensors.
func CutShort(config tree.Node, lost []string) *FitResult {
	r := Incomplete(config, lost)
	r.cause, r.fix = "The save or the download was cut short.", "Load it over an earlier checkpoint of the run, with strict=False, or get the file again."
	return r
}

// Faulty returns the verdict on a model in a trainer's layout that has this fault.
func Faulty(fault string) *FitResult {
	r := NotChecked("", fault)
	r.Verdict, r.fix = diag.DoesNotFit, "Check that these are all of its files, and that they are from one save."
	return r
}

// whyUnknowable says why the config is no measure of the tensors, or returns "".
func whyUnknowable(config tree.Node, tensors []tensor.Named) string {
	switch {
	case !config.Exists():
		return "No config.json says what the model should hold."
	case !config.Get("model_type").IsSet():
		return "Its config.json is not one of transformers, so it does not say which tensors to expect."
	case IsQuantized(config, tensors):
		return "The model is quantized, so its names and shapes are the quantizer's."
	case NewConfig(config).HasOwnCode():
		return "The model is built by code of its own, which is not run here."
	}
	return ""
}

// quantizedLeaves end the names that bitsandbytes, GPTQ, AWQ, AQLM, HQQ, compressed-tensors and float8 add.
var quantizedLeaves = []string{"absmax", "quant_map", "SCB", "qweight", "qzeros", "codebooks", "W_q", "weight_packed", "weight_scale", "weight_scale_inv"}

// IsQuantized reports whether a config or the names say that the weights are packed.
func IsQuantized(config tree.Node, tensors []tensor.Named) bool {
	for _, holder := range []tree.Node{config, config.Get("text_config")} {
		if holder.Get("quantization_config").Len()+holder.Get("quantization").Len() > 0 { // The second is MLX's.
			return true
		}
	}
	return slices.ContainsFunc(tensors, func(t tensor.Named) bool {
		return strings.Contains(t.Name, ".quant_state.bitsandbytes") || slices.Contains(quantizedLeaves, lastStep(t.Name))
	})
}

func (r *FitResult) reject() {
	sentences := []string{"It will not load as " + cmp.Or(r.Class, "a whole model") + "."}
	list := func(title string, items []string) {
		if len(items) > 0 {
			sentences = append(sentences, title+": "+human.List(items, 3)+".")
		}
	}
	m := cmp.Or(r.match, &match{})
	if len(m.refusals) > 0 {
		sentences = append(sentences, "transformers builds no model from its config.json, where "+strings.Join(m.refusals, "; ")+".")
	}
	list("Missing", r.Missing)
	list("Not expected", r.Unexpected)
	var shapes []string
	for _, wrong := range m.misshaped {
		shapes = append(shapes, wrong.fault)
	}
	list("Of another shape", shapes)
	r.Verdict, r.Summary = diag.DoesNotFit, strings.Join(sentences, " ")
}

// DropsWeights is the code of the finding that the class runs without tensors which the model computed with.
const DropsWeights = "drops-weights"

// Findings has what goes with the verdict: why it does not fit, or what transformers drops and which version it takes.
func (r *FitResult) Findings() (findings []diag.Diagnostic) {
	if r.Verdict == diag.DoesNotFit {
		finding := diag.Warnf(string(r.Verdict), r.fix, "%s", strings.TrimSpace(r.Summary+" "+r.cause))
		finding.Question = r.question
		return []diag.Diagnostic{finding}
	}
	m := r.match
	if m == nil || !r.IsWhole() {
		return nil
	}
	if len(m.used) > 0 {
		findings = append(findings, diag.Warnf(DropsWeights, "Run it with the code that trained it, or correct config.json if a setting adds them.",
			"%s has no place for %s: %s. transformers runs without them, so its results will differ from the trained model's.",
			r.Class, human.Count(len(m.used), "tensor"), human.List(m.used, 3)))
	}
	if len(m.unused) > 0 {
		findings = append(findings, diag.Infof("drops-head", "",
			"transformers drops %s, which %s does not use.", human.List(m.unused, 3), r.Class))
	}
	if m.class.config.scope.table == transformers4 {
		findings = append(findings, diag.Warnf("needs-transformers-4", "Load it with transformers 4.57.",
			"transformers 4.57 loads it as %s, and version 5 does not load all of it.", r.Class))
	} else if reason := m.needsVersion5(); reason != "" {
		findings = append(findings, diag.Warnf("needs-transformers-5", "For transformers 4, load it in 5 and save it again.",
			"%s transformers 5 loads that, and 4 does not.", reason))
	}
	return findings
}

// Refusal returns the error for a job that needs a whole model, or nil unless the verdict is does-not-fit.
func (r *FitResult) Refusal() error {
	if r.Verdict != diag.DoesNotFit {
		return nil
	}
	cause := "it" + strings.TrimPrefix(r.Summary, "It") + " " + strings.TrimSuffix(r.cause, ".")
	return diag.Asking(diag.Errorf(string(r.Verdict), r.fix, "%s", cause), r.question)
}

// IsWhole reports whether the model was proved to be whole.
func (r *FitResult) IsWhole() bool { return r.Verdict == diag.Fits }

// BeneathAdapter judges the model under a state's LoRA layers. Even a whole one does not
// load as its plain class, so the verdict is never that it fits.
func BeneathAdapter(config tree.Node, state []tensor.Named) *FitResult {
	var base []tensor.Named
	for _, t := range state {
		if key := adapter.Parse(t.Name); key.Part == adapter.Plain || key.Part == adapter.Frozen {
			base = append(base, tensor.Named{Name: key.Name, Tensor: t.Tensor})
		}
	}
	if len(base) == 0 {
		return OfAdapter()
	}
	r := CheckFit(config, base)
	if r.IsWhole() {
		return NotChecked(r.Class, "The "+r.Class+" under the LoRA layers is complete, "+
			"but the state loads only into a model that has the same LoRA layers.")
	}
	return r
}

// UnusedHeads names the tensors that the class drops at no loss, such as a value head.
func (r *FitResult) UnusedHeads() []string {
	if r.match == nil {
		return nil
	}
	return r.match.unused
}

const (
	causePart = "Probably this is one part of a model, or a save that left out its frozen weights."
	fixPart   = "Give all the model's files together. transformers would fill the gaps with random values."
)

// diagnose returns the likely cause of a misfit and its remedy, and sets the question that goes with that.
func (r *FitResult) diagnose(config tree.Node, tensors []tensor.Named) (cause, fix string) {
	has := slices.ContainsFunc[[]string]
	switch {
	case has(r.Unexpected, func(name string) bool { return strings.HasPrefix(name, adapter.Wrapper) || adapter.MayBeLoRA(name) }):
		return "The names are PEFT's: the model is still wrapped for its adapter.",
			"Merge the adapter into it, or extract the adapter and load that on the base model."
	case has(r.Unexpected, func(name string) bool { return tensor.WrapperIn(name) != "" }):
		return "The model was saved while torch.compile, FSDP or activation checkpointing wrapped it.",
			"Converting it to a transformers folder takes their marks out of the names."
	}
	m := r.match
	switch prefixes := prefixesOf(m, config, tensors); {
	case len(prefixes) > 1:
		r.question = diag.Ask(option.Select)
		return "It holds several such models, under " + human.List(prefixes, 4) + ".", "Select the one that you want."
	case len(prefixes) == 1:
		r.question = diag.Ask(option.To, option.ToTransformers)
		return fmt.Sprintf("The model lies under %q, as the attribute of a module that trained it.", human.Clip(prefixes[0], 100)),
			"Ask for a transformers folder (--to transformers), which removes that prefix."
	case len(m.refusals) > 0:
		return "Probably config.json was edited by hand, or the model was changed after its config was made.",
			"Correct those keys in config.json."
	case len(m.doubled) > 0:
		r.question = diag.Ask(option.Select)
		return "A parameter is stored under two names, and transformers would take either.",
			"Check that the files are from one save, or select one model."
	case m.hasTransposed():
		return "Its matrices are in nn.Linear's layout, and transformers wants them transposed.",
			"Converting it to a transformers folder transposes them."
	case 2*len(r.Unexpected) > len(tensors) && len(r.Missing) > 0:
		return "Hardly a name is one that the class has, so these weights were probably saved by other code, or for another config.",
			"Check that config.json belongs to them, or load them with the code that trained them."
	case m.isResized():
		return "Probably the vocabulary was resized after config.json was saved.",
			"Use the config.json that was saved with these weights, or set its vocab_size to the embedding's rows."
	case len(r.Misshaped)+len(m.surplus) > 0:
		return "Probably config.json describes another model.",
			"Use the config.json that was saved with these weights."
	case slices.Equal(r.Missing, []string{m.class.Head + ".weight"}):
		return "Probably the head was tied to the embedding, or only the model's body was saved.",
			"If it was tied, set tie_word_embeddings to true in config.json. Otherwise get the whole model."
	case !has(r.Missing, func(name string) bool { return !strings.Contains(name, "experts.") }):
		return "Experts are missing. Probably it was trained with expert parallelism, and this is what one rank held.",
			"Gather the experts of all ranks before saving, or give all the model's files together."
	}
	return causePart, fixPart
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
