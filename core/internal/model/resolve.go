package model

import (
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Resolve returns a checkpoint's model in the form that transformers loads, as far as the files and the options say
// what it is. Anything else stays as it is stored. It reads headers, and at most the start of a few tensors.
func Resolve(ctx context.Context, c *checkpoint.Checkpoint, o option.Options) (*Model, error) {
	stored, err := Stored(c, o)
	if err != nil {
		return nil, err
	}
	return stored.Resolve(ctx, o)
}

// Resolve is the second half of [Resolve], for a model that is still as it was stored.
func (m *Model) Resolve(ctx context.Context, o option.Options) (*Model, error) {
	m = m.Clone()
	m.findConfigInPickle()
	if inner := m.inside(); inner != nil {
		// Without a config to load it with, the prefix may be what the user's own module needs.
		resolved, err := inner.resolve(ctx, o)
		if err != nil || resolved.Converted || m.Config.ModelType() != "" || o.To != "" && resolved.Unresolved != nil {
			return resolved, err
		}
	}
	return m.resolve(ctx, o)
}

func (m *Model) resolve(ctx context.Context, o option.Options) (*Model, error) {
	layout, lookAlike := m.stateDict().recognise()
	m.noteUnusedAnswers(layout, o)
	switch {
	case len(m.lost) > 0: // A layout would take a lost bias for one that the model never had.
	case layout != nil:
		return m.convert(ctx, layout, o)
	case lookAlike != nil && !m.Fit().IsWhole():
		m.Unresolved = lookAlike
	}
	if o.To != "" {
		m.dropUnusedHeads()
	}
	return m, m.findTie(ctx)
}

// dropUnusedHeads leaves out what the class would drop, for a job that wants that class and nothing else.
// By default they stay, since another class may load them: BERT's pooler, or a value head.
func (m *Model) dropUnusedHeads() {
	fit := m.Fit()
	if !fit.IsWhole() {
		return
	}
	m.LeaveOut(fit.UnusedHeads(), "other heads", fit.Class+" has no use for these.")
	m.Note(lists.Where(fit.Findings(), func(f diag.Diagnostic) bool { return strings.HasPrefix(f.Code, "drops-") })...)
}

// A stateDict is what a layout is recognised in.
type stateDict struct {
	checkpoint *checkpoint.Checkpoint
	weights    *checkpoint.Weights
	given      tree.Node // config.json, if there is one
}

// Layout returns that of the parameters, from the headers alone. It is nil if they have none.
func (m *Model) Layout() *Layout { return m.stateDict().layout() }

func (s stateDict) layout() *Layout {
	layout, _ := s.recognise()
	return layout
}

func (m *Model) stateDict() stateDict {
	weights := *m.Weights
	weights.Tensors = m.Tensors()
	return stateDict{checkpoint: m.Base(), weights: &weights, given: m.Config.Node}
}

// recognise returns the layout that a state dict is in. If it only resembles one, lookAlike says what stands in the way.
func (s stateDict) recognise() (layout *Layout, lookAlike error) {
	if layout, lookAlike = recogniseGPT2(s); layout != nil || lookAlike != nil {
		return layout, lookAlike
	}
	return recogniseLlama(s)
}

// IsLookAlike tells the Unresolved of weights that only resemble a known model from an open question or a fault.
func IsLookAlike(unresolved error) bool {
	return slices.Contains([]string{"not-gpt2", "gpt2-inside", "not-llama"}, diag.CodeOf(unresolved))
}

// convert gives the model the names, the layout and the config of transformers.
func (m *Model) convert(ctx context.Context, layout *Layout, answers option.Options) (*Model, error) {
	converted, err := layout.convert(ctx, m, answers)
	if err != nil {
		fault := diag.FromError(diag.Warning, "", err)
		if !slices.Contains(misfits, fault.Code) || fault.Question != nil { // An answer may be what is wrong.
			return nil, err
		}
		m.Unresolved = err
		if m.misfit = hf.CheckFit(m.Config.Node, m.Tensors()); m.misfit.Verdict != diag.DoesNotFit || m.Config.ModelType() != gpt2Type {
			m.misfit = hf.Faulty(fault.Message)
		}
		return m, nil
	}
	if m.Unresolved = converted.Unresolved; m.Unresolved != nil {
		return m, nil //nolint:nilerr // An open question leaves the model as it is stored.
	}
	converted.Metadata = map[string]string{"model_name": converted.name()}
	if merged := m.Metadata[MergedKey]; merged != "" {
		converted.Metadata[MergedKey] = merged
	}
	return converted, nil
}

func (m *Model) name() string {
	if main := m.Base().Main; main != nil && len(main.Files) == 1 {
		if stem := strings.TrimSuffix(main.Name, path.Ext(main.Name)); stem != "" {
			return strings.ToValidUTF8(stem, "\uFFFD")
		}
	}
	return m.Config.ModelType()
}

// noteUnusedAnswers names the settings that were given for a model that has no place for them.
func (m *Model) noteUnusedAnswers(layout *Layout, o option.Options) {
	if (layout == nil || layout.IsGPT2()) && (o.RopeTheta != 0 || o.RopeFactor != 0 || o.NormEps != 0) {
		m.NoteUnused("The rotary settings and the epsilon are not used, because this is no Llama in a trainer's layout.")
	}
	if (layout == nil || !layout.IsGPT2()) && o.Activation != "" {
		m.NoteUnused("The activation is not used, because this is no GPT-2.")
	}
	if layout == nil && o.NHead != 0 {
		m.NoteUnused("The head count is not used, because this is no GPT-2 or Llama in a trainer's layout.")
	}
}

// NoteUnused says why an option has no effect.
func (m *Model) NoteUnused(why string) { m.Note(diag.Infof("unused-option", "", "%s", why)) }

const ownNamesTitle = "A safetensors file of the weights, under the model's own names"

// inside returns the one model that a wrapper, such as a LightningModule, holds as an attribute, or nil.
func (m *Model) inside() *Model {
	s := m.stateDict()
	prefix := s.innerPrefix()
	if prefix == "" {
		return nil
	}
	inner := m.Clone()
	outside := hf.Beside(prefix, s.weights.Tensors)
	inner.Params = slices.DeleteFunc(inner.Params, func(p Param) bool { return !strings.HasPrefix(p.Name, prefix) })
	renamed := inner.rename(func(name string) string { return name[len(prefix):] })
	inner.Title, inner.Weights = ownNamesTitle, s.below(prefix).weights
	inner.Change(Renamed, "prefix", fmt.Sprintf("The prefix %q of the module that trained it is removed.", human.Clip(prefix, 200)), renamed)
	inner.Change(LeftOut, "the wrapper's tensors", "Other tensors belong to the module around the model.", outside)
	if len(outside) > 0 {
		inner.Note(diag.Warnf("outside-the-model", "If one of them is a head that you trained, export the weights as they are too (--plain).",
			"These lie beside the model in the module that trained it, and are left out: %s.", human.List(namesOf(outside), 4)).Ask(option.Plain))
	}
	return inner
}

// innerPrefix is empty unless exactly one model lies below a prefix.
func (s stateDict) innerPrefix() string {
	if s.layout() != nil || hf.CheckFit(s.given, s.weights.Tensors).IsWhole() {
		return ""
	}
	prefixes := hf.Prefixes(s.given, s.weights.Tensors)
	if len(prefixes) == 0 {
		prefixes = s.layoutPrefixes()
	}
	if len(prefixes) != 1 {
		return ""
	}
	return prefixes[0]
}

func (s stateDict) below(prefix string) stateDict {
	inner := *s.weights
	inner.Prefix += prefix
	inner.Tensors = hf.Below(prefix, inner.Tensors)
	s.weights = &inner
	return s
}

// layoutPrefixes lists the outermost prefixes below which the names are in a trainer's layout.
func (s stateDict) layoutPrefixes() (found []string) {
	const deepest, mostTries = 3, 32 // Each try is a pass over all names.
	tried := map[string]bool{}
	for depth := 1; depth <= deepest; depth++ {
		for _, t := range s.weights.Tensors {
			if len(tried) == mostTries {
				return found
			}
			steps := strings.SplitAfterN(t.Name, ".", depth+1)
			if len(steps) <= depth {
				continue
			}
			prefix := strings.Join(steps[:depth], "")
			isWithinFound := slices.ContainsFunc(found, func(outer string) bool { return strings.HasPrefix(prefix, outer) })
			// What lies beside a body, such as its head, belongs to the same model.
			if tried[prefix] || isWithinFound || steps[depth-1] == hf.GPT2Prefix {
				continue
			}
			tried[prefix] = true
			if s.below(prefix).layout() != nil {
				found = append(found, prefix)
			}
		}
	}
	return found
}

// configClass finds the model type in the class of a pickled config, whose own attributes lack it.
var configClass = regexp.MustCompile(`^transformers\.(?:models\.\w+\.)?configuration_(\w+)\.\w+Config$`)

// findConfigInPickle takes a config of transformers that was saved beside the weights, if they prove to be its model.
func (m *Model) findConfigInPickle() {
	if m.Config.Exists() || m.Layout() != nil { // A layout knows where its trainer keeps the settings.
		return
	}
	s, root := m.stateDict(), m.Base().Root()
	for _, holder := range []tree.Node{s.module(), root, root.Get("hyper_parameters")} {
		for _, key := range []string{"config", "hf_config", "model_config"} {
			s.given = asConfig(holder.Get(key))
			if s.given.Exists() && (hf.CheckFit(s.given, s.weights.Tensors).IsWhole() || len(hf.Prefixes(s.given, s.weights.Tensors)) == 1) {
				m.Config = hf.NewConfig(s.given)
				m.Describe(Added, hf.ConfigName, fmt.Sprintf("config.json is written from the %q that the checkpoint holds.", key))
				return
			}
		}
	}
}

// module returns the node that holds the weights.
func (s stateDict) module() tree.Node {
	return s.checkpoint.Root().Get(strings.FieldsFunc(s.weights.Path+"."+s.weights.Prefix, func(r rune) bool { return r == '.' })...)
}

// asConfig returns a pickled value as config.json would hold it. It is absent unless that is a config of transformers.
func asConfig(value tree.Node) tree.Node {
	class := configClass.FindStringSubmatch(value.Class())
	if class == nil && value.Get("model_type").Kind() != tree.Text {
		return tree.Node{}
	}
	config := tree.NewDict()
	if class != nil {
		config.Put("model_type", class[1])
	}
	for key, setting := range value.Children() {
		name := key.String()
		if (name == "dtype" || name == "torch_dtype") && setting.IsSet() {
			setting = tree.Of(strings.TrimPrefix(setting.String(), "torch."))
		}
		if !strings.HasPrefix(name, "_") {
			config.Put(name, setting)
		}
	}
	return AsJSON(tree.Of(config))
}

// AsJSON returns settings as they would be read from their file: a tuple is a list, and no value holds itself.
// It is absent if they are too large for one.
func AsJSON(settings tree.Node) tree.Node {
	text, _ := tree.WriteJSON(settings)
	read, _ := tree.ReadJSON(source.Bytes(hf.ConfigName, text))
	return read
}

func stateDictOf(c *checkpoint.Checkpoint, weights *checkpoint.Weights) stateDict {
	config, _ := c.Config() // The jobs that need it say if it is damaged.
	return stateDict{checkpoint: c, weights: weights, given: config.Node}
}

// LayoutOf is [Model.Layout] for these weights of a checkpoint.
func LayoutOf(c *checkpoint.Checkpoint, weights *checkpoint.Weights) *Layout {
	return stateDictOf(c, weights).layout()
}

// Inside returns the weights of the one model that a wrapper holds as an attribute, and the wrapper's other tensors.
// Without exactly one it returns the weights as they are.
func Inside(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (_ *checkpoint.Weights, outside []tensor.Named) {
	s := stateDictOf(c, weights)
	prefix := s.innerPrefix()
	return s.below(prefix).weights, hf.Beside(prefix, weights.Tensors)
}

// StoredFit judges a model that is still as it was stored. Without a config of transformers, it goes by what the model converts to.
func (m *Model) StoredFit(ctx context.Context) *hf.FitResult {
	if m.Config.ModelType() != "" {
		return m.Fit()
	}
	resolved, err := m.Resolve(ctx, option.Options{})
	if err == nil && resolved.misfit == nil && !IsLookAlike(resolved.Unresolved) {
		err = resolved.Unresolved
	}
	if err != nil {
		return hf.NotChecked("", diag.FromError(diag.Info, "", err).Message)
	}
	fit := resolved.Fit()
	if fit.IsWhole() && !fit.Derived {
		fit.Summary = "In its trainer's layout it has all that " + fit.Class + " needs, and it can be converted to that."
	}
	return fit
}
