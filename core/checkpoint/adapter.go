package checkpoint

import (
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/internal/lists"
)

func isAdapterFile(p *Part) bool { return strings.HasPrefix(p.Name, adapter.WeightsStem+".") }

// besideNames are those under which LLaVA, Qwen's vision trainers and LongLoRA save what they train beside an adapter.
var besideNames = []string{"non_lora_trainables.bin", "non_lora_state_dict.bin", "trainable_params.bin"}

// isTrainedBeside also knows such a file by its names, which are those of a PeftModel without any LoRA tensor.
func isTrainedBeside(p *Part) bool {
	isOther := func(t tensor.Named) bool {
		return !strings.HasPrefix(t.Name, adapter.Wrapper) || adapter.MayBeLoRA(t.Name)
	}
	return slices.Contains(besideNames, p.Name) || !isAdapterFile(p) && len(p.Leaves) > 0 && !slices.ContainsFunc(p.Tensors(), isOther)
}

// TrainedBeside returns the parts that hold what the run of an adapter trained besides that adapter.
func (c *Checkpoint) TrainedBeside() []*Part {
	if c.Main == nil || !isAdapterFile(c.Main) {
		return nil
	}
	return lists.Where(c.Parts, isTrainedBeside)
}

// AsAdapter returns the adapter that lies in the folder of a model, as PEFT would take it from there, or else c, which may be nil.
func (c *Checkpoint) AsAdapter() *Checkpoint {
	if c != nil && c.adapter != nil {
		return c.adapter
	}
	return c
}
