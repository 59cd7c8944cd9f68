package train

import (
	"context"
	"fmt"
	"regexp"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Weights returns those that training goes on from, and where they are saved.
func (r *State) Weights(c *checkpoint.Checkpoint) (Saved, []tensor.Named) {
	if c.Main == nil {
		return Saved{}, nil
	}
	// With weight averaging, Lightning's state_dict is the average.
	selected := ""
	if r.Trainer == Lightning && c.Main.Root.Get("current_model_state").IsSet() {
		selected = "current_model_state"
	}
	w, err := c.Weights(selected)
	if err != nil {
		return Saved{Source: c.Main.Name, Err: err}, nil
	}
	isWeight := func(t tensor.Named) bool { return !r.Trainer.IsAmongWeights(t.Name) }
	return Saved{Source: source(c.Main, w.Path), Nodes: []tree.Node{c.Main.Root}, Parts: []*checkpoint.Part{c.Main}}, lists.Where(w.Tensors, isWeight)
}

// infiniteByDesign matches attention masks, and the ranges and best scores that start at Inf.
var infiniteByDesign = regexp.MustCompile(`(?i)(mask(ed_bias)?|attn\.bias|(min|max)_vals?|best\w*|kth_value)$`)

// HasDiverged reports whether a tensor with so many NaN and Inf values is one that training has ruined.
func HasDiverged(name string, nan, inf int64) bool {
	return nan > 0 || inf > 0 && !infiniteByDesign.MatchString(name)
}

// Scan reads tensors to their ends, which checks their checksums, and names those that have diverged.
func Scan(ctx context.Context, named []tensor.Named) (diverged []string, err error) {
	tensors, names := make([]*tensor.Tensor, len(named)), make([]string, len(named))
	for i, t := range named {
		tensors[i] = t.Tensor
	}
	err = tensor.Each(ctx, tensors, func(ctx context.Context, i int) error {
		nan, inf, err := tensors[i].CountNonFinite(ctx)
		// PyTorch loads these, although we do not.
		if code := diag.CodeOf(err); err != nil && code != "quantized" && code != "sparse" {
			return fmt.Errorf("%s: %w", human.Clip(named[i].Name, 200), err)
		}
		if HasDiverged(named[i].Name, nan, inf) {
			names[i] = named[i].Name
		}
		return nil
	})
	return lists.Where(names, func(name string) bool { return name != "" }), err
}

// DivergedWeights returns the finding about the weights that [Scan] has named.
func DivergedWeights(names []string) diag.Diagnostic {
	return diag.Faultf("weights-nan", "The run has diverged, and nothing recovers from that. Go back to an earlier checkpoint.",
		"There is NaN or Inf in %s of the weights: %s.", human.Count(len(names), "tensor"), human.List(names, 3))
}

// CollapsedScale returns the finding about a loss scale with which no gradient can arrive, if the scaler has one.
func (r *State) CollapsedScale() (_ diag.Diagnostic, collapsed bool) {
	scale, ok := r.Scaler.Node().Get("scale").Float()
	return diag.Faultf("loss-scale-zero", "Gradients overflowed at every scale. Go back to an earlier checkpoint, and train in bfloat16 or float32.",
		"The loss scale is %g, so no update is made any more.", scale).At(r.Scaler.Source), ok && (scale == 0 || !diag.Number(scale).Finite())
}

// NotUnderstood reports whether a refusal says nothing against the files, which their trainer may well load.
func NotUnderstood(err error) bool {
	codes := []string{"model-parallel", "unsupported-zero", "unsupported-shards", "flat-parameter", "compressed-shards"}
	return slices.Contains(codes, diag.CodeOf(err))
}

// Size returns the bytes that [Scan] reads.
func Size(tensors []tensor.Named) (size int64) {
	for _, t := range tensors {
		size += t.Size()
	}
	return size
}
