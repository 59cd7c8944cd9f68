package adapter

import (
	"slices"
	"strings"
)

// wrapperSteps are what torch.compile, FSDP and activation checkpointing put into names.
var wrapperSteps = []string{"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

// unwrapped takes those steps out of a config's names and patterns, as [Parse] takes them out of the tensors'.
var unwrapped = func() *strings.Replacer {
	var pairs []string
	for _, step := range wrapperSteps {
		pairs = append(pairs, step+".", "", step+`\.`, "")
	}
	return strings.NewReplacer(pairs...)
}()

// Obstacle returns what keeps PEFT from finding a LoRA tensor that has this name in its file, or "".
// PEFT skips such a tensor without an error.
func Obstacle(name string) string {
	for step := range strings.SplitSeq(name, ".") {
		if slices.Contains(wrapperSteps, step) {
			return step + "."
		}
	}
	key := Parse(name)
	if key.Adapter != "" {
		return "." + key.Adapter
	}
	return strings.TrimSuffix(key.Outer, Wrapper)
}
