package lora

import (
	"cmp"
	"fmt"
	"strconv"

	"depickle/core/finding"
	"depickle/core/internal/model/adapter"
	"depickle/core/internal/report/ask"
	"depickle/core/internal/report/message"
	"depickle/core/lora/internal/update"
	"depickle/core/tensor"
	"depickle/internal/option"
)

// A selection is the chosen adapter among a state's, or all of them if none was chosen.
type selection struct {
	*state
	name    string
	config  adapter.Config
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
	parts map[adapter.Part]*tensor.Tensor
	a, b  *tensor.Tensor
	// product says that the factors can be multiplied; grouped, that this is why they cannot.
	product, grouped bool
}

// update returns the module's update, unscaled when the scale is unknown.
func (m *module) update() update.Update {
	u := update.Update{A: m.a, B: m.b, Scale: 1, Magnitude: m.parts[adapter.Magnitude], Transposed: m.Kind == adapter.Embedding}
	if m.Scale != nil {
		u.Scale = *m.Scale
	}
	return u
}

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
func (j *job) readAdapter(s *state, name string) (a *selection, err error) {
	a = &selection{state: s, name: name}
	if a.config, err = s.config(); err != nil {
		return nil, err
	}
	if several := a.config.Exists() && len(s.adapters) > 1; several && name == "" {
		a.config = adapter.Config{}
		j.note(asking(configUnused, option.Adapter, s.adapters...), len(s.adapters))
	} else if several {
		j.note(configAssumed, name)
	}
	a.rslora = j.RSLoRA || a.config.On("use_rslora")
	if a.config.Exists() && a.rslora != a.config.On("use_rslora") {
		err := finding.Problemf("bad-option", "Leave out --rslora, or the config.", "%s says that the adapter does not use rsLoRA", adapter.ConfigName)
		return nil, ask.With(err, ask.For(option.RSLoRA))
	}
	if j.Alpha != nil {
		if own := a.config.DefaultAlpha(); own != nil && *own != *j.Alpha {
			j.note(alphaOverridden, number(*j.Alpha), number(*own))
		}
		a.config = a.config.WithAlpha(*j.Alpha)
	}
	j.noteAll(duplicate, a.gatherModules())
	j.Report.NeedsAlpha = len(a.modules) > 0 && a.config.DefaultAlpha() == nil
	return a, a.findResized(s)
}

// owns reports whether a tensor that belongs to some adapter belongs to this one.
func (a *selection) owns(key adapter.Key) bool {
	return a.name == "" || key.Adapter == "" || key.Adapter == a.name
}

func (a *selection) gatherModules() (duplicates []string) {
	var tensors []adapter.Tensor
	for _, e := range a.entries {
		if !e.key.Part.IsLoRA() || !a.owns(e.key) {
			continue
		}
		a.lora = append(a.lora, e)
		if e.key.Part == adapter.Foreign {
			a.foreign = append(a.foreign, e.Name)
			continue
		}
		e.key.Adapter = cmp.Or(e.key.Adapter, a.name)
		tensors = append(tensors, adapter.Tensor{Named: e.Named, Key: e.key, Target: a.plainName(e.key)})
	}
	modules, duplicates := adapter.Modules(tensors, a.config, a.rslora)
	for _, m := range modules {
		reported := Module{
			Name: m.Target, Adapter: m.Adapter, Kind: m.Kind, DoRA: m.Parts[adapter.Magnitude] != nil,
			Rank: m.Rank, Alpha: m.Alpha, Scale: m.Scale, Formula: a.formula(m),
		}
		a.modules = append(a.modules, &module{Module: reported, owner: m.Owner, parts: m.Parts, a: m.A, b: m.B})
	}
	return duplicates
}

// formula derives a module's scale, as far as it is known.
func (a *selection) formula(m *adapter.Module) string {
	root := ""
	if a.rslora {
		root = "√"
	}
	switch {
	case m.Rank == 0:
		return ""
	case m.Scale == nil:
		return fmt.Sprintf("alpha / %sr = ? / %[1]s%d", root, m.Rank)
	}
	return fmt.Sprintf("alpha / %sr = %s / %[1]s%[3]d = %s", root, number(*m.Alpha), m.Rank, number(*m.Scale))
}

// companions returns what an adapter holds besides its LoRA tensors. From a full
// state they are chosen as PEFT's save_pretrained chooses them.
func (a *selection) companions() (found []entry) {
	adapted := map[string]bool{}
	for _, m := range a.modules {
		adapted[m.Name] = true
	}
	saved := map[string]bool{}
	for _, e := range a.entries {
		// With a resized embedding, PEFT's files also hold the copies that other adapters saved.
		stray := len(a.adapters) == 0 && e.key.Adapter != "" && a.config.Exists() && !a.config.Saves(e.key.Name)
		if e.key.Part == adapter.Saved && a.owns(e.key) && !stray {
			found, saved[e.key.Name] = append(found, e), true
		}
	}
	for _, e := range a.entries {
		if e.key.Part.IsLoRA() || e.key.Part == adapter.Saved {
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
