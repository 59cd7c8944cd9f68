package lora

import (
	"cmp"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/export"
	"depickle/core/internal/model/adapter"
	"depickle/core/internal/model/family"
	"depickle/core/tensor"
)

// An entry is a tensor under its stored name, with that name taken apart.
type entry struct {
	tensor.Named
	key adapter.Key
}

// A state is the weights of a checkpoint, as PEFT would understand their names.
type state struct {
	*checkpoint.Checkpoint
	weights  *checkpoint.Weights
	entries  []entry
	adapters []string // the names that its LoRA tensors carry
	outers   []string // what their names start with: one prefix for each wrapped model
	method   string   // another PEFT method that its tensors belong to
	role     Role
}

func readState(c *checkpoint.Checkpoint, path string) (*state, error) {
	weights, err := c.Weights(path)
	if err != nil {
		return nil, err
	}
	setOptimizerAside(c, weights)
	s := &state{Checkpoint: c, weights: weights, adapters: []string{}}
	for _, named := range weights.Tensors {
		key := adapter.Parse(named.Name)
		s.entries, s.method = append(s.entries, entry{named, key}), cmp.Or(s.method, adapter.OtherMethod(named.Name))
		if key.Part.IsLoRA() {
			s.outers = append(s.outers, key.Outer)
			if key.Adapter != "" {
				s.adapters = append(s.adapters, key.Adapter)
			}
		}
	}
	slices.Sort(s.adapters)
	slices.Sort(s.outers)
	s.adapters, s.outers = slices.Compact(s.adapters), slices.Compact(s.outers)
	s.role = s.findRole()
	return s, nil
}

// setOptimizerAside takes optimizer state out of an adapted model's weights. It lies among them
// when no wrapper key sets the two apart, and a distributed checkpoint names it after the LoRA tensors.
func setOptimizerAside(c *checkpoint.Checkpoint, w *checkpoint.Weights) {
	if !slices.ContainsFunc(w.Tensors, mayBeLoRA) {
		return
	}
	isOptimizer, roles := map[string]bool{}, c.Roles()
	for i, t := range c.Tensors() {
		if roles[i] == checkpoint.RoleOptimizer {
			isOptimizer[t.Name] = true
		}
	}
	w.Tensors = slices.DeleteFunc(w.Tensors, func(t tensor.Named) bool {
		if t.Name = join(w.Path, w.Prefix+t.Name); isOptimizer[t.Name] {
			w.Optimizer = append(w.Optimizer, t)
		}
		return isOptimizer[t.Name]
	})
}

func mayBeLoRA(t tensor.Named) bool { return adapter.MayBeLoRA(t.Name) }

// findRole looks for the weight that a LoRA tensor updates. That of an embedding or a head
// proves little: PEFT's own files hold it, and if it is tied, so do states of trainable tensors only.
func (s *state) findRole() Role {
	if len(s.outers) == 0 {
		return RoleNone
	}
	weighted := map[string]bool{}
	for _, e := range s.entries {
		if module, leaf := splitLeaf(e.key.Name); !e.key.Part.IsLoRA() && leaf != "bias" {
			weighted[module] = true
		}
	}
	role := RoleFull
	for _, e := range s.entries {
		switch {
		case !e.key.Part.IsLoRA():
		case weighted[e.key.Name] && !family.NamesVocabulary(e.key.Name):
			return RoleFull
		case !weighted[e.key.Name] || e.key.Adapter == "":
			role = RoleAdapter
		}
	}
	return role
}

// plainName returns a key's name in the model without PEFT's wrappers.
func (s *state) plainName(key adapter.Key) string {
	if len(s.outers) == 1 && key.Outer == s.outers[0] {
		return key.Name
	}
	return key.Outer + key.Name
}

// config reads the adapter_config.json that came along, if any.
func (s *state) config() (adapter.Config, error) {
	root, err := s.JSON(adapter.ConfigName)
	if err != nil || !root.Exists() {
		return adapter.Config{}, err
	}
	return adapter.NewConfig(root)
}

// otherMethod names the PEFT method that the state uses, unless that is LoRA.
func (s *state) otherMethod(config adapter.Config) string { return cmp.Or(config.Method(), s.method) }

// Identify tells from the headers whether a checkpoint is an adapter, a model
// with adapters, or neither. The file of another PEFT method counts as an
// adapter, so that the jobs can refuse it by name.
func Identify(c *checkpoint.Checkpoint) Contents {
	none := Contents{Role: RoleNone, Adapters: []string{}}
	_, configured := c.File(adapter.ConfigName)
	if !configured && !slices.ContainsFunc(c.Tensors(), mayBeLoRA) {
		return none // Most checkpoints end here, without every name being parsed.
	}
	s, err := readState(c, "")
	if err != nil {
		return none
	}
	config, _ := s.config() // A broken config gives no alpha, and the jobs say why.
	if s.role == RoleNone && config.Method() != "" {
		s.role = RoleAdapter
	}
	return Contents{Role: s.role, Method: s.otherMethod(config), Adapters: s.adapters, NeedsAlpha: s.role != RoleNone && config.DefaultAlpha() == nil}
}

func named(entries []entry) []tensor.Named {
	all := make([]tensor.Named, len(entries))
	for i, e := range entries {
		all[i] = e.Named
	}
	return all
}

func namesOf(entries []entry) []string {
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.Name
	}
	return names
}

// leftOut describes what an output without the state's other tensors lacks.
func (s *state) leftOut(taken []entry) (changes []export.Change) {
	isTaken := map[string]bool{}
	for _, e := range taken {
		isTaken[e.Name] = true
	}
	var base, others []tensor.Named
	for _, e := range s.entries {
		switch {
		case isTaken[e.Name]:
		case e.key.Adapter != "":
			others = append(others, e.Named)
		default:
			base = append(base, e.Named)
		}
	}
	for _, change := range []export.Change{
		export.NewChange(export.LeftOut, "the base model", "The base model's weights are left out.", base),
		export.NewChange(export.LeftOut, "other adapter tensors", "Other adapter tensors are left out.", others),
		export.NewChange(export.LeftOut, "optimizer state", "The optimizer state is left out.", s.weights.Optimizer),
		export.NewChange(export.LeftOut, "other tensors", "Tensors outside the model's weights are left out.", s.weights.Other),
	} {
		if change.Count > 0 {
			changes = append(changes, change)
		}
	}
	return changes
}
