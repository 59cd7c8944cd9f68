package train

import (
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/assemble"
	"depickle/internal/diag"
	"depickle/internal/option"
)

// Selection returns the path of the weights to take: the one that was selected, or that of DeepSpeed's float32 weights.
func Selection(c *checkpoint.Checkpoint, selected string, master bool) (string, error) {
	if !master {
		return selected, nil
	}
	if selected != "" {
		err := diag.Errorf("bad-option", "Choose one of the two.", "the master weights cannot be taken together with a selection")
		return "", diag.Asking(err, diag.Ask(option.MasterWeights), diag.Ask(option.Select))
	}
	path, err := findMaster(c)
	if err != nil {
		return "", diag.Asking(err, diag.Ask(option.MasterWeights))
	}
	return path, nil
}

func findMaster(c *checkpoint.Checkpoint) (path string, err error) {
	optimizer := c.Part(assemble.ZeROOptimizerPart)
	model := slices.IndexFunc(c.Parts, func(p *checkpoint.Part) bool { return p.Name == assemble.ModelPart || assemble.IsZeROModel(p.Name) })
	switch {
	case c.Err() != nil:
		return "", c.Err()
	case optimizer == nil:
		return "", diag.Errorf("no-master-weights", "Give DeepSpeed's whole folder, or convert the weights that are here.",
			"master weights lie in the optim_states.pt files of DeepSpeed's ranks, and there are none here")
	case optimizer.Err != nil:
		return "", optimizer.Err
	case strings.HasPrefix(c.Main.Name, adapter.WeightsStem):
		return "", diag.Errorf("no-master-weights", "Convert the adapter as it is, or extract one from DeepSpeed's subfolder.",
			"the master weights are not named as PEFT loads an adapter")
	case optimizer.Root.Get(assemble.ZeROMasterKey).Exists():
		return assemble.ZeROOptimizerPart + "." + assemble.ZeROMasterKey, nil
	}
	return c.Parts[model].Name, nil // In stage 3 the model has no others.
}
