package lora

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// confirmConfig reads the written config as PEFT would, and holds it against every module.
func (a *selection) confirmConfig(_ context.Context, written *export.Written) (model.Check, error) {
	root, err := tree.ReadJSON(written.Files[adapter.ConfigName])
	if err != nil {
		return model.Check{}, err
	}
	config, err := adapter.NewConfig(root)
	if err != nil {
		return model.Check{}, err
	}
	for _, m := range a.modules {
		if kind, detail := m.configFault(config); kind != sound {
			return model.Check{}, export.Failure("%s does not describe %s%s", adapter.ConfigName, human.Clip(m.Name, 200), detail)
		}
	}
	return model.Check{Title: "The config fits", Detail: adapter.ConfigName + " targets every module, at the rank of its tensors."}, nil
}

// facts gathers what a config has to say about the tensors.
func (a *selection) facts(taken []entry) (adapter.Facts, error) {
	facts := adapter.Facts{Ranks: map[string]int64{}, RSLoRA: a.modules[0].scaled.RSLoRA, DoRA: a.modules[0].DoRA}
	biased := func(m *module) bool { return m.parts[adapter.BiasB] != nil }
	facts.Bias = slices.ContainsFunc(a.modules, biased)
	m, err := newModel(a.state)
	if err != nil {
		return facts, err
	}
	for _, module := range a.modules {
		facts.Ranks[module.owner] = module.Rank
		weight := m.find(nil, m.weightName(module, nil))
		irregular := module.DoRA != facts.DoRA || biased(module) != facts.Bias && module.Kind != adapter.Embedding
		if irregular || a.config.TargetsParameters() || weight == nil && a.role == RoleFull {
			return facts, diag.Errorf("lora-config", "Keep the names, or save the adapter with PEFT.",
				"no config can be derived for %s: it is not a plain layer like the others (target_parameters, or DoRA or lora_bias on some modules only)", human.Clip(module.Name, 200))
		}
		if weight != nil && module.Kind == adapter.Linear {
			weight.module = module
		}
	}
	layouts := m.surveyLayouts()
	facts.FanInFanOut = slices.ContainsFunc(m.slots, func(s *slot) bool {
		return s.module != nil && len(s.base.Shape()) == 2 && layouts.of(s, false) == LayoutConv1D
	})
	for _, e := range taken {
		if module, _ := splitLeaf(e.key.Name); e.key.Part == adapter.Saved || e.key.Part == adapter.Plain && a.config.Saves(e.key.Name) {
			facts.Saved = append(facts.Saved, cmp.Or(e.key.Owner, module))
		}
	}
	if a.role == RoleFull {
		facts.Others = m.modulesBesides(facts.Ranks)
	}
	return facts, nil
}

// modulesBesides lists every module that holds a tensor, or holds a module that does.
func (m *merged) modulesBesides(adapted map[string]int64) []string {
	modules := map[string]bool{}
	for _, s := range m.slots {
		for module, _ := splitLeaf(s.name); module != ""; module, _ = splitLeaf(module) {
			if adapted[module] == 0 {
				modules[module] = true
			}
		}
	}
	return slices.Collect(maps.Keys(modules))
}
