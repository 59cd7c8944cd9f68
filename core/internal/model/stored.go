package model

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Stored returns the state dict that the options choose, in the layout that it has.
func Stored(c *checkpoint.Checkpoint, o option.Options) (*Model, error) {
	wasCut := assemble.IsCut(c.Err())
	if o.Salvage {
		c = overlookingCuts(c)
	}
	path, err := train.Selection(c, o.Select, o.MasterWeights)
	if err != nil {
		return nil, err
	}
	read := c.Weights
	if o.Plain {
		read = c.PlainWeights
	}
	weights, err := read(path)
	if err != nil {
		return nil, err
	}
	lost, err := dropLost(weights, o.Salvage)
	if err != nil {
		return nil, err
	}
	m, err := Of(c, weights)
	if err != nil {
		return nil, err
	}
	if path == "" {
		m.offerMasterWeights()
	}
	m.describeWeights(o.MasterWeights)
	m.noteSalvage(lost, wasCut, o.Select != "")
	return m, nil
}

// Of returns these weights of a checkpoint as a model, with nothing changed.
func Of(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (*Model, error) {
	config, err := c.Config()
	m := &Model{
		Config: config, Params: Params(weights.Tensors), Weights: weights, Findings: slices.Concat(weights.Findings, weights.Faults),
		Sources: []*checkpoint.Checkpoint{c}, SourceBytes: c.Size(),
	}
	if c.Main != nil {
		m.Metadata = c.Main.Metadata
	}
	return m, err
}

// describeWeights says which tensors were taken and which were not.
func (m *Model) describeWeights(master bool) {
	w, taken := m.Weights, "The tensors at the top of the file are taken."
	if w.Path != "" {
		taken = fmt.Sprintf("The weights are taken from %q.", human.Clip(w.Path, 200))
	}
	if optimizer := m.Base().Part(assemble.ZeROOptimizerPart); optimizer != nil {
		isStage3 := optimizer.Err == nil && !optimizer.Root.Get(assemble.ZeROMasterKey).Exists()
		if master || isStage3 && w.Path == "module" {
			taken = fmt.Sprintf("The float32 weights are gathered from %s of DeepSpeed. Any frozen weights and buffers are widened to match.",
				human.Count(len(optimizer.Files), "rank"))
		}
	}
	m.Change(Kept, "weights", taken, w.Tensors)
	if w.Prefix != "" {
		m.Change(Renamed, "prefix", fmt.Sprintf("The prefix %q is removed from every name.", w.Prefix), w.Tensors)
	}
	if len(w.Unwrapped) > 0 {
		m.Title = ownNamesTitle
	}
	m.Change(Renamed, "wrappers", "The steps that torch.compile, FSDP, activation checkpointing or averaging put into the names are removed.", w.Unwrapped)
	m.Change(LeftOut, "optimizer state", "The optimizer state is needed only to resume training.", w.Optimizer)
	m.Change(LeftOut, "other tensors", "Other tensors lie outside the state dict that was taken.", w.Other)
}

// offerMasterWeights tells of float32 weights that are more exact than those which were taken.
func (m *Model) offerMasterWeights() {
	c, tensors := m.Base(), m.Weights.Tensors
	path, err := train.Selection(c, "", true)
	rounded := slices.IndexFunc(tensors, func(t tensor.Named) bool { return t.DType() == tensor.F16 || t.DType() == tensor.BF16 })
	if err == nil && rounded >= 0 && path != c.Main.Name {
		m.Note(diag.Infof("master-weights", "To train further in full precision, take those (--master-weights).",
			"These are the %s weights that the model ran with. DeepSpeed also saved the float32 ones that they were rounded from.",
			tensors[rounded].DType().Torch()).Ask(option.MasterWeights))
	}
}

// dropLost takes the tensors whose bytes are gone out of the weights, if the user has asked for that.
func dropLost(weights *checkpoint.Weights, salvage bool) ([]tensor.Named, error) {
	isLost := func(t tensor.Named) bool { return assemble.IsLost(t.Tensor) }
	lost := lists.Where(weights.Tensors, isLost)
	switch {
	case len(lost) == 0:
		return nil, nil
	case len(lost) == len(weights.Tensors):
		return nil, fmt.Errorf("no tensor survives, and %s cannot be written: %w", human.Clip(lost[0].Name, 200), lost[0].Err())
	case !salvage:
		err := diag.Errorf(diag.CodeOf(lost[0].Err()),
			"Get the file again from its source. If the save was interrupted, export what survives (--salvage).",
			"the archive is incomplete: the storage is missing for %s", human.List(namesOf(lost), 3))
		return nil, diag.Asking(err, diag.Ask(option.Salvage))
	}
	weights.Tensors = slices.DeleteFunc(slices.Clone(weights.Tensors), isLost)
	return lost, nil
}

func (m *Model) noteSalvage(lost []tensor.Named, wasCut, selected bool) {
	if len(lost) == 0 {
		if wasCut {
			m.Note(diag.Infof("salvaged", "", "The file is cut short, but these tensors all survive. What is lost lay after them."))
		}
		return
	}
	m.Change(LeftOut, "lost tensors", "These tensors are lost: the file does not hold their bytes.", lost)
	m.Note(diag.Warnf("salvaged", "Take those from an earlier checkpoint, if you have one.",
		"Only what survives is written, and nothing is filled in for %s: %s.", human.Count(len(lost), "lost tensor"), human.List(namesOf(lost), 8)))
	isWeight, roles := map[*tensor.Tensor]bool{}, m.Base().Roles()
	for i, t := range m.Base().Tensors() {
		isWeight[t.Tensor] = isWeight[t.Tensor] || roles[i] == checkpoint.RoleWeights || selected
	}
	m.lost = namesOf(lists.Where(lost, func(t tensor.Named) bool { return isWeight[t.Tensor] }))
}

// Rename returns the model with the user's rules applied to its names.
func (m *Model) Rename(rules option.Renames) (*Model, error) {
	if rules == "" {
		return m, nil
	}
	m = m.Clone()
	renamed := m.rename(rules.Apply)
	if len(renamed) == 0 {
		err := diag.Errorf("bad-rename", "Give the start of the names as they are exported, with its dot, as in \"backbone.=\".",
			"the rename %q changes no name: the first is %s", human.Clip(string(rules), 200), human.Clip(m.Params[0].Name, 200))
		return nil, diag.Asking(err, diag.Ask(option.Rename))
	}
	m.Title = "A safetensors file of the weights, under new names"
	m.Change(Renamed, "names", fmt.Sprintf("The names are changed as you asked: %s becomes %s, and so on.",
		human.Clip(renamed[0].Name, 200), human.Clip(rules.Apply(renamed[0].Name), 200)), renamed)
	return m, nil
}

// rename returns the tensors whose names it has changed, under their old ones.
func (m *Model) rename(newName func(string) string) (renamed []tensor.Named) {
	for i, p := range m.Params {
		if m.Params[i].Name = newName(p.Name); m.Params[i].Name != p.Name {
			renamed = append(renamed, p.Named())
		}
	}
	return renamed
}

// SharedPrefix returns the first step of the names with its dot, if all have the same and more than a module's own.
func (m *Model) SharedPrefix() string {
	step, _, _ := strings.Cut(m.Params[0].Name, ".")
	for _, p := range m.Params {
		if rest, ok := strings.CutPrefix(p.Name, step+"."); !ok || !strings.Contains(rest, ".") {
			return ""
		}
	}
	return step + "."
}

func namesOf(tensors []tensor.Named) []string {
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.Name
	}
	return names
}

// overlookingCuts returns a checkpoint whose files that are cut short count as readable. Their lost tensors stay unreadable.
func overlookingCuts(c *checkpoint.Checkpoint) *checkpoint.Checkpoint {
	if !slices.ContainsFunc(c.Parts, func(p *checkpoint.Part) bool { return assemble.IsCut(p.Err) }) {
		return c
	}
	readable := &checkpoint.Checkpoint{Name: c.Name, Files: c.Files}
	for _, p := range c.Parts {
		part := *p
		if assemble.IsCut(p.Err) {
			part.Err = nil
		}
		readable.Parts = append(readable.Parts, &part)
		if p == c.Main {
			readable.Main = &part
		}
	}
	return readable
}
