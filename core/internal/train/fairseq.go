package train

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tree"
)

// Fairseq is facebookresearch/fairseq.
var Fairseq = &Trainer{
	Name:     "fairseq",
	state:    fairseqState,
	Position: fairseqPosition,
	Resumes: "fairseq resumes in full from checkpoint_last.pt in --save-dir, or from --restore-file. " +
		"It goes on at the saved batch of the epoch.",
}

func fairseqState(c *checkpoint.Checkpoint) *layout {
	p := partWith(c, "optimizer_history")
	if p == nil {
		return nil
	}
	// Every resume that changes the optimizer adds an entry.
	history := p.Root.Get("optimizer_history")
	last := history.At(history.Len() - 1)
	name, _ := last.Get("optimizer_name").Text()
	s := &layout{
		Progress: savedAt(p, "", p.Root), StepKey: "num_updates", Step: last.Get("num_updates"),
		Epoch:     p.Root.Get("extra_state", "train_iterator", "epoch"),
		Scheduler: new(savedAt(p, "optimizer_history", last.Get("lr_scheduler_state"))),
		Flattened: name == "FP16Optimizer" || hasKeys(p.Root, "fsdp_metadata"),
	}
	if scale := p.Root.Get("last_optimizer_state", "loss_scale"); scale.IsSet() {
		s.Scaler = new(savedAt(p, "last_optimizer_state", hf.Dict("scale", scale)))
	}
	return s
}

func fairseqPosition(record tree.Node, _ *int64) (accumulation, samples Count) {
	samples = Count{Basis: "not recorded: its batches differ in size"}
	perEpoch := record.Get("cfg", "optimization", "update_freq")
	if !perEpoch.Exists() {
		perEpoch = record.Get("args", "update_freq")
	}
	epoch := Positive(record.Get("extra_state", "train_iterator", "epoch"))
	if epoch == nil || perEpoch.Len() == 0 {
		return Count{Basis: "not recorded"}, samples
	}
	// The list has an entry for each epoch, and its last holds for all that follow.
	current := perEpoch.At(int(min(*epoch, int64(perEpoch.Len()))) - 1)
	return recorded(Positive(current), "update_freq"), samples
}
