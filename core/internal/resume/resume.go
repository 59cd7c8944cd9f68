package resume

import (
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
)

// Applies reports whether a checkpoint has more to resume from than weights. It reads nothing.
func Applies(c *checkpoint.Checkpoint) bool {
	_, hasProgress := c.File(train.StateFile)
	return hasProgress || train.HasOptimizer(c) || slices.Contains(c.Roles(), checkpoint.RoleOptimizer)
}

// Plan opens each part of a checkpoint and says what each way of resuming would do.
// A part that is missing or damaged is reported; it is an error only if nothing can be read.
func Plan(ctx context.Context, c *checkpoint.Checkpoint, options Options) (*Report, []diag.Diagnostic, error) {
	if options.DatasetSize < 0 {
		return nil, nil, diag.Errorf("bad-dataset-size", "Give the number of samples in one epoch.", "the dataset size is %d", options.DatasetSize)
	}
	run, err := train.Open(ctx, c)
	if err != nil {
		return nil, nil, err
	}
	_, wasAdapter := c.File(adapter.ConfigName) // Then it is a checkpoint, even if nothing else is left of it.
	if err := c.Err(); err != nil && !run.Progress.Usable() && len(c.Parts) <= 1 && !wasAdapter {
		return nil, nil, err
	}
	p := &planner{checkpoint: c, run: run, size: options.DatasetSize, steps: train.Steps{}, report: &Report{Layout: run.Trainer.Name}}
	p.openParts(ctx)
	p.reconcile()
	p.locate()
	p.addLearningRate(ctx)
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	p.addNotes()
	p.addModes()
	return p.report, p.findings, nil
}

// A planner carries one checkpoint through the steps of Plan.
type planner struct {
	checkpoint *checkpoint.Checkpoint
	run        *train.State
	size       int64 // of the dataset; 0 when unknown

	weights               []tensor.Named
	params                []train.Param
	steps                 train.Steps
	samples, accumulation *int64
	diverged              bool // the weights or the moments are not finite

	report   *Report
	findings []diag.Diagnostic
}

var allParts = []PartName{Weights, Progress, Optimizer, Scheduler, Scaler, RNG}

func (p *planner) part(name PartName) Part { return p.report.Parts[slices.Index(allParts, name)] }

func (p *planner) lacks(name PartName) bool { return p.part(name).Status != Present }
