package resume

import (
	"context"
	"fmt"
	"slices"
	"strings"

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
	Scaler:    "No scaler: the loss scale restarts, and the first updates may be skipped.",
	RNG:       "No RNG state: dropout and shuffling differ from those of an unbroken run.",
}

// openParts reads every tensor of every part.
func (p *planner) openParts(ctx context.Context) {
	run := p.run
	var weights train.Saved
	weights, p.weights = run.Weights(p.checkpoint)
	if run.Trainer == train.HuggingFace && weights.Usable() { // Trainer reads the config before the weights.
		_, weights.Err = p.checkpoint.Config()
	}
	if run.Trainer == train.Twinkle && run.Progress.Usable() {
		run.Progress.Err = twinkleProgress(run.Progress.Node())
	}
	saved := []*train.Saved{&weights, &run.Progress.Saved, &run.Optimizer, &run.Scheduler, &run.Scaler, &run.RNG}
	contents := make([][]tensor.Named, len(saved))
	for i, s := range saved {
		switch {
		case !s.Usable() || allParts[i] == Progress:
		case allParts[i] == Weights:
			contents[i] = p.weights
		default:
			contents[i], s.Err = tensorsIn(*s, allParts[i])
		}
	}
	tensor.StartStage(ctx, "Checking each part", train.Size(slices.Concat(contents...)))
	for i, s := range saved {
		diverged, err := train.Scan(ctx, contents[i])
		if err != nil {
			s.Err = fmt.Errorf("%s: %w", s.Source, err)
		}
		if allParts[i] == Optimizer && s.Usable() {
			s.Err = p.readOptimizer(ctx)
		}
		p.addPart(allParts[i], *s, diverged)
	}
	p.findings = append(p.findings, run.Unread()...)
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
	return p.checkFit()
}

// addPart takes the names of the part's tensors that have diverged.
func (p *planner) addPart(name PartName, s train.Saved, diverged []string) {
	part := Part{Name: name, Status: Missing, Source: s.Source, Consequence: consequences[name]}
	divergence, hasDiverged := p.divergence(name, diverged)
	switch {
	case train.NotUnderstood(s.Err):
		part.Status, part.Consequence = NotRead, diag.Sentence(s.Err.Error())
		p.add(diag.Warnf("state-not-read", "", "%s", part.Consequence).At(s.Source).By(diag.NotChecked))
	case s.Err != nil:
		cause := diag.Of(s.Err)
		part.Status, part.Detail = Unreadable, cause.Message+"."
		if name == Scaler || name == RNG {
			cause.Fix += " Or move it away: a trainer can do without it, but stops at a file that it cannot load."
		}
		p.add(diag.Faultf("unreadable-part", strings.TrimSpace(cause.Fix), "The %s cannot be used: %s", name, part.Detail))
	case hasDiverged:
		part.Status, part.Detail, part.Consequence = Diverged, p.describe(name, s), divergence.Message
		p.add(divergence.At(s.Source))
	case s.Usable():
		part.Status, part.Detail, part.Consequence = Present, p.describe(name, s), ""
	case s.NotRead != "":
		part.Status, part.Consequence = NotRead, diag.Sentence(s.NotRead)+"."
	case p.whyUnneeded(name) != "":
		part.Unneeded, part.Consequence = true, fmt.Sprintf("No %s: nothing is lost, since %s.", name, p.whyUnneeded(name))
	}
	p.report.Parts = append(p.report.Parts, part)
}

func (p *planner) divergence(name PartName, tensors []string) (_ diag.Diagnostic, hasDiverged bool) {
	switch name {
	case Weights:
		return train.DivergedWeights(tensors), len(tensors) > 0
	case Optimizer:
		return diag.Faultf("moments-nan", "Such a moment never recovers. Resume from an earlier checkpoint or, if the weights are sound, without the optimizer.",
			"There is NaN or Inf in %s of the optimizer: %s.", human.Count(len(tensors), "tensor"), human.List(tensors, 3)), len(tensors) > 0
	case Scaler:
		return p.run.CollapsedScale()
	default:
		return diag.Diagnostic{}, false
	}
}

// whyUnneeded explains a part that the run never had, and is empty for one that it is the worse without.
func (p *planner) whyUnneeded(name PartName) string {
	record := p.run.Progress.Node()
	switch listed := record.Get("lr_schedulers"); {
	case name == Scheduler && p.run.Trainer.NeedsNoScheduler:
		return "the learning rate is computed from the step"
	case name == Scheduler && listed.Kind() == tree.List && listed.Len() == 0:
		return "the run had none"
	case name == Scaler && p.arguments().Get("fp16") != tree.Of(true) && record.Get("config", "dtype") != tree.Of("float16"):
		return "only a run in float16 has one"
	}
	return ""
}

// twinkleProgress refuses a record on which twinkle's resume raises.
func twinkleProgress(record tree.Node) error {
	for _, key := range []string{"consumed_train_samples", "gradient_accumulation_steps"} {
		if train.Natural(record.Get(key)) == nil {
			return diag.Errorf("wrong-content", "Put that number into the file.", "%s has no %s, which twinkle needs", train.StateFile, key)
		}
	}
	return nil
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
func (p *planner) checkFit() error {
	if p.lacks(Weights) || p.run.Flattened {
		return nil
	}
	// Sizes, not shapes: some optimizers flatten their state.
	sizes, hasExperts := map[int64]bool{}, false
	for _, t := range p.weights {
		sizes[t.Elements()], hasExperts = true, hasExperts || strings.Contains(t.Name, ".experts.")
	}
	misfits := lists.Where(p.params, func(param train.Param) bool {
		shape, ok := param.Shape()
		// transformers trains a layer's experts as one stack, and saves them one by one. GaLore keeps projected moments.
		isDerived := hasExperts && len(shape) == 3 || param.State.Get("projector").Exists()
		return ok && !isDerived && !sizes[shape.Elements()]
	})
	if len(misfits) == 0 {
		return nil
	}
	// These two save all the weights that they train.
	if savesAll := p.run.Trainer == train.HuggingFace || p.run.Trainer == train.Twinkle; savesAll && 2*len(misfits) > len(p.params) {
		return diag.Errorf("optimizer-misfit", "Copy the file from this run, or resume without it.",
			"%s is that of another model: no saved weight has the size of %s of its %s",
			p.run.Optimizer.Source, human.Int(len(misfits)), human.Count(len(p.params), "parameter"))
	}
	shape, _ := misfits[0].Shape()
	p.add(diag.Warnf("optimizer-misfit",
		"Check that both come from the same run. It is harmless if the optimizer flattens parameters or trains some that are saved elsewhere.",
		"Parameter %d has state of shape %s, and no saved weight has that size.", misfits[0].ID, shape).At(p.run.Optimizer.Source))
	return nil
}
