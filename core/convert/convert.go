// Package convert plans the conversion of a checkpoint to safetensors: a GPT-2 becomes a
// Hugging Face model, and so does a Llama if that is asked for. Anything else is exported as it is.
package convert

import (
	"context"
	"fmt"

	"depickle/core/checkpoint"
	"depickle/core/internal/assemble"
	"depickle/core/internal/export"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Options are the user's choices.
type Options struct {
	export.Options
	// Select is the path of the subtree to export, such as "ema". By default the
	// weights are found as [checkpoint.Checkpoint.Weights] finds them.
	Select string `json:"select,omitempty"`
	// MasterWeights takes the float32 weights that DeepSpeed's ranks hold, and not the model's own copy.
	MasterWeights bool `json:"master_weights,omitempty"`
	// NHead is the head count of a GPT-2 or Llama whose files do not record it. Without it
	// such a plan fails with the code "need-n-head".
	NHead int64 `json:"n_head,omitempty"`
	// RopeTheta and RopeFactor are a Llama's rotary base and scaling factor, and are asked for
	// in the same way. A factor of 1 is no scaling. NormEps replaces an epsilon that would be assumed.
	RopeTheta  float64 `json:"rope_theta,omitempty"`
	RopeFactor float64 `json:"rope_factor,omitempty"`
	NormEps    float64 `json:"norm_eps,omitempty"`
	// Activation is that of a GPT-2 whose files do not record it, as transformers calls it. The default is its trainer's.
	Activation string `json:"activation,omitempty"`
	// Plain exports a GPT-2 like any other model, with names and bytes unchanged.
	Plain bool `json:"plain,omitempty"`
	// Tokenizer is "gpt2" for GPT-2's built-in vocabulary, or "none" to write no tokenizer. By
	// default a GPT-2 or Llama gets the one that its files hold or its trainer uses.
	Tokenizer string `json:"tokenizer,omitempty"`
	// To is empty, or "transformers" for a folder that loads there. Such a plan fails rather than write one that would not.
	To string `json:"to,omitempty"`
	// Salvage exports what survives of a file that is cut short. A lost tensor is never filled in.
	Salvage bool `json:"salvage,omitempty"`
	// Strict makes package core answer no to a model that does not fit its config, in place of the plan.
	Strict bool `json:"strict,omitempty"`
}

// Plan says what converting the checkpoint would write. The findings hold beside an error too.
func Plan(ctx context.Context, c *checkpoint.Checkpoint, options Options) (*export.Plan, []diag.Diagnostic, error) {
	if err := options.validate(); err != nil {
		return nil, nil, err
	}
	wasCut := assemble.IsCut(c.Err())
	if options.Salvage {
		c = overlookingCuts(c)
	}
	weights, err := chooseWeights(c, options)
	if err != nil {
		return nil, nil, err
	}
	j := &job{checkpoint: c, weights: weights, options: options, findings: weights.Findings}
	if err := j.salvage(wasCut); err != nil {
		return nil, j.findings, err
	}
	output, err := j.output(ctx)
	if err != nil {
		return nil, j.findings, err
	}
	output.Options, output.Source, output.MustLoad = options.Options, c, j.wantsTransformers()
	output.Tokenizer, output.Plain, output.Lost = options.Tokenizer, options.Plain, j.lostWeights()
	plan, findings, err := export.Finish(output)
	if j.doubt != nil && (plan == nil || plan.Fit.Verdict != diag.Fits) {
		j.note(*j.doubt)
	}
	return plan, append(j.findings, findings...), err
}

func (o Options) validate() error {
	switch {
	case o.To != "" && o.To != option.ToTransformers:
		err := diag.Errorf("bad-option", "Choose transformers, or leave the option out.", "%q is nothing to convert to", o.To)
		return diag.Asking(err, diag.Ask(option.To, option.ToTransformers))
	case o.To != "" && o.Plain:
		err := diag.Errorf("bad-option", "Choose one of the two.", "a transformers folder cannot also keep the names and layout")
		return diag.Asking(err, diag.Ask(option.To, option.ToTransformers), diag.Ask(option.Plain))
	}
	return nil
}

func (o Options) answers() model.Answers {
	return model.Answers{NHead: o.NHead, Activation: o.Activation, RopeTheta: o.RopeTheta, RopeFactor: o.RopeFactor, NormEps: o.NormEps}
}

// A job is one plan in the making.
type job struct {
	checkpoint *checkpoint.Checkpoint
	weights    *checkpoint.Weights
	options    Options
	given      checkpoint.Node // config.json, if there is one
	findings   []diag.Diagnostic
	doubt      *diag.Diagnostic // why weights that resemble a known layout are not in it

	unwrapped []tensor.Named // whose names lost a wrapper's step
	outside   []tensor.Named // the tensors of a wrapper whose prefix was removed
	lost      []tensor.Named // those that a salvage goes without
}

func (j *job) wantsTransformers() bool { return j.options.To == option.ToTransformers }

func (j *job) output(ctx context.Context) (_ export.Output, err error) {
	if j.given, err = j.checkpoint.JSON("config.json"); err != nil {
		return export.Output{}, err
	}
	if err := j.refuseQuantizedCast(); err != nil {
		return export.Output{}, err
	}
	j.noteLostPrecision()
	if j.options.Plain {
		return j.plainOutput(), nil
	}
	j.unwrap(ctx)
	if len(j.lost) > 0 { // A layout would take a lost bias for one that the model never had.
		return j.plainOutput(), nil
	}
	layout, doubt := model.Recognise(j.checkpoint, j.weights)
	j.noteUnusedAnswers(layout, doubt)
	lookAlike := model.RefuseLookAlike(doubt, j.given)
	switch {
	case layout != nil && layout.Optional() && !j.wantsTransformers():
		j.offerFolder(ctx, layout)
	case layout != nil:
		recipe, err := j.modelRecipe(ctx, layout)
		return export.Output{Recipe: recipe, Converted: true}, err
	case lookAlike != nil && j.wantsTransformers():
		return export.Output{}, lookAlike
	case doubt != nil:
		j.doubt = doubt
	}
	return j.plainOutput(), nil
}

func (j *job) note(f diag.Diagnostic) { j.findings = append(j.findings, f) }

// start returns a recipe that says which tensors were taken and which were not.
func (j *job) start(title string) *export.Recipe {
	r := &export.Recipe{Title: title, SourceBytes: j.checkpoint.Size()}
	taken := "The tensors at the top of the file are taken."
	if j.weights.Path != "" {
		taken = fmt.Sprintf("The weights are taken from %q.", human.Clip(j.weights.Path, 200))
	}
	if gathered, ok := j.describeGathered(); ok {
		taken = gathered
	}
	change(r, export.Kept, "weights", taken, j.weights.Tensors)
	if j.weights.Prefix != "" {
		change(r, export.Renamed, "prefix", fmt.Sprintf("The prefix %q is removed from every name.", j.weights.Prefix), j.weights.Tensors)
	}
	change(r, export.Renamed, "wrappers",
		"The steps that torch.compile, FSDP or activation checkpointing put into the names are removed.", j.unwrapped)
	return r
}

func (j *job) leaveOut(r *export.Recipe) {
	change(r, export.LeftOut, "lost tensors", "These tensors are lost: the file does not hold their bytes.", j.lost)
	change(r, export.LeftOut, "the wrapper's tensors", "Other tensors belong to the module around the model.", j.outside)
	change(r, export.LeftOut, "optimizer state", "The optimizer state is needed only to resume training.", j.weights.Optimizer)
	change(r, export.LeftOut, "other tensors", "Other tensors lie outside the state dict that was taken.", j.weights.Other)
}

// change adds a line to the plan, if it concerns any tensor.
func change(r *export.Recipe, kind export.ChangeKind, subject, text string, tensors []tensor.Named) {
	if len(tensors) > 0 {
		r.Changes = append(r.Changes, export.NewChange(kind, subject, text, tensors))
	}
}

// Describe says what kind of model the weights are and how many parameters they
// have, if they are of a family that is converted rather than copied. It reads no tensor.
func Describe(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (kind string, parameters int64, ok bool) {
	layout, _ := model.Recognise(c, weights)
	if layout == nil || layout.Optional() {
		return "", 0, false
	}
	return layout.Kind(), layout.Parameters(), true
}
