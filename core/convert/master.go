package convert

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/finding"
	"depickle/core/internal/assemble/zero"
	"depickle/core/internal/model/adapter"
	"depickle/core/internal/report/ask"
	"depickle/core/tensor"
	"depickle/internal/human"
	"depickle/internal/option"
)

const masterPath = zero.OptimizerPart + "." + zero.MasterKey

// chooseWeights returns the state dict that the options ask for.
func chooseWeights(c *checkpoint.Checkpoint, options Options) (*checkpoint.Weights, error) {
	if !options.MasterWeights {
		weights, err := c.Weights(options.Select)
		if err == nil && options.Select == "" {
			weights.Findings = append(weights.Findings, offerMaster(c, weights)...)
		}
		return weights, err
	}
	if options.Select != "" {
		err := finding.Problemf("bad-option", "Choose one of the two.", "the master weights cannot be taken together with a selection")
		return nil, ask.With(err, ask.For(option.MasterWeights), ask.For(option.Select))
	}
	path, err := findMaster(c)
	if err != nil {
		return nil, ask.With(err, ask.For(option.MasterWeights))
	}
	return c.Weights(path)
}

// findMaster returns the path of the float32 weights of a DeepSpeed save.
func findMaster(c *checkpoint.Checkpoint) (path string, err error) {
	optimizer := c.Part(zero.OptimizerPart)
	model := slices.IndexFunc(c.Parts, func(p *checkpoint.Part) bool { return p.Name == zero.ModelPart || zero.IsModel(p.Name) })
	switch {
	case c.Err() != nil:
		return "", c.Err()
	case optimizer == nil:
		return "", finding.Problemf("no-master-weights", "Give DeepSpeed's whole folder, or convert the weights that are here.",
			"master weights lie in the optim_states.pt files of DeepSpeed's ranks, and there are none here")
	case optimizer.Err != nil:
		return "", optimizer.Err
	case strings.HasPrefix(c.Main.Name, adapter.WeightsStem):
		return "", finding.Problemf("no-master-weights", "Convert the adapter as it is, or extract one from DeepSpeed's subfolder.",
			"the master weights are not named as PEFT loads an adapter")
	case optimizer.Root.Get(zero.MasterKey).Exists():
		return masterPath, nil
	}
	return c.Parts[model].Name, nil // In stage 3 the model has no others.
}

// offerMaster tells of float32 weights that are more exact than those which were taken.
func offerMaster(c *checkpoint.Checkpoint, weights *checkpoint.Weights) []finding.Finding {
	path, err := findMaster(c)
	rounded := slices.IndexFunc(weights.Tensors, func(t tensor.Named) bool { return t.DType() == tensor.F16 || t.DType() == tensor.BF16 })
	if err != nil || rounded < 0 || path == c.Main.Name {
		return nil
	}
	return []finding.Finding{{
		Severity: finding.Info, Code: "master-weights", Question: ask.For(option.MasterWeights),
		Message: fmt.Sprintf("These are the %s weights that the model ran with. DeepSpeed also saved the float32 ones that they were rounded from.",
			weights.Tensors[rounded].DType().Torch()),
		Fix: "To train further in full precision, take those (--master-weights).",
	}}
}

// describeGathered says where the weights come from, if DeepSpeed's ranks held them.
func (j *job) describeGathered() (text string, isGathered bool) {
	optimizer := j.checkpoint.Part(zero.OptimizerPart)
	if optimizer == nil {
		return "", false
	}
	isStage3 := optimizer.Err == nil && !optimizer.Root.Get(zero.MasterKey).Exists()
	isGathered = j.options.MasterWeights || isStage3 && j.weights.Path == "module"
	return fmt.Sprintf("The float32 weights are gathered from %s of DeepSpeed. Frozen weights and buffers keep their dtype.",
		human.Count(len(optimizer.Files), "rank")), isGathered
}
