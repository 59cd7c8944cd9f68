package lora

import (
	"cmp"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
)

// An entry is a tensor under its stored name, with that name taken apart.
type entry struct {
	tensor.Named
	key adapter.Key
}

// A state is the weights of a checkpoint, with their names taken apart.
type state struct {
	*checkpoint.Checkpoint
	weights  *checkpoint.Weights
	dialect  *adapter.Dialect
	entries  []entry
	adapters []string // the names that its LoRA tensors carry
	outers   []string // what their names start with: one prefix for each wrapped model
	method   string   // another PEFT method that its tensors belong to
	role     Role
}

func readState(c *checkpoint.Checkpoint, path string) (*state, error) {
	weights, err := c.PlainWeights(path)
	if err != nil {
		return nil, err
	}
	setOptimizerAside(c, weights)
	s := &state{Checkpoint: c, weights: weights, adapters: []string{}}
	var file adapter.File
	_, file.Configured = c.File(adapter.ConfigName)
	file.Metadata = s.part().Metadata
	for _, t := range weights.Tensors {
		file.Names = append(file.Names, t.Name)
	}
	var keys []adapter.Key
	s.dialect, keys = adapter.Read(file)
	for i, key := range keys {
		s.entries, s.method = append(s.entries, entry{weights.Tensors[i], key}), cmp.Or(s.method, key.Method)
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
		case weighted[e.key.Name] && !hf.NamesVocabulary(e.key.Name):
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

// part returns the part that the weights were taken from.
func (s *state) part() *checkpoint.Part {
	for _, p := range s.Parts {
		if prefix := s.Prefix(p); prefix != "" && strings.HasPrefix(s.weights.Path+".", prefix) {
			return p
		}
	}
	return s.Parts[0]
}

// configs reads the configs that the state's dialect goes by.
func (s *state) configs() (map[string]adapter.Config, error) {
	if text := s.part().Metadata[adapter.MetadataKey]; text != "" && s.dialect == adapter.Diffusers {
		root, err := tree.ReadJSON(source.Bytes(adapter.MetadataKey, []byte(text)))
		if err != nil {
			return nil, err
		}
		return adapter.ComponentConfigs(root)
	}
	if s.dialect.Pipeline {
		return nil, nil
	}
	root, err := s.JSON(adapter.ConfigName)
	if err != nil || !root.Exists() {
		return nil, err
	}
	config, err := adapter.NewConfig(root)
	if alpha := config.DefaultAlpha(); s.dialect != adapter.PEFT {
		config = adapter.Config{} // Its targets are those of a copy in PEFT's names.
		if alpha != nil {
			config = config.WithAlpha(*alpha)
		}
	}
	return map[string]adapter.Config{"": config}, err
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
	configs, _ := s.configs() // A broken config gives no alpha, and the jobs say why.
	config := configs[""]
	if s.role == RoleNone && config.Method() != "" {
		s.role = RoleAdapter
	}
	found := Contents{Role: s.role, Method: s.otherMethod(config), Adapters: s.adapters}
	found.NeedsAlpha = s.role != RoleNone && !s.dialect.Pipeline && config.DefaultAlpha() == nil
	if s.role == RoleAdapter && s.dialect == adapter.PEFT && found.Method == "" {
		found.NeedsExtract = found.NeedsAlpha || slices.ContainsFunc(s.entries, func(e entry) bool {
			return e.key.Part.IsLoRA() && (e.key.Outer == "" || adapter.Obstacle(s.storedName(e)) != "")
		})
	}
	return found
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
func (s *state) leftOut(taken []entry) (changes []model.Change) {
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
	for _, change := range []model.Change{
		model.NewChange(model.LeftOut, "the base model", "The base model's weights are left out.", base),
		model.NewChange(model.LeftOut, "other adapter tensors", "Other adapter tensors are left out.", others),
		model.NewChange(model.LeftOut, "optimizer state", "The optimizer state is left out.", s.weights.Optimizer),
		model.NewChange(model.LeftOut, "other tensors", "Tensors outside the model's weights are left out.", s.weights.Other),
	} {
		if change.Count > 0 {
			changes = append(changes, change)
		}
	}
	return changes
}
