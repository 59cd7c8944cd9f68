package train

import (
	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
)

// This file recognises who wrote a checkpoint, and knows where that code keeps
// its model's settings and its counters. Each trainer is one file and one entry of a table.

// A Trainer is a training script or library.
type Trainer struct {
	Name string

	// ownsRun recognises the trainer by the top of the file in which it records its progress.
	ownsRun func(root tree.Node) bool
	// progressFile is that file, if it is JSON. Otherwise it is the one with the weights or the optimizer.
	progressFile string
	// state takes the place of both for a trainer with a layout of its own. It gives nil for another trainer's checkpoint.
	state func(c *checkpoint.Checkpoint) *State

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

	// AmongWeights starts the names of the training state that it may save in one dict with the weights.
	AmongWeights []string

	// Position derives the micro-batches per update and the samples consumed from its record of progress.
	Position func(record tree.Node, step *int64) (accumulation, samples Count)
	// Rate is set if its optimizer still holds the learning rate of the step before.
	Rate func(record tree.Node, step float64) Rate
	// Resumes says how it goes on from a checkpoint.
	Resumes string

	// gpt2Settings finds its own config of a GPT-2, given the top of the file and the config object found in it.
	gpt2Settings func(root, config tree.Node) (tree.Node, bool)
	// Activation is the one in its GPT-2's code, as transformers calls it.
	Activation string

	// llama is set if it has a Llama of its own, under other names than those of transformers.
	llama *llamaCode
}

// trainers are tried in this order, so the more particular come first.
var trainers = []*Trainer{
	DeepSpeed, Verl, Nanochat, Torchtune, Fairseq,
	Twinkle, HuggingFace, Lightning, Llama2C, KarpathyNanoGPT, PorterNanoGPT, BuildNanoGPT, LitGPT, Meta, Torchtitan,
}

// Unknown stands for any other training loop.
var Unknown = &Trainer{Name: "PyTorch"}

// StepKeys are what trainers call their step. The first that a file has counts.
var StepKeys = []string{"cur_step", "global_step", "iter_num", "step", "global_steps", "iteration", "steps"}

// OfRun returns the trainer that records its progress as root does, or nil. The file
// is the name of a JSON file, or empty for a pickle.
func OfRun(file string, root tree.Node) *Trainer {
	for _, t := range trainers {
		if t.ownsRun != nil && t.progressFile == file && t.ownsRun(root) {
			return t
		}
	}
	return nil
}

// OfGPT2 returns the trainer whose config of a GPT-2 is in the file, and that config. The
// module is the node that holds the weights. Without such a config the trainer is nil.
func OfGPT2(root, module tree.Node) (*Trainer, tree.Node) {
	config := module.Get("config")
	if !hasHeads(config) {
		config = root.Get("config")
	}
	for _, t := range trainers {
		if t.gpt2Settings == nil {
			continue
		}
		if settings, ok := t.gpt2Settings(root, config); ok {
			return t, settings
		}
	}
	return nil, tree.Node{}
}

func hasHeads(config tree.Node) bool { return config.Get("n_head").Exists() }

func hasKeys(root tree.Node, keys ...string) bool {
	for _, key := range keys {
		if !root.Get(key).Exists() {
			return false
		}
	}
	return true
}
