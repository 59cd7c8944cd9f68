package convert

import (
	"fmt"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// chooseWeights returns the state dict that the options ask for.
func chooseWeights(c *checkpoint.Checkpoint, options Options) (*checkpoint.Weights, error) {
	path, err := train.Selection(c, options.Select, options.MasterWeights)
	if err != nil {
		return nil, err
	}
	weights, err := c.Weights(path)
	if err == nil && path == "" {
		weights.Findings = append(weights.Findings, offerMaster(c, weights)...)
	}
	return weights, err
}

// offerMaster tells of float32 weights that are more exact than those which were taken.
func offerMaster(c *checkpoint.Checkpoint, weights *checkpoint.Weights) []diag.Diagnostic {
	path, err := train.Selection(c, "", true)
	rounded := slices.IndexFunc(weights.Tensors, func(t tensor.Named) bool { return t.DType() == tensor.F16 || t.DType() == tensor.BF16 })
	if err != nil || rounded < 0 || path == c.Main.Name {
		return nil
	}
	return []diag.Diagnostic{{
		Severity: diag.Info, Code: "master-weights", Question: diag.Ask(option.MasterWeights),
		Message: fmt.Sprintf("These are the %s weights that the model ran with. "+
			"DeepSpeed also saved the float32 ones that they were rounded from.",
			weights.Tensors[rounded].DType().Torch()),
		Fix: "To train further in full precision, take those (--master-weights).",
	}}
}

// describeGathered says where the weights come from, if DeepSpeed's ranks held them.
func (j *job) describeGathered() (text string, isGathered bool) {
	optimizer := j.checkpoint.Part(assemble.ZeROOptimizerPart)
	if optimizer == nil {
		return "", false
	}
	isStage3 := optimizer.Err == nil && !optimizer.Root.Get(assemble.ZeROMasterKey).Exists()
	isGathered = j.options.MasterWeights || isStage3 && j.weights.Path == "module"
	return fmt.Sprintf("The float32 weights are gathered from %s of DeepSpeed. Any frozen weights and buffers are widened to match.",
		human.Count(len(optimizer.Files), "rank")), isGathered
}
