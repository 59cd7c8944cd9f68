package checkpoint

import (
	"fmt"

	"depickle/core/internal/assemble"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// explainCut gives the weights of a file that is cut short an error that says how many of them survive.
func (c *Checkpoint) explainCut() {
	if c.Main == nil || !assemble.IsCut(c.Main.Err) {
		return
	}
	var weights int
	var lost []string
	for i, role := range c.Roles()[:len(c.Main.Leaves)] {
		if leaf := c.Main.Leaves[i]; role == RoleWeights {
			weights++
			if assemble.IsLost(leaf.Tensor) {
				lost = append(lost, leaf.Name)
			}
		}
	}
	if len(lost) == weights {
		return
	}
	survivors, fix := fmt.Sprintf("All its weights survive (%s)", human.Count(weights, "tensor")), "Export them (--salvage)."
	if len(lost) > 0 {
		survivors = fmt.Sprintf("Only %s of its %s weight tensors survive. Lost: %s",
			human.Int(weights-len(lost)), human.Int(weights), human.List(lost, 3))
		fix = "If it is a download, get the file again. If the save was cut short, export what survives (--salvage)."
	}
	err := diag.Errorf("truncated", fix, "the file is truncated: it ends before its data does. %s", survivors)
	c.Main.RestateCut(diag.Asking(err, diag.Ask(option.Salvage)))
}
