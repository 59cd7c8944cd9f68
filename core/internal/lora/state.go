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
	"depickle/internal/lists"
)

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
	file := adapter.File{Metadata: s.part().Metadata}
	_, file.Configured = c.File(adapter.ConfigName)
	for _, t := range weights.Tensors {
		file.Names = append(file.Names, t.Name)
	}
	var keys []adapter.Key
	s.dialect, keys = adapter.Read(file)
	for _, key := range keys {
		if s.method = cmp.Or(s.method, key.Method); key.Part.IsLoRA() {
			s.outers = append(s.outers, key.Outer)
			if key.Adapter != "" {
				s.adapters = append(s.adapters, key.Adapter)
			}
		}
	}
	slices.Sort(s.adapters)
	slices.Sort(s.outers)
	s.adapters, s.outers = slices.Compact(s.adapters), slices.Compact(s.outers)
	for i, key := range keys {
		if !s.isInside(key) { // It keeps its whole name, so that it is not taken for one of the adapted model's.
			key.Name = key.Outer + key.Name
		}
		s.entries = append(s.entries, entry{Named: weights.Tensors[i], Key: key})
	}
	if s.role = s.findRole(); s.role == RoleAdapter && path == "" {
		err = s.addTrainedBeside()
	}
	return s, err
}

// isInside reports whether a tensor lies in the one model that the state's adapters wrap.
func (s *state) isInside(key adapter.Key) bool { return len(s.outers) == 1 && key.Outer == s.outers[0] }

// addTrainedBeside takes in the weights that training changed and that it saved in files of their own.
func (s *state) addTrainedBeside() error {
	for _, p := range s.TrainedBeside() {
		if p.Err != nil {
			return p.Err
		}
		for _, t := range p.Tensors() {
			key := adapter.Parse(t.Name)
			if key.Part == adapter.Plain { // It was trained in place, and not as a copy in modules_to_save.
				key.Part = adapter.Frozen
			}
			if !key.Part.IsLoRA() {
				s.entries = append(s.entries, entry{Named: t, Key: key})
			}
		}
	}
	return nil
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
		if module, leaf := splitLeaf(e.Key.Name); !e.Key.Part.IsLoRA() && leaf != "bias" {
			weighted[module] = true
		}
	}
	role := RoleFull
	for _, e := range s.entries {
		switch {
		case !e.Key.Part.IsLoRA():
		case weighted[e.Key.Name] && !hf.NamesVocabulary(e.Key.Name):
			return RoleFull
		case !weighted[e.Key.Name] || e.Key.Adapter == "":
			role = RoleAdapter
		}
	}
	return role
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

// input names the files that a state comes from, and the other files of tensors that were given with them.
func (s *state) input() Input {
	in, own := Input{PassedOver: []string{}}, append(s.TrainedBeside(), s.part())
	add := func(name string, taken bool) {
		if taken {
			in.Taken = append(in.Taken, name)
		} else {
			in.PassedOver = append(in.PassedOver, name)
		}
	}
	for _, p := range s.Parts {
		for _, file := range p.Files {
			add(file.Name, slices.Contains(own, p))
		}
	}
	if file, ok := s.File(adapter.ConfigName); ok {
		add(file.Name, s.role != RoleNone && !s.dialect.Pipeline)
	}
	if file, ok := s.File(hf.ConfigName); ok && s.role != RoleAdapter {
		add(file.Name, true)
	}
	return in
}

// configs reads the configs that the state's dialect goes by: one for each component of a pipeline, or one under "".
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
	if s.dialect != adapter.PEFT { // Its targets are those of a copy in PEFT's names.
		config = adapter.Config{}.WithAlpha(config.DefaultAlpha())
	}
	return map[string]adapter.Config{"": config}, err
}

// components lists the models of a pipeline that the state has tensors for.
func (s *state) components() (names []string) {
	for _, e := range s.entries {
		if e.Key.Part.IsLoRA() && e.Key.Component != "" && !slices.Contains(names, e.Key.Component) {
			names = append(names, e.Key.Component)
		}
	}
	return names
}

// Identify tells from the headers whether a checkpoint is an adapter, a model
// with adapters, or neither. The file of another PEFT method counts as an
// adapter, so that the jobs can refuse it by name.
func Identify(c *checkpoint.Checkpoint) Contents {
	none := Contents{Role: RoleNone, Adapters: []string{}}
	_, configured := c.File(adapter.ConfigName)
	if !configured && !slices.ContainsFunc(c.Tensors(), mayBeLoRA) {
		return none // Most checkpoints end here, without every name being parsed.
	}
	s, _ := readState(c, "")
	if s == nil {
		return none
	}
	configs, _ := s.configs() // A broken config gives no alpha, and the jobs say why.
	config := configs[""]
	if s.role == RoleNone && config.Method() != "" {
		s.role = RoleAdapter
	}
	found := Contents{Role: s.role, Method: cmp.Or(config.Method(), s.method), Adapters: s.adapters}
	found.NeedsAlpha = s.role != RoleNone && !s.dialect.Pipeline && config.DefaultAlpha() == nil
	if s.role == RoleAdapter {
		found.Base = config.BaseName()
	}
	if s.role == RoleAdapter && s.dialect == adapter.PEFT && found.Method == "" {
		found.NeedsExtract = found.NeedsAlpha || slices.ContainsFunc(s.entries, func(e entry) bool {
			return e.Key.Part.IsLoRA() && (e.Key.Outer == "" || adapter.Obstacle(s.storedName(e)) != "")
		})
	}
	return found
}

// storedName puts back what choosing the weights took from the start of a name.
func (s *state) storedName(e entry) string {
	return join(s.weights.Path, s.weights.Prefix+e.Name)
}

// baseModel returns the model that a full state's adapters wrap, under its own names.
func (s *state) baseModel() (*model.Model, error) {
	weights := *s.weights
	weights.Tensors, weights.Findings = nil, nil
	for _, e := range s.entries {
		if e.Key.Part == adapter.Plain || e.Key.Part == adapter.Frozen {
			weights.Tensors = append(weights.Tensors, tensor.Named{Name: e.Key.Name, Tensor: e.Tensor})
		}
	}
	return model.Of(s.Checkpoint, &weights)
}

func named(entries []entry) []tensor.Named {
	all := make([]tensor.Named, len(entries))
	for i, e := range entries {
		all[i] = e.Named
	}
	return all
}

func namesOf(entries []entry) (names nameList) {
	for _, e := range entries {
		names = append(names, e.Name)
	}
	return names
}

// leftOut describes what an output without the state's other tensors lacks.
func (s *state) leftOut(taken []entry) []model.Change {
	isTaken := map[string]bool{}
	for _, e := range taken {
		isTaken[e.Name] = true
	}
	base := lists.Where(s.entries, func(e entry) bool { return !isTaken[e.Name] && e.Key.Adapter == "" })
	others := lists.Where(s.entries, func(e entry) bool { return !isTaken[e.Name] && e.Key.Adapter != "" })
	return slices.DeleteFunc([]model.Change{
		model.NewChange(model.LeftOut, "the base model", "The base model's weights are left out.", named(base)),
		model.NewChange(model.LeftOut, "other adapter tensors", "Other adapter tensors are left out.", named(others)),
		model.NewChange(model.LeftOut, "optimizer state", "The optimizer state is left out.", s.weights.Optimizer),
		model.NewChange(model.LeftOut, "other tensors", "Tensors outside the model's weights are left out.", s.weights.Other),
	}, func(c model.Change) bool { return c.Count == 0 })
}
