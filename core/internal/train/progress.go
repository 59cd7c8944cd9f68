package train

import (
	"cmp"
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// Progress is the trainer's own record of how far it got. A nil number is unknown.
type Progress struct {
	Saved          // the node is the dict that holds the counters
	StepKey string // what the trainer calls its step
	Step    *int64 // twinkle counts micro-batches, the others optimizer updates
	Epoch   *float64
	Skipped int64 // of its steps, those in which it says that the optimizer did nothing
}

// Accumulation returns the micro-batches per update, where the progress records them.
func (p Progress) Accumulation() *int64 {
	return Positive(p.Node().Get("gradient_accumulation_steps"))
}

// Updates returns the trainer's step as a number of optimizer updates.
func (r *Run) Updates() *int64 {
	p := r.Progress
	switch {
	case p.Step == nil || !r.Trainer.CountsMicroBatches:
		return p.Step
	case p.Accumulation() == nil:
		return nil
	}
	return new(*p.Step / *p.Accumulation())
}

func (r *Run) readProgress(ctx context.Context, c *checkpoint.Checkpoint) {
	dlm := DLMPart(c)
	_, hasStateFile := c.File(StateFile)
	// Other scripts have a training_state.pt too, with the optimizer in a file of its own.
	elsewhere := r.Optimizer.Source != "" && !slices.Contains(r.Optimizer.Parts, dlm)
	r.Trainer = Unknown
	switch {
	case dlm != nil && (!elsewhere || dlm.Root.Get("optimizer_state_dict").Exists() || dlm.Err != nil && !hasStateFile):
		r.Trainer, r.Progress = DLM, progressIn(ctx, dlm.Name, dlm.Root)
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
				r.Trainer, r.Progress = cmp.Or(OfRun("", p.Root), r.Trainer), progressIn(ctx, p.Name, p.Root)
			}
		}
		if r.Progress.Source == "" && c.Part("training_args.bin") != nil {
			r.Trainer = HuggingFace
		}
	}
}

func (r *Run) readStateFile(ctx context.Context, c *checkpoint.Checkpoint) {
	root, err := c.JSON(StateFile)
	r.Progress = progressIn(ctx, StateFile, root)
	if c.Part("training_args.bin") != nil {
		r.Trainer = HuggingFace
	}
	r.Trainer = cmp.Or(OfRun(StateFile, root), r.Trainer)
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
			return diag.Errorf("wrong-content", fixSaveAgain,
				"%s: %s is %s, not a count of steps", StateFile, key, Describe(value))
		}
	}
	return diag.Errorf("wrong-content", fixSaveAgain,
		"%s holds %s, and neither cur_step nor global_step", StateFile, Describe(root))
}

func progressIn(ctx context.Context, file string, root tree.Node) (p Progress) {
	var stepErr, epochErr error
	for _, key := range StepKeys {
		if p.Step, stepErr = ReadCount(ctx, root.Get(key)); p.Step != nil || stepErr != nil {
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
