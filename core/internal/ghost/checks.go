package ghost

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// checkWeights reads the weights, and looks at the loss scale, which decides whether they still change.
func (j *judge) checkWeights(ctx context.Context) {
	if f, collapsed := j.run.CollapsedScale(); collapsed {
		j.note(f)
		j.faults = append(j.faults, "a loss scale of 0")
	}
	saved, weights := j.run.Weights(j.checkpoint)
	if saved.Err != nil && diag.CodeOf(saved.Err) != "no-tensors" {
		j.note(diag.FromError(diag.Warning, saved.Source, saved.Err).By(diag.NotChecked))
		j.doubts = append(j.doubts, "The weights cannot be read, and were not checked.")
		return
	}
	weights = lists.Where(weights, func(t tensor.Named) bool { return !diag.Unsupported(t.Err()) })
	tensor.StartStage(ctx, "Reading the weights", train.Size(weights))
	switch diverged, err := train.Scan(ctx, weights); {
	case err != nil:
		j.note(diag.FromError(diag.Error, saved.Source, err))
		j.faults = append(j.faults, "damaged weights")
	case len(diverged) > 0:
		j.note(train.DivergedWeights(diverged).At(saved.Source))
		j.faults = append(j.faults, "NaN or Inf in "+human.Count(len(diverged), "weight tensor"))
	}
	j.weightsRead = len(weights) > 0
}

func (j *judge) checkMoments() {
	for f, fault := range faults {
		hit := lists.Where(j.rows, func(p *param) bool { return p.faulty[f] != nil })
		if len(hit) == 0 {
			continue
		}
		j.note(diag.Faultf("moments-"+fault.key, fault.fix, "%s moments in %s%s: %s.",
			fault.name, share(hit, j.rows), inLayers(hit), list(hit, func(p *param) string { return strings.Join(p.faulty[f], ", ") })))
		switch {
		case f != zero:
			j.faults = append(j.faults, fault.name+" in the moments of "+share(hit, j.rows))
		case slices.ContainsFunc(j.rows, func(p *param) bool { return p.scanned && !p.dead() }):
			j.doubts = append(j.doubts, "The moments of "+share(hit, j.rows)+" are all zero, so those have not trained.")
		default:
			j.faults = append(j.faults, "only zeros for moments, so no gradient ever arrived")
		}
	}
}

// checkCoverage reports the parameters about which the state says too little.
func (j *judge) checkCoverage() {
	if hit := lists.Where(j.rows, func(p *param) bool { return p.unread != nil }); len(hit) > 0 {
		j.note(diag.Warnf("moments-unread", "", "The state of %s is sparse, or of another kind that depickle does not read, and was not checked: %s.",
			share(hit, j.rows), list(hit, func(p *param) string { return human.List(p.unread, 3) })).By(diag.NotChecked))
	}
	if hit := lists.Where(j.params, func(p *param) bool { return p.State.Exists() && !tree.IsMapping(p.State) }); len(hit) > 0 {
		j.note(diag.Warnf("malformed-entries", "The file was edited, or written by something other than an optimizer.",
			"The state of %s is no dict and was passed over: %s.",
			share(hit, j.params), list(hit, func(p *param) string { return train.Describe(p.State) })).By(diag.NotChecked))
	}
	empty := func(p *param) bool { return !p.State.Exists() || tree.IsMapping(p.State) && p.State.Len() == 0 }
	switch hit := lists.Where(j.params, empty); {
	case len(hit) == len(j.params):
		j.note(diag.Warnf("empty-state", "Either it never took a step, or it keeps no state, as SGD without momentum does.",
			"The optimizer has no state for any parameter, so there are no moments to check.").By(diag.NotChecked))
	case len(hit) > 0:
		j.note(diag.Warnf("no-state", "They never had a gradient. That is expected of frozen weights; otherwise they take no part in the loss.",
			"No state for %s that the optimizer lists%s: %s.", share(hit, j.params), inLayers(hit), list(hit, nil)))
	}
	if hit := lists.Where(j.rows, func(p *param) bool { return !p.hasSecond && !empty(p) }); len(hit) > 0 {
		fix := "Their floating-point state was still checked for NaN, Inf and zeros."
		if !slices.ContainsFunc(hit, func(p *param) bool { return p.scanned }) {
			fix = "They hold nothing that could be checked for NaN, Inf or zeros."
		}
		j.note(diag.Warnf("no-second-moment", fix,
			"The state has no plain exp_avg_sq for %s, so the size of their gradients cannot be judged.", share(hit, j.rows)).By(diag.NotChecked))
	}
}

