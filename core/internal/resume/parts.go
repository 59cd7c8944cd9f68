package resume

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

var consequences = map[PartName]string{
	Weights:   "No weights: there is nothing to resume.",
	Progress:  "No progress: the step and the place in the data are lost.",
	Optimizer: "No optimizer: its moments start from zero, so the loss may jump.",
	Scheduler: "No scheduler: the learning-rate schedule restarts, warm-up included.",
	Scaler:    "No scaler: the loss scale restarts. That matters only in float16.",
	RNG:       "No RNG state: dropout and shuffling differ from those of an unbroken run.",
}

func (p *planner) openParts(ctx context.Context) {
	run, weights := p.run, p.openWeights()
	saved := []*train.Saved{&weights, &run.Progress.Saved, &run.Optimizer, &run.Scheduler, &run.Scaler, &run.RNG}
	contents := make([][]tensor.Named, len(saved))
	var total int64
	for i, s := range saved {
		switch {
		case !s.Usable() || allParts[i] == Progress:
		case allParts[i] == Weights:
			contents[i] = p.weights
		default:
			contents[i], s.Err = tensorsIn(*s, allParts[i])
		}
		for _, t := range contents[i] {
			total += t.Size()
		}
	}
	tensor.StartStage(ctx, "Checking each part", total)
	for i, s := range saved {
		tensors, err := readThrough(ctx, contents[i])
		if err != nil {
			s.Err = fmt.Errorf("%s: %w", s.Source, err)
			continue
		}
		p.checkFinite(allParts[i], s.Source, tensors)
	}
	if run.Optimizer.Usable() {
		run.Optimizer.Err = p.readOptimizer(ctx)
	}
	for i, s := range saved {
		p.addPart(allParts[i], *s)
	}
	p.findings = append(p.findings, run.Unread()...)
	p.checkFit()
}

func (p *planner) openWeights() train.Saved {
	main := p.checkpoint.Main
	if main == nil {
		return train.Saved{}
	}
	// With weight averaging, Lightning's state_dict is the average, and training goes on from these.
	selected := ""
	if p.run.Trainer == train.Lightning && main.Root.Get("current_model_state").IsSet() {
		selected = "current_model_state"
	}
	w, err := p.checkpoint.Weights(selected)
	if err != nil {
		return train.Saved{Source: main.Name, Err: err}
	}
	p.weights = lists.Where(w.Tensors, func(t tensor.Named) bool {
		return !slices.ContainsFunc(p.run.Trainer.AmongWeights, func(start string) bool { return strings.HasPrefix(t.Name, start) })
	})
	return train.Saved{Source: train.Source(main, w.Path), Nodes: []tree.Node{main.Root}, Parts: []*checkpoint.Part{main}}
}

// tensorsIn lists a part's tensors. dlm keeps the generators' states at the top of its file, beside everything else.
func tensorsIn(s train.Saved, name PartName) (tensors []tensor.Named, err error) {
	for _, n := range s.Nodes {
		leaves, err := tree.Leaves(n)
		if err != nil {
			return nil, err
		}
		for _, leaf := range leaves {
			if name != RNG || leaf.DType() == tensor.U8 && !leaf.Optimizer {
				tensors = append(tensors, leaf.Named)
			}
		}
	}
	return tensors, nil
}

func (p *planner) readOptimizer(ctx context.Context) (err error) {
	if p.params, err = train.Params(p.run.Optimizer); err != nil {
		return err
	}
	for _, param := range p.params {
		step, err := param.Step(ctx)
		if err != nil {
			return fmt.Errorf("%s: %w", p.run.Optimizer.Source, err)
		}
		p.steps.Add(param, step)
	}
	return nil
}

// notUnderstood are the codes of refusals that say nothing against the files: their trainer may well load them.
var notUnderstood = []string{"model-parallel", "unsupported-zero", "unsupported-shards", "flat-parameter", "compressed-shards"}

