package trainer

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
)

// Torchtitan is pytorch/torchtitan.
var Torchtitan = &Trainer{Name: "torchtitan", llama: &llamaCode{names: metaNames, settings: torchtitanSettings}}

// torchtitan saves no settings. Its code scales the rotary embedding since October 2025, and did not before.
func torchtitanSettings(_ *checkpoint.Checkpoint, root tree.Node) (Llama, bool) {
	return Llama{
		Fixed: Numerics{Epsilon: 1e-5}, AdjacentPairs: true,
		State: []string{"optimizer.", "train_state.", "dataloader.", "lr_scheduler."},
	}, root.Get("train_state", "step").Exists()
}