func (j *judge) checkSteps() {
	steps, progress := j.steps(), j.run.Progress
	if hit := lists.Where(j.rows, func(p *param) bool { return p.step != nil && *p.step < steps[p.Optimizer] }); len(hit) > 0 {
		j.note(diag.Warnf("steps-differ", "They were unfrozen late, or get a gradient only in some steps, as rarely chosen experts do.",
			"The step counter is behind the optimizer's %s for %s%s: %s.",
			human.Int(steps[hit[0].Optimizer]), share(hit, j.rows), inLayers(hit), list(hit, func(p *param) string { return human.Int(*p.step) })))
	}
	_, disagreements := j.run.Reconcile(steps)
	j.findings = append(j.findings, disagreements...)
	const code = "steps-not-compared"
	switch {
	case progress.Err != nil:
		j.note(diag.Warnf(code, "", "The trainer's step count cannot be read, so it was not compared with the optimizer's. %s", progress.Err).By(diag.NotChecked))
	case j.run.Updates() == nil && steps.Highest() != nil:
		j.note(diag.Infof(code, "", "The trainer recorded no step count to compare with the optimizer's %s.", human.Int(*steps.Highest())).By(diag.NotChecked))
	case len(steps) < len(j.run.Optimizer.Nodes) && len(j.rows) > 0:
		j.note(diag.Infof(code, "", "An optimizer counts no steps, so there is nothing to compare the trainer's count with.").By(diag.NotChecked))
	}
}

// checkLayers says how far sway's comparison of layers can be trusted here.
func (j *judge) checkLayers(owners []int, whyNot string) {
	if len(j.withSecondMoment()) == 0 {
		return
	}
	if whyNot != "" {
		j.note(diag.Infof("layers-not-mapped", "", "No layers were compared by %s, because %s.", ruleOfThumb, whyNot).By(diag.NotChecked))
		return
	}
	bySway := swayLayerOf(owners)
	misplaced := lists.Where(j.rows, func(p *param) bool {
		theirs, mapped := bySway(p)
		ours, inLayer := namedLayer(p)
		return p.Name != "" && (mapped != inLayer || theirs != ours)
	})
	if len(misplaced) > 0 {
		layers, _ := compareLayers(j.rows, namedLayer, j.report.Thresholds.LayerRatio)
		j.note(diag.Warnf("layers-shifted", "Go by the bars, which follow the names.",
			"Ids are dealt out over the layers in order by %s, which misplaces %s here, starting with %s. By name, it would flag %s.",
			ruleOfThumb, share(misplaced, j.rows), human.Clip(misplaced[0].label(), 200), spellLayers(flagged(layers))).By(diag.Heuristic))
	}
	if len(j.report.FlaggedLayers) > 0 {
		j.note(diag.Infof("layers-uneven", "Do not discard a run on this alone: look at its validation loss.",
			"Flagged by %s: %s. It flags layers in nearly every run, whether or not the loss has levelled off.",
			ruleOfThumb, spellLayers(j.report.FlaggedLayers)).By(diag.Heuristic))
	}
}

// ruleOfThumb names sway's rule in sentences that a newcomer reads before the rule itself.
const ruleOfThumb = "the tool dlm-sway's rule of thumb for undertrained runs"

// share spells "3 of 16 parameters".
func share(some, all []*param) string {
	return human.Int(len(some)) + " of " + human.Count(len(all), "parameter")
}

// list names the first few parameters, each with a detail if there is one.
func list(params []*param, detail func(*param) string) string {
	labels := make([]string, len(params))
	for i, p := range params {
		labels[i] = p.label()
		if detail != nil {
			labels[i] += " (" + detail(p) + ")"
		}
	}
	return human.List(labels, 4)
}

func namedLayer(p *param) (int, bool) {
	_, number, _, ok := tensor.SplitLayer(p.Name)
	return number, ok
}

// spellLayers gives "layer 3" or "layers 0–2, 5" for ascending numbers.
func spellLayers(numbers []int) string {
	var runs []string
	for i, number := range numbers {
		if i == 0 || number != numbers[i-1]+1 {
			runs = append(runs, strconv.Itoa(number))
		} else {
			first, _, _ := strings.Cut(runs[len(runs)-1], "–")
			runs[len(runs)-1] = first + "–" + strconv.Itoa(number)
		}
	}
	switch len(numbers) {
	case 0:
		return "no layer"
	case 1:
		return "layer " + runs[0]
	}
	return "layers " + human.List(runs, 20)
}

// inLayers gives ", in layers 0–2", or nothing if the parameters' layers are unknown.
func inLayers(params []*param) string {
	numbers := map[int]bool{}
	for _, p := range params {
		if number, ok := namedLayer(p); ok {
			numbers[number] = true
		}
	}
	if len(numbers) == 0 {
		return ""
	}
	return ", in " + spellLayers(slices.Sorted(maps.Keys(numbers)))
}
