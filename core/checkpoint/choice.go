package checkpoint

import (
	"fmt"
	"slices"

	"depickle/core/internal/assemble"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// noteChoice warns when the weights that were taken by default may not be those that the user wants.
func (c *Checkpoint) noteChoice(w *Weights) {
	others := slices.DeleteFunc(c.Candidates(), func(other string) bool { return other == w.Path })
	if len(others) == 0 {
		return
	}
	mixedIn := c.optimizerTensorsIn(w)
	if mixedIn > 0 {
		fix := "To leave it out, select the weights alone (--select), such as " + human.List(others, 8) + "."
		if len(others) == 1 {
			fix = fmt.Sprintf("To leave it out, take %[1]q alone (--select %[1]s).", human.Clip(others[0], 200))
		}
		w.Findings = append(w.Findings, diag.Diagnostic{
			Severity: diag.Warning, Code: "optimizer-among-weights", Fix: fix, Question: diag.Ask(option.Select, others...),
			Message: fmt.Sprintf("No key marks the weights, so everything is taken, and optimizer state makes up %s of the %s.",
				human.Int(mixedIn), human.Count(len(w.Tensors), "tensor")),
		})
	}
	w.Findings = append(w.Findings, diag.Diagnostic{
		Severity: diag.Warning, Code: "several-candidates", Path: w.Path,
		Message: fmt.Sprintf("There are several candidates for the weights. Taken: %s. Also there: %s.",
			describePath(w.Path), human.List(others, 8)),
		Fix:      "Select another if you want that one alone.",
		Question: diag.Ask(option.Select, others...),
	})
}

func (c *Checkpoint) optimizerTensorsIn(w *Weights) (count int) {
	if w.Path != "" {
		return 0
	}
	for _, leaf := range c.lead().Leaves {
		if assemble.RoleOf(leaf) == RoleOptimizer {
			count++
		}
	}
	return count
}