func (p *planner) addPart(name PartName, s train.Saved) {
	part := Part{Name: name, Status: Missing, Source: s.Source, Consequence: consequences[name]}
	if listed := p.run.Progress.Node().Get("lr_schedulers"); name == Scheduler && p.run.Trainer.NeedsNoScheduler {
		part.Consequence = "No scheduler: nothing is lost, since the learning rate is computed from the step."
	} else if name == Scheduler && listed.Kind() == tree.List && listed.Len() == 0 {
		part.Consequence = "No scheduler: nothing is lost, since the run had none."
	}
	switch {
	case slices.Contains(notUnderstood, diag.CodeOf(s.Err)):
		part.Status, part.Consequence = NotRead, diag.Sentence(s.Err.Error())
		p.add(layoutNotRead.At(s.Source, diag.Sentence(s.Err.Error())))
	case s.Err != nil:
		part.Status, part.Detail = Unreadable, p.reportUnreadable(name, s.Err)
	case s.Usable():
		part.Status, part.Detail, part.Consequence = Present, p.describe(name, s), ""
	case s.NotRead != "":
		part.Status, part.Consequence = NotRead, diag.Sentence(s.NotRead)+"."
	}
	p.report.Parts = append(p.report.Parts, part)
}

// reportUnreadable adds the finding, and returns the cause without its remedy.
func (p *planner) reportUnreadable(name PartName, err error) string {
	cause, fix := err.Error(), ""
	if problem, ok := errors.AsType[*diag.Diagnostic](err); ok {
		cause, fix = strings.TrimSuffix(cause, " "+problem.Fix), problem.Fix
	}
	if optional := slices.Index(allParts, name) > slices.Index(allParts, Optimizer); optional {
		fix += " A full resume is listed without it, so move it away first: a trainer stops at a file that it cannot load."
	}
	p.add(unreadablePart.WithFix(strings.TrimSpace(fix)).At("", name, cause))
	return cause
}

func (p *planner) describe(name PartName, s train.Saved) string {
	switch name {
	case Weights:
		var elements int64
		for _, t := range p.weights {
			elements += t.Elements()
		}
		kind := "full weights"
		if p.isAdapter() {
			kind = "an adapter"
		}
		return fmt.Sprintf("%s, %s values in %s", kind, human.Short(elements), human.Count(len(p.weights), "tensor"))
	case Progress:
		if at := p.run.Progress; at.Step != nil {
			return at.StepKey + " " + human.Int(*at.Step)
		}
		return "the epoch, but no step"
	case Optimizer:
		withState := lists.Where(p.params, func(param train.Param) bool { return param.State.IsSet() })
		return strings.TrimSpace(fmt.Sprintf("%s state for %d of %s", train.Kind(p.run.Optimizer, p.params), len(withState), human.Count(len(p.params), "parameter")))
	case Scheduler:
		if step := p.run.SchedulerStep(); step != nil {
			return "at step " + human.Int(*step)
		}
		return "it keeps no count of steps"
	case Scaler:
		if s.Node().Len() == 0 {
			return "switched off"
		}
		return "loss scale " + tree.Repr(s.Node().Get("scale"), 30)
	default:
		return "for " + processes(int64(len(s.Nodes)))
	}
}

func processes(n int64) string {
	if n == 1 {
		return "1 process"
	}
	return human.Int(n) + " processes"
}

// checkFit looks for optimizer state that belongs to other weights. load_state_dict accepts that, and the first step fails.
func (p *planner) checkFit() {
	if p.lacks(Weights) || p.lacks(Optimizer) || p.run.Flattened {
		return
	}
	// Sizes, not shapes: some optimizers flatten their state.
	sizes, hasExperts := map[int64]bool{}, false
	for _, t := range p.weights {
		sizes[t.Elements()], hasExperts = true, hasExperts || strings.Contains(t.Name, ".experts.")
	}
	for _, param := range p.params {
		shape, ok := param.Shape()
		// transformers trains a layer's experts as one stack, and saves them one by one.
		if stacked := hasExperts && len(shape) == 3; ok && !stacked && !sizes[shape.Elements()] {
			p.add(optimizerMisfit.At(p.run.Optimizer.Source, param.ID, shape))
			return
		}
	}
}
