package lora

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"

	"depickle/core/finding"
	"depickle/core/internal/model/layer"
	"depickle/core/internal/report/message"
	"depickle/core/lora/internal/peft"
	"depickle/core/lora/internal/update"
	"depickle/core/tensor"
)

// An adapter is the chosen one among a state's, or all of them if none was chosen.
type adapter struct {
	*state
	name    string
	config  peft.Config
	rslora  bool
	lora    []entry
	foreign []string // those of its LoRA tensors that are not in PEFT's form
	modules []*module
	resized map[string]bool // the tensors of a full state whose vocabulary is not the base's; nil if unknown
}

// A module is a layer's LoRA tensors.
type module struct {
	Module
	owner string // its name for the config
	parts map[peft.Part]*tensor.Tensor
	a, b  *tensor.Tensor
	// product says that the factors can be multiplied; grouped, that this is why they cannot.
	product, grouped bool
}

// update returns the module's update, unscaled when the scale is unknown.
func (m *module) update() update.Update {
	u := update.Update{A: m.a, B: m.b, Scale: 1, Magnitude: m.parts[peft.Magnitude], Transposed: m.Kind == kindEmbedding}
	if m.Scale != nil {
		u.Scale = *m.Scale
	}
	return u
}

const (
	kindLinear    = "linear"
	kindEmbedding = "embedding"
	kindConv      = "conv"
)

var (
	alphaOverridden = message.Template{
		Code: "lora-alpha-overridden", Severity: finding.Warning,
		Message: "Alpha %s is used in place of the config's lora_alpha, %s.",
		Fix:     "Leave it out to get the model as it was trained.",
	}
	configUnused = message.Template{
		Code: "lora-config-unused", Severity: finding.Info, Basis: finding.NotChecked,
		Message: "adapter_config.json describes one adapter, and the state has %d.",
		Fix:     "Pick its adapter (--adapter) to check the two against each other.",
	}
	configAssumed = message.Template{
		Code: "lora-config-assumed", Severity: finding.Warning, Basis: finding.NotChecked,
		Message: "adapter_config.json does not name its adapter, and is taken to describe %q.",
		Fix:     "Make sure of that: each adapter has an alpha of its own.",
	}
	duplicate = message.Template{
		Code: "lora-duplicate", Severity: finding.Error,
		Message: "Two tensors claim the same place in a module: %s.",
		Fix:     "Save the adapter again from one model.",
	}
)

// readAdapter gathers an adapter's modules from the headers and the config.
func (j *job) readAdapter(s *state, name string) (a *adapter, err error) {
	a = &adapter{state: s, name: name}
	if a.config, err = s.config(); err != nil {
		return nil, err
	}
	if several := a.config.Exists() && len(s.adapters) > 1; several && name == "" {
		a.config = peft.Config{}
		j.note(configUnused, len(s.adapters))
	} else if several {
		j.note(configAssumed, name)
	}
	a.rslora = j.RSLoRA || a.config.On("use_rslora")
	if a.config.Exists() && a.rslora != a.config.On("use_rslora") {
		return nil, finding.Problemf("bad-option", "Leave out --rslora, or the config.", "%s says that the adapter does not use rsLoRA", peft.ConfigName)
	}
	if j.Alpha != nil {
		if own := a.config.DefaultAlpha(); own != nil && *own != *j.Alpha {
			j.note(alphaOverridden, number(*j.Alpha), number(*own))
		}
		a.config = a.config.WithAlpha(*j.Alpha)
	}
	j.noteAll(duplicate, a.gatherModules())
	j.Report.NeedsAlpha = len(a.modules) > 0 && a.config.DefaultAlpha() == nil
	for _, m := range a.modules {
		a.describe(m)
	}
	return a, a.findResized(s)
}

// owns reports whether a tensor that belongs to some adapter belongs to this one.
func (a *adapter) owns(key peft.Key) bool {
	return a.name == "" || key.Adapter == "" || key.Adapter == a.name
}

