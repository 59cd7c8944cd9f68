// Package lora checks, extracts, loads and merges LoRA adapters as PEFT defines them.
// It also checks and merges those of kohya and diffusers, and checks those of torchtune and litgpt.
//
// [Identify] reads headers only. [Check] answers a question. [Extract], [Load]
// and [Merge] build plans, which package export writes and verifies.
package lora

import "depickle/core/internal/tensor"

// Options are the user's choices. Each job ignores those that are not its own.
type Options struct {
	// Select is the path of the weights inside the job's first checkpoint, as for a conversion.
	Select string `json:"select,omitempty"`
	// Adapter picks one of [Report.Adapters]. It is needed when there are several.
	// In the adapter of an image pipeline, it names the component that the base is.
	Adapter string `json:"adapter,omitempty"`
	// Alpha is lora_alpha, which none of PEFT's tensors records. It overrides what the files say.
	Alpha *float64 `json:"alpha,omitempty"`
	// RSLoRA says that the scale is alpha/√r, for an adapter that has no config to say so.
	RSLoRA bool `json:"rslora,omitempty"`
	// Strength multiplies the scale in Check and Merge. Nil stands for 1.
	Strength *float64 `json:"strength,omitempty"`

	// Names is the naming that Extract writes. The default is NamesKeep.
	Names Names `json:"names,omitempty"`
	// Iteration goes into the name of the file that Extract writes under NamesKeep.
	Iteration *int64 `json:"iteration,omitempty"`

	// Strict makes Load fail on missing and unexpected keys. With it, package core also answers no to a model that does not fit.
	Strict bool `json:"strict,omitempty"`

	// Rename is applied to the adapter's module names before they are looked up
	// in the model. Set it to [Report.Rename] to accept a proposal.
	Rename *Rename `json:"rename,omitempty"`
	// Layout says how square weights are stored. Merge needs it only when it
	// sets [Report.NeedsLayout].
	Layout Layout `json:"layout,omitempty"`

	// DType and MaxShardSize are those of a merged model.
	DType        tensor.DType `json:"dtype,omitempty"`
	MaxShardSize int64        `json:"max_shard_size,omitempty"`
}

// Names is a convention for the names of an extracted adapter.
type Names string

// The conventions.
const (
	NamesKeep Names = "keep" // unchanged, in lora_adapter.safetensors
	NamesPEFT Names = "peft" // as PeftModel.from_pretrained reads them
)

// Layout is the orientation of a layer's weight matrix.
type Layout string

// The layouts.
const (
	LayoutLinear Layout = "linear" // out × in, as torch.nn.Linear
	LayoutConv1D Layout = "conv1d" // in × out, as GPT-2's Conv1D: PEFT's fan_in_fan_out
)

// A Rename replaces the prefix From by To in the names that start with it.
// Each is empty or ends in a dot.
type Rename struct {
	From string `json:"from"`
	To   string `json:"to"`
	// Also is a further rule. Of those that apply, the one with the longest From is used.
	Also *Rename `json:"also,omitempty"`
}
