package training

import (
	"cmp"
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/finding"
	"depickle/core/internal/tree"
)

// A Layout names the trainer that wrote a checkpoint.
type Layout string

// The layouts. Plain is any other.
const (
	DLM       Layout = "dlm"
	Twinkle   Layout = "twinkle"
	Trainer   Layout = "Hugging Face Trainer"
	NanoGPT   Layout = "nano-gpt"
	Karpathy  Layout = "nanoGPT"
	Lightning Layout = "Lightning"
	Plain     Layout = "PyTorch"
)

// StateFile is where twinkle and Trainer keep their progress.
const StateFile = "trainer_state.json"

// Progress is the trainer's own record of how far it got. A nil number is unknown.
type Progress struct {
	Saved          // the node is the dict that holds the counters
	StepKey string // what the trainer calls its step
	Step    *int64 // twinkle counts micro-batches, the others optimizer updates
	Epoch   *float64
}

// Accumulation returns the micro-batches per update, where the progress records them.
func (p Progress) Accumulation() *int64 { return Positive(p.Node().Get("gradient_accumulation_steps")) }

// Updates returns the trainer's step as a number of optimizer updates.
func (r *Run) Updates() *int64 {
	p := r.Progress
	switch {
	case p.Step == nil || r.Layout != Twinkle:
		return p.Step
	case p.Accumulation() == nil:
		return nil
	}
	return new(*p.Step / *p.Accumulation())
}

var stepKeys = []string{"cur_step", "global_step", "iter_num", "step", "global_steps", "iteration", "steps"}

func (r *Run) readProgress(ctx context.Context, c *checkpoint.Checkpoint) {
	dlm := DLMPart(c)
	_, hasStateFile := c.File(StateFile)
	// Other scripts have a training_state.pt too, with the optimizer in a file of its own.
	elsewhere := r.Optimizer.Source != "" && !slices.Contains(r.Optimizer.Parts, dlm)
	r.Layout = Plain
	switch {
	case dlm != nil && (!elsewhere || dlm.Root.Get("optimizer_state_dict").Exists() || dlm.Err != nil && !hasStateFile):
		r.Layout, r.Progress = DLM, progressIn(ctx, dlm.Name, dlm.Root)
		if dlm.Err != nil {
			r.Progress.Saved = Saved{Source: dlm.Name, Err: dlm.Err}
			if !elsewhere {
				r.Optimizer = r.Progress.Saved
			}
		}
	case hasStateFile:
		r.readStateFile(ctx, c)
	default:
		for _, p := range append([]*checkpoint.Part{c.Main, dlm}, r.Optimizer.Parts...) {
			if p != nil && r.Progress.Source == "" {
				r.Layout, r.Progress = cmp.Or(layoutOf(p.Root), r.Layout), progressIn(ctx, p.Name, p.Root)
			}
		}
		if r.Progress.Source == "" && c.Part("training_args.bin") != nil {
			r.Layout = Trainer
		}
	}
}

// layoutOf recognises a trainer by the keys of its one file, or returns "".
func layoutOf(root tree.Node) Layout {
	switch {
	case root.Get("pytorch-lightning_version").Exists() || root.Get("optimizer_states").Exists() && root.Get("lr_schedulers").Exists():
		return Lightning
	case root.Get("model_state_dict").Exists() && root.Get("train_config").Exists():
		return NanoGPT
	case root.Get("model_args").Exists() && root.Get("iter_num").Exists():
		return Karpathy
	}
	return ""
}

func (r *Run) readStateFile(ctx context.Context, c *checkpoint.Checkpoint) {
	root, err := c.JSON(StateFile)
	r.Progress = progressIn(ctx, StateFile, root)
	switch {
	case root.Get("cur_step").Exists():
		r.Layout = Twinkle
	case root.Get("global_step").Exists() || c.Part("training_args.bin") != nil:
		r.Layout = Trainer
	}
	if err == nil && r.Progress.Step == nil {
		err = explainNoStep(root)
	}
	if err != nil {
		r.Progress = Progress{Saved: Saved{Source: StateFile, Err: err}}
	}
}

func explainNoStep(root tree.Node) error {
	for _, key := range []string{"cur_step", "global_step"} {
		if value := root.Get(key); value.Exists() {
			return finding.Problemf("wrong-content", fixSaveAgain, "%s: %s is %s, not a count of steps", StateFile, key, Describe(value))
		}
	}
	return finding.Problemf("wrong-content", fixSaveAgain, "%s holds %s, and neither cur_step nor global_step", StateFile, Describe(root))
}

func progressIn(ctx context.Context, file string, root tree.Node) (p Progress) {
	var stepErr, epochErr error
	for _, key := range stepKeys {
		if p.Step, stepErr = Count(ctx, root.Get(key)); p.Step != nil || stepErr != nil {
			p.StepKey = key
			break
		}
	}
	p.Epoch, epochErr = Float(ctx, root.Get("epoch"))
	if err := cmp.Or(stepErr, epochErr); err != nil || p.Step != nil || p.Epoch != nil {
		p.Saved = Saved{Source: file, Nodes: []tree.Node{root}, Err: err}
	}
	return p
}