func (a *adapter) gatherModules() (duplicates []string) {
	byName := map[[2]string]*module{}
	for _, e := range a.entries {
		if !e.key.Part.IsLoRA() || !a.owns(e.key) {
			continue
		}
		a.lora = append(a.lora, e)
		if e.key.Part == peft.Foreign {
			a.foreign = append(a.foreign, e.Name)
			continue
		}
		name, adapterName := a.plainName(e.key), cmp.Or(e.key.Adapter, a.name)
		m := byName[[2]string{name, adapterName}]
		if m == nil {
			m = &module{Module: Module{Name: name, Adapter: adapterName}, owner: e.key.Owner, parts: map[peft.Part]*tensor.Tensor{}}
			byName[[2]string{name, adapterName}], a.modules = m, append(a.modules, m)
		}
		if m.parts[e.key.Part] != nil {
			duplicates = append(duplicates, e.Name)
		}
		m.parts[e.key.Part] = e.Tensor
	}
	slices.SortStableFunc(a.modules, func(x, y *module) int {
		return cmp.Or(cmp.Compare(x.Adapter, y.Adapter), layer.Of(x.Name).Compare(layer.Of(y.Name)), cmp.Compare(x.Name, y.Name))
	})
	return duplicates
}

// describe fills in a module's kind, rank and scale.
func (a *adapter) describe(m *module) {
	m.a, m.b, m.Kind, m.DoRA = m.parts[peft.A], m.parts[peft.B], kindLinear, m.parts[peft.Magnitude] != nil
	if m.parts[peft.EmbeddingA] != nil || m.parts[peft.EmbeddingB] != nil {
		m.a, m.b, m.Kind = m.parts[peft.EmbeddingA], m.parts[peft.EmbeddingB], kindEmbedding
	}
	if m.a == nil || len(m.a.Shape()) < 2 || m.a.Elements() == 0 {
		return
	}
	m.Rank = m.a.Shape()[0]
	if len(m.a.Shape()) > 2 {
		m.Kind = kindConv
	}
	root, divisor := "", float64(m.Rank)
	if a.rslora {
		root, divisor = "√", math.Sqrt(divisor)
	}
	m.Formula = fmt.Sprintf("alpha / %sr = ? / %[1]s%d", root, m.Rank)
	if alpha, ok := a.config.Alpha(m.owner); ok && !a.config.TargetsParameters() {
		m.Alpha, m.Scale = &alpha, new(alpha/divisor)
		m.Formula = fmt.Sprintf("alpha / %sr = %s / %[1]s%[3]d = %s", root, number(alpha), m.Rank, number(*m.Scale))
	}
}

// companions returns what an adapter holds besides its LoRA tensors. From a full
// state they are chosen as PEFT's save_pretrained chooses them.
func (a *adapter) companions() (found []entry) {
	adapted := map[string]bool{}
	for _, m := range a.modules {
		adapted[m.Name] = true
	}
	saved := map[string]bool{}
	for _, e := range a.entries {
		// With a resized embedding, PEFT's files also hold the copies that other adapters saved.
		stray := len(a.adapters) == 0 && e.key.Adapter != "" && a.config.Exists() && !a.config.Saves(e.key.Name)
		if e.key.Part == peft.Saved && a.owns(e.key) && !stray {
			found, saved[e.key.Name] = append(found, e), true
		}
	}
	for _, e := range a.entries {
		if e.key.Part.IsLoRA() || e.key.Part == peft.Saved {
			continue
		}
		module, _ := splitLeaf(e.key.Name)
		changed := a.config.TrainsBias(e.key.Name, adapted[module]) || a.resized[e.key.Name]
		if a.role != RoleFull || changed && !saved[e.key.Name] && a.plainName(e.key) == e.key.Name {
			found = append(found, e)
		}
	}
	return found
}

func number(value float64) string { return strconv.FormatFloat(value, 'g', 6, 64) }
