package tensor

import (
	"slices"
	"strings"
)

// wrapperSteps are what torch.compile, activation checkpointing, FSDP and Lightning put into the names of the modules that they wrap.
var wrapperSteps = []string{"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module", "_forward_module"}

// IsWrapperStep reports whether a step of a dotted name is a wrapper's, and no part of the model.
func IsWrapperStep(step string) bool { return slices.Contains(wrapperSteps, step) }

// WrapperIn returns the first such step of a name, or "".
func WrapperIn(name string) string {
	if !strings.Contains(name, "_mod") { // Each of them has that, and few other names do.
		return ""
	}
	for step := range strings.SplitSeq(name, ".") {
		if IsWrapperStep(step) {
			return step
		}
	}
	return ""
}

// Unwrapped returns a name without those steps.
func Unwrapped(name string) string {
	if WrapperIn(name) == "" {
		return name
	}
	return strings.Join(slices.DeleteFunc(strings.Split(name, "."), IsWrapperStep), ".")
}
