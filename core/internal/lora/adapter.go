package lora

import (
	"cmp"
	"context"
	"strconv"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// A selection is the chosen adapter among a state's, or all of them if none was chosen.
type selection struct {
	*state
	name string
	// configs has one for each component of a pipeline. Any other adapter has one, under "".
	configs   map[string]adapter.Config
	config    adapter.Config // that one, or the bound component's
	bound     bool           // to one model of a pipeline, the component
	component string
	lora      []entry
	foreign   []string // those of its LoRA tensors whose meaning is unknown
	modules   []*module
	resized   map[string]bool // the tensors of a full state whose vocabulary is not the base's; nil if unknown
}

// A module is a layer's LoRA tensors.
type module struct {
	Module
	owner   string // its name for the config
	config  adapter.Config
	scaled  adapter.Scaled
	stacked bool // A holds several factors, and B does not show which rows are whose
	parts   map[adapter.Part]*tensor.Tensor
	a, b    *tensor.Tensor
	// product says that the factors can be multiplied; grouped, that this is why they cannot.
	product, grouped bool
}

// update returns the module's update, unscaled when the scale is unknown.
func (m *module) update() Update {
	u := Update{A: m.a, B: m.b, Scale: 1, Magnitude: m.parts[adapter.Magnitude], Transposed: m.Kind == adapter.Embedding}
	if m.Scale != nil {
		u.Scale = *m.Scale
	}
	return u
}

var (
	configUnused = diag.Template{
		Code: "lora-config-unused", Severity: diag.Info, Basis: diag.NotChecked,
		Message: "adapter_config.json describes one adapter, and the state has %d.",
		Fix:     "Pick its adapter (--adapter) to check the two against each other.",
	}
	configAssumed = diag.Template{
		Code: "lora-config-assumed", Severity: diag.Warning, Basis: diag.NotChecked,
		Message: "adapter_config.json does not name its adapter, and is taken to describe %q.",
		Fix:     "Make sure of that: each adapter has an alpha of its own.",
	}
	duplicate = diag.Template{
		Code: "lora-duplicate", Severity: diag.Error,
		Message: "Two tensors claim the same place in a module: %s.",
		Fix:     "Save the adapter again from one model.",
	}
)

// readAdapter gathers an adapter's modules from the headers and the config.
func (j *job) readAdapter(ctx context.Context, s *state, name string) (a *selection, err error) {
	a = &selection{state: s, name: name}
	if a.configs, err = s.configs(); err != nil {
		return nil, err
	}
	if several := a.configs[""].Exists() && len(s.adapters) > 1; several && name == "" {
		a.configs = nil
		j.note(asking(configUnused, option.Adapter, s.adapters...), len(s.adapters))
	} else if several {
		j.note(configAssumed, name)
	}
	a.config = a.configs[""]
	if j.Alpha != nil {
		a.config = a.config.WithAlpha(*j.Alpha)
	}
	modules, duplicates := s.dialect.Modules(a.gatherTensors())
	if err := j.scale(ctx, a, modules); err != nil {
		return nil, err
	}
	for _, m := range modules {
		reported := Module{
			Name: m.Target, Adapter: m.Adapter, Component: m.Component, Kind: m.Kind,
			DoRA: m.Parts[adapter.Magnitude] != nil, Rank: m.Rank, Alpha: m.Alpha,
		}
		reported.Scale, reported.Formula = j.scaled(m)
		a.modules = append(a.modules, &module{
			Module: reported, owner: m.Owner, config: a.configs[m.Component], scaled: m.Scaled, stacked: m.Stacked > 1,
			parts: m.Parts, a: m.A, b: m.B,
		})
	}
	j.noteAll(duplicate, duplicates)
	j.Report.NeedsAlpha = a.needsAlpha()
	if len(a.lora) > 0 {
		j.Report.Dialect = s.dialect.Name
	}
	return a, a.findResized(s)
}

// owns reports whether a tensor that belongs to some adapter belongs to this one.
func (a *selection) owns(key adapter.Key) bool {
	return a.name == "" || key.Adapter == "" || key.Adapter == a.name
}

// gatherTensors sorts the adapter's LoRA tensors, and returns those that make up its modules.
func (a *selection) gatherTensors() (tensors []adapter.Tensor) {
	for _, e := range a.entries {
		if !e.key.Part.IsLoRA() || !a.owns(e.key) {
			continue
		}
		a.lora = append(a.lora, e)
		if e.key.Part == adapter.Foreign {
			a.foreign = append(a.foreign, e.Name)
		} else if e.key.Part != adapter.Training {
			e.key.Adapter = cmp.Or(e.key.Adapter, a.name)
			tensors = append(tensors, adapter.Tensor{Named: e.Named, Key: e.key, Target: a.plainName(e.key)})
		}
	}
	return tensors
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
		if e.key.Part.IsLoRA() || e.key.Part == adapter.Saved || !a.covers(e.key) {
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
