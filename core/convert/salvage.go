package convert

import (
	"fmt"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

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

// salvage drops the lost tensors from the weights, if the user has asked for that.
func (j *job) salvage(wasCut bool) error {
	isLost := func(t tensor.Named) bool { return assemble.IsLost(t.Tensor) }
	lost := lists.Where(j.weights.Tensors, isLost)
	switch {
	case len(lost) == len(j.weights.Tensors):
		return fmt.Errorf("no tensor survives, and %s cannot be written: %w", human.Clip(lost[0].Name, 200), lost[0].Err())
	case len(lost) > 0 && !j.options.Salvage:
		err := diag.Errorf(diag.CodeOf(lost[0].Err()),
			"Get the file again from its source. If the save was interrupted, export what survives (--salvage).",
			"the archive is incomplete: the storage is missing for %s", human.List(namesOf(lost), 3))
		return diag.Asking(err, diag.Ask(option.Salvage))
	case len(lost) > 0:
		j.weights.Tensors = slices.DeleteFunc(j.weights.Tensors, isLost)
		j.lost = lost
		j.note(diag.Diagnostic{
			Severity: diag.Warning, Code: "salvaged",
			Message: fmt.Sprintf("Only what survives is written, and nothing is filled in for %s: %s.",
				human.Count(len(lost), "lost tensor"), human.List(namesOf(lost), 8)),
			Fix: "Take those from an earlier checkpoint, if you have one.",
		})
	case wasCut:
		j.note(diag.Diagnostic{
			Severity: diag.Info, Code: "salvaged",
			Message: "The file is cut short, but these tensors all survive. What is lost lay after them.",
		})
	}
	return nil
}

// lostWeights names the lost tensors that are no training state.
func (j *job) lostWeights() []string {
	if len(j.lost) == 0 {
		return nil
	}
	isWeight, roles := map[*tensor.Tensor]bool{}, j.checkpoint.Roles()
	for i, t := range j.checkpoint.Tensors() {
		isWeight[t.Tensor] = isWeight[t.Tensor] || roles[i] == checkpoint.RoleWeights || j.options.Select != ""
	}
	return namesOf(lists.Where(j.lost, func(t tensor.Named) bool { return isWeight[t.Tensor] }))
}
