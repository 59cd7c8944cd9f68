// Package train knows the trainers: it recognises who wrote a checkpoint, and finds the model's settings, the
// progress, and the state of the optimizer, scheduler, scaler and random generators. Each part is recognised
// by its structure; a file's name only says what it ought to hold.
package train

import (
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// This file recognises who wrote a checkpoint, and knows where that code keeps
// its model's settings and its counters. Each trainer is one entry of a table.

// A Trainer is a training script or library.
type Trainer struct {
	Name string

	// ownsRun recognises the trainer by the top of the file in which it records its progress.
	ownsRun func(root tree.Node) bool
	// progressFile is that file, if it is JSON. Otherwise it is the one with the weights or the optimizer.
	progressFile string
	// state takes the place of both for a trainer with a layout of its own. It gives nil for another trainer's checkpoint.
	state func(c *checkpoint.Checkpoint) *layout

	// CountsMicroBatches is set if its step counts those, and not the optimizer's updates.
	CountsMicroBatches bool
	// SumsOptimizers is set if its step adds up the updates of all its optimizers.
	SumsOptimizers bool
	// SchedulesPerUpdate is set if it steps the scheduler with every update, and never once an epoch.
	SchedulesPerUpdate bool
	// StepSpansUpdates is set if one of its steps is any number of updates, as in PPO.
	StepSpansUpdates bool
	// NeedsNoScheduler is set if it works out the learning rate from the step.
	NeedsNoScheduler bool

	// amongWeights starts the names of the training state that it may save in one dict with the weights.
	amongWeights []string

	// Position derives the micro-batches per update and the samples consumed from its record of progress.
	Position func(record tree.Node, step *int64) (accumulation, samples Count)
	// Rate is set if its optimizer still holds the learning rate of the step before.
	Rate func(record tree.Node, step float64) Rate
	// Resumes says how it goes on from a checkpoint.
	Resumes string

	// llamaNames is set if it has a Llama of its own, under other names than those of transformers.
	llamaNames *LlamaNames
	// llamaSettings reads what the files record of that, if this trainer wrote them.
	llamaSettings func(c *checkpoint.Checkpoint, root tree.Node) (l Llama, wrote bool)
}

// trainers are tried in this order, so the more particular come first.
var trainers = []*Trainer{
	DeepSpeed, Verl, Nanochat, Torchtune, Fairseq,
	Twinkle, HuggingFace, Lightning, Llama2C, KarpathyNanoGPT, PorterNanoGPT, LitGPT, Meta, Torchtitan,
}

// Unknown stands for any other training loop.
var Unknown = &Trainer{Name: "PyTorch"}

// StepKeys are what trainers call their step. The first that a file has counts.
var StepKeys = []string{"cur_step", "global_step", "iter_num", "step", "global_steps", "iteration", "steps"}

// ofProgress returns the trainer that records its progress as root does, or nil. The file
// is the name of a JSON file, or empty for a pickle.
func ofProgress(file string, root tree.Node) *Trainer {
	for _, t := range trainers {
		if t.ownsRun != nil && t.progressFile == file && t.ownsRun(root) {
			return t
		}
	}
	return nil
}

// IsAmongWeights reports whether a name among the weights is one of the trainer's own state.
func (t *Trainer) IsAmongWeights(name string) bool {
	return slices.ContainsFunc(t.amongWeights, func(start string) bool { return strings.HasPrefix(name, start) })
}

func hasKeys(root tree.Node, keys ...string) bool {
	for _, key := range keys {
		if !root.Get(key).Exists() {
			return false
		}
	}
	return true
}

// Lightning is PyTorch Lightning.
var Lightning = &Trainer{
	Name: "Lightning",
	ownsRun: func(root tree.Node) bool {
		return hasKeys(root, "pytorch-lightning_version") || hasKeys(root, "optimizer_states", "lr_schedulers")
	},
	SumsOptimizers: true,
	Resumes: "Lightning resumes in full with trainer.fit(model, ckpt_path=...). " +
		"Within an epoch it counts on from the saved batch, but the data starts over unless the loader keeps a state.",
}

// DLM trains adapters, and keeps all its state in one file beside them. [DLMPart] finds it.
var DLM = &Trainer{Name: "dlm", SchedulesPerUpdate: true}

// DLMPart returns dlm's training_state.pt, under whatever name, or nil.
func DLMPart(c *checkpoint.Checkpoint) *checkpoint.Part {
	for _, p := range c.Parts {
		if p.Name == "training_state.pt" || hasKeys(p.Root, "dlm_manifest_hash") {
			return p
		}
	}
	return nil
}

// Saved is one kind of training state. The zero value means that the checkpoint has none.
type Saved struct {
	Source string             // the file, and the key within it
	Nodes  []tree.Node        // several when there are several optimizers, or ranks
	Parts  []*checkpoint.Part // that hold the nodes
	Err    error              // it is there, but cannot be used
	// NotRead says what is there in a form that we do not know. It may be sound.
	NotRead string
}

// Node returns the first node, which is absent if there is none.
func (s Saved) Node() tree.Node {
	if len(s.Nodes) == 0 {
		return tree.Node{}
	}
	return s.Nodes[0]
}

// Usable reports whether the state is there and could be opened.
func (s Saved) Usable() bool { return len(s.Nodes) > 0 && s.Err == nil }

// source spells a place in a file: "last.ckpt [optimizer_states.0]".
func source(p *checkpoint.Part, path string) string {
	if path == "" {
		return p.Name
	}
	return p.Name + " [" + human.Clip(path, 200) + "]"
}

// savedAt returns the state that a node stands for. It is the zero value if the node is absent or None.
func savedAt(p *checkpoint.Part, path string, n tree.Node) Saved {
	if !n.IsSet() {
		return Saved{}
	}
	return Saved{Source: source(p, path), Nodes: []tree.Node{n}, Parts: []*checkpoint.Part{p}}
}

// A layout is what a trainer saved in places or forms of its own, put as PyTorch's state dicts have it.
type layout struct {
	Progress    Saved
	StepKey     string
	Step, Epoch tree.Node
	// Skipped counts the steps in which the optimizer did nothing, because gradients overflowed.
	Skipped int64

	// What is nil lies where most trainers put it, if anywhere.
	Optimizer, Scheduler, Scaler, RNG *Saved
	// Flattened is set if the optimizer sees many parameters as one.
	Flattened bool
}

// ownLayout returns the trainer whose own layout the checkpoint has, and its state, or nil. It reads no tensor.
func ownLayout(c *checkpoint.Checkpoint) (*Trainer, *layout) {
	for _, t := range trainers {
		if t.state == nil {
			continue
		}
		if state := t.state(c); state != nil {
			return t, state
		}
	}
	return nil, nil
}

// partWith returns the first part whose top has all the keys, or nil.
func partWith(c *checkpoint.Checkpoint, keys ...string) *checkpoint.Part {
	for _, p := range c.Parts {
		if hasKeys(p.Root, keys...) {
			return p
		}
	}
	return nil
}
