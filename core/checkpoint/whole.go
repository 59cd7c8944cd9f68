package checkpoint

import (
	"fmt"
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// checkWhole looks for signs that the state dict is not all of the model. A faithful
// copy of such a one would pass verification, and be of no use.
func (c *Checkpoint) checkWhole(w *Weights, unsaved []tensor.Named) error {
	warn := func(code, fix, format string, args ...any) {
		w.Findings = append(w.Findings, diag.Diagnostic{
			Severity: diag.Warning, Code: code, Path: w.Path, Basis: diag.Heuristic, Message: fmt.Sprintf(format, args...), Fix: fix,
		})
	}
	var root Node
	if lead := c.lead(); lead != nil {
		root = lead.Root
	}
	if empty := placeholders(w.Tensors); len(empty) > 0 && root.Get("param_shapes").Exists() {
		return diag.Errorf("placeholders", "Give the whole folder, which is then gathered as zero_to_fp32.py would.",
			"this is a DeepSpeed ZeRO-3 file, whose weights are empty placeholders: their values are spread over the ranks' optimizer files")
	} else if len(empty) > 0 {
		warn("placeholders", "If it was trained with DeepSpeed ZeRO-3 or FSDP, gather the parameters and save again.",
			"These weights have no elements, as when a sharded model is saved without gathering it: %s.", listNames(empty))
	}
	for _, setting := range []string{"mp_world_size", "args.tensor_model_parallel_size", "args.pipeline_model_parallel_size"} { // DeepSpeed, Megatron
		if ranks, _ := root.Get(strings.Split(setting, ".")...).Int(); ranks > 1 {
			warn("model-parallel", "Merge the ranks' files with the tools of the trainer that wrote them.",
				"The file says that %s is %d, so it probably holds only one rank's slice of the model.", setting, ranks)
		}
	}
	if at := slices.IndexFunc(w.Tensors, isArgument); at >= 0 {
		warn("constructor-arguments", "Rename them before loading, or save the model's state_dict() in PyTorch and convert that.",
			"Some tensors are arguments of a call that was not run, so names such as %s are not the model's own.", listNames(w.Tensors[at:at+1]))
	}
	if lost := unaccounted(unsaved, w.Tensors); 10*sizeOf(lost) > sizeOf(w.Tensors) {
		warn("outside-state-dict", "If they are weights and no cache, select them to export them too.",
			"The module keeps %s of tensors outside its state_dict(), and they are left out: %s.", human.Bytes(sizeOf(lost)), listNames(lost))
		w.Findings[len(w.Findings)-1].Question = diag.Ask(option.Select, strings.TrimPrefix(w.Path+"."+lost[0].Name, "."))
	}
	return nil
}

// isArgument finds the "args.0" under which the tree shows what an object was built from.
func isArgument(t tensor.Named) bool {
	_, rest, found := strings.Cut("."+t.Name, ".args.")
	return found && rest != "" && '0' <= rest[0] && rest[0] <= '9'
}

func placeholders(tensors []tensor.Named) (empty []tensor.Named) {
	for _, t := range tensors {
		if t.Err() == nil && slices.Equal(t.Shape(), tensor.Shape{0}) && strings.HasSuffix(t.Name, "weight") {
			empty = append(empty, t)
		}
	}
	return empty
}

// unaccounted returns the unsaved tensors that are neither tied to one that was taken,
// nor computed from some by weight_norm, spectral_norm or pruning.
func unaccounted(unsaved, taken []tensor.Named) (lost []tensor.Named) {
	if len(unsaved) == 0 {
		return nil
	}
	names, seen := map[string]bool{}, map[any]bool{}
	for _, t := range taken {
		names[t.Name], seen[t.Identity()] = true, true
	}
	for _, t := range unsaved {
		if !seen[t.Identity()] && !names[t.Name+"_v"] && !names[t.Name+"_orig"] {
			lost, seen[t.Identity()] = append(lost, t), true
		}
	}
	return lost
}

func sizeOf(tensors []tensor.Named) (size int64) {
	for _, t := range tensors {
		size += t.Size()
	}
	return size
}

func listNames(tensors []tensor.Named) string {
	names := make([]string, len(tensors))
	for i, t := range tensors {
		names[i] = t.Name
	}
	return human.List(names, 3)
}
