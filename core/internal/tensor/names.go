package tensor

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
)

// This file reads a tensor's name: the transformer block that it points into, and what wrappers have added.

// SplitLayer cuts "model.layers.3.mlp.up_proj.weight" into the stack "model.layers",
// the layer 3 and the rest, "mlp.up_proj.weight". An encoder and a decoder number
// their layers alike, and differ in the stack.
func SplitLayer(name string) (stack string, index int, rest string, ok bool) {
	previous, start := "", 0
	for step := range strings.SplitSeq(name, ".") {
		end := start + len(step)
		if end < len(name) && namesStack(previous) && len(step) <= 9 {
			if number, err := strconv.ParseUint(step, 10, 31); err == nil {
				return name[:start-1], int(number), name[end+1:], true
			}
		}
		previous, start = step, end+1
	}
	return "", 0, name, false
}

func namesStack(step string) bool {
	switch step {
	case "layers", "layer", "h", "blocks", "block":
		return true
	}
	return strings.HasSuffix(step, "_blocks")
}

// A Place is a layer of a model. The zero Place stands for all that lies outside the layers.
type Place struct {
	Stack string
	Index int
}

// PlaceOf returns the place of a name.
func PlaceOf(name string) Place {
	stack, index, _, _ := SplitLayer(name)
	return Place{stack, index}
}

// Exists reports whether the place is a layer.
func (p Place) Exists() bool { return p.Stack != "" }

// Compare orders places by stack and number, with the one outside the layers last.
func (p Place) Compare(other Place) int {
	switch {
	case p.Exists() && !other.Exists():
		return -1
	case !p.Exists() && other.Exists():
		return 1
	}
	return cmp.Or(cmp.Compare(p.Stack, other.Stack), cmp.Compare(p.Index, other.Index))
}

// LayerLabels names the places for a chart: "3", "other", or "encoder.layers.3" if there are several stacks.
func LayerLabels(places []Place) []string {
	stacks := map[string]bool{}
	for _, p := range places {
		if p.Exists() {
			stacks[p.Stack] = true
		}
	}
	labels := make([]string, len(places))
	for i, p := range places {
		switch {
		case !p.Exists():
			labels[i] = "other"
		case len(stacks) > 1:
			labels[i] = p.Stack + "." + strconv.Itoa(p.Index)
		default:
			labels[i] = strconv.Itoa(p.Index)
		}
	}
	return labels
}

// WrapperSteps are what torch.compile, activation checkpointing, FSDP and Lightning put into the names of the modules that they wrap.
var WrapperSteps = []string{"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_fpw_module", "_forward_module"}

// IsWrapperStep reports whether a step of a dotted name is a wrapper's, and no part of the model.
func IsWrapperStep(step string) bool { return slices.Contains(WrapperSteps, step) }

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
