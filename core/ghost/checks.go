package ghost

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/finding"
	"depickle/core/internal/layer"
	"depickle/core/internal/training"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

const fact finding.Basis = ""

func (j *judge) add(severity finding.Severity, basis finding.Basis, code, fix, format string, args ...any) {
	j.findings = append(j.findings, finding.Finding{
		Severity: severity, Basis: basis, Code: code, Path: j.report.Source, Message: fmt.Sprintf(format, args...), Fix: fix,
	})
}

func where(params []*param, keep func(*param) bool) []*param {
	return slices.DeleteFunc(slices.Clone(params), func(p *param) bool { return !keep(p) })
}

// share spells "3 of 16 parameters".
func share(some, all []*param) string {
	return human.Int(len(some)) + " of " + human.Count(len(all), "parameter")
}

// list names the first few parameters, each with a remark if there is one.
func list(params []*param, remark func(*param) string) string {
	labels := make([]string, len(params))
	for i, p := range params {
		if labels[i] = p.label(); remark != nil {
			labels[i] += " (" + remark(p) + ")"
		}
	}
	return human.List(labels, 4)
}

func namedLayer(p *param) (int, bool) {
	_, number, _, ok := layer.Split(p.Name)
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
	var numbers []int
	for _, p := range params {
		if number, ok := namedLayer(p); ok {
			numbers = append(numbers, number)
		}
	}
	if slices.Sort(numbers); len(numbers) == 0 {
		return ""
	}
	return ", in " + spellLayers(slices.Compact(numbers))
}

var faultWords = map[fault]struct{ name, fix string }{
	nan:  {"NaN", "A NaN moment never recovers and spreads to the weights. Go back to an earlier checkpoint, and lower the learning rate or clip the gradients."},
	inf:  {"Inf", "A gradient overflowed, and those elements no longer train. Go back to an earlier checkpoint, and clip the gradients or keep the state in float32."},
	zero: {"All-zero", "No gradient reached them, or it underflowed. Check that the labels are not all masked and that these modules take part in the loss. After a single step this is normal for LoRA's A."},
}

func (j *judge) checkMoments() {
	for _, f := range faults {
		if hit := where(j.rows, func(p *param) bool { return p.faulty[f] != nil }); len(hit) > 0 {
			j.add(finding.Error, fact, "moments-"+string(f), faultWords[f].fix, "%s moments in %s%s: %s.", faultWords[f].name,
				share(hit, j.rows), inLayers(hit), list(hit, func(p *param) string { return strings.Join(p.faulty[f], ", ") }))
		}
	}
}

// checkCoverage reports the parameters about which the state says too little.
func (j *judge) checkCoverage() {
	if hit := where(j.params, func(p *param) bool { return p.State.Exists() && !tree.IsMapping(p.State) }); len(hit) > 0 {
		j.add(finding.Warning, finding.NotChecked, "malformed-entries", "The file was edited, or written by something other than an optimizer.",
			"The state of %s is no dict and was passed over: %s.", share(hit, j.params), list(hit, func(p *param) string { return training.Describe(p.State) }))
	}
	empty := func(p *param) bool { return !p.State.Exists() || tree.IsMapping(p.State) && p.State.Len() == 0 }
	switch hit := where(j.params, empty); {
	case len(hit) == len(j.params):
		j.add(finding.Warning, finding.NotChecked, "empty-state", "Either it never took a step, or it keeps no state, as SGD without momentum does.",
			"The optimizer has no state for any parameter, so there are no moments to check.")
	case len(hit) > 0:
		j.add(finding.Warning, fact, "no-state", "They never had a gradient. That is expected of frozen weights; otherwise they take no part in the loss.",
			"No state for %s that the optimizer lists%s: %s.", share(hit, j.params), inLayers(hit), list(hit, nil))
	}
	if hit := where(j.rows, func(p *param) bool { return !p.hasSecond && !empty(p) }); len(hit) > 0 {
		scanned := "Their floating-point state was still checked for NaN, Inf and zeros."
		if !slices.ContainsFunc(hit, func(p *param) bool { return p.scanned }) {
			scanned = "They hold nothing that could be checked for NaN, Inf or zeros."
		}
		j.add(finding.Warning, finding.NotChecked, "no-second-moment", scanned,
			"%s state has no plain exp_avg_sq for %s, so the size of their gradients cannot be judged, and sway's rule sees only the step count there.",
			cmp.Or(j.report.Optimizer, "This"), share(hit, j.rows))
	}
}

func (j *judge) checkSteps() {
	steps, progress := j.steps(), j.run.Progress
	if hit := where(j.rows, func(p *param) bool { return p.step != nil && *p.step < steps[p.Optimizer] }); len(hit) > 0 {
		j.add(finding.Warning, fact, "steps-differ", "They were unfrozen late, or get a gradient only in some steps, as rarely chosen experts do.",
			"The step counter is behind the optimizer's %s for %s%s: %s.", human.Int(steps[hit[0].Optimizer]), share(hit, j.rows), inLayers(hit),
			list(hit, func(p *param) string { return human.Int(*p.step) }))
	}
	_, disagreements := j.run.Reconcile(steps)
	j.findings = append(j.findings, disagreements...)
	switch {
	case progress.Err != nil:
		j.add(finding.Warning, finding.NotChecked, "steps-not-compared", "", "The trainer's step count cannot be read, so it was not compared with the optimizer's. %s", progress.Err)
	case j.run.Updates() == nil && steps.Highest() != nil:
		j.add(finding.Info, finding.NotChecked, "steps-not-compared", "", "The trainer recorded no step count to compare with the optimizer's %s.", human.Int(*steps.Highest()))
	case steps.Highest() == nil && len(j.rows) > 0:
		j.add(finding.Info, finding.NotChecked, "steps-not-compared", "", "The optimizer counts no steps, so there is nothing to compare the trainer's count with.")
	}
}

// checkLayers says how far sway's comparison of layers can be trusted here.
func (j *judge) checkLayers(owners []int, whyNot string) {
	if !slices.ContainsFunc(j.rows, func(p *param) bool { return p.hasSecond }) {
		return
	}
	if whyNot != "" {
		j.add(finding.Info, finding.NotChecked, "layers-not-mapped", "", "sway's rule compared no layers, because %s.", whyNot)
		return
	}
	bySway := swayLayerOf(owners)
	misplaced := where(j.rows, func(p *param) bool {
		theirs, mapped := bySway(p)
		ours, inLayer := namedLayer(p)
		return p.Name != "" && (mapped != inLayer || theirs != ours)
	})
	if len(misplaced) > 0 {
		layers, _ := compareLayers(j.rows, namedLayer, j.report.Thresholds.LayerRatio)
		j.add(finding.Warning, finding.Heuristic, "layers-shifted", "Go by the bars, which follow the names.",
			"sway's rule deals ids out over the layers in order, which misplaces %s here, starting with %s. By name, it would flag %s.",
			share(misplaced, j.rows), human.Clip(misplaced[0].label(), 200), spellLayers(flagged(layers)))
	}
	if len(j.report.FlaggedLayers) > 0 {
		j.add(finding.Info, finding.Heuristic, "layers-uneven", "Do not discard a run on this alone: look at its validation loss.",
			"sway's rule flags %s. In our calibration it flagged layers in nearly every run, whether or not the loss had levelled off.", spellLayers(j.report.FlaggedLayers))
	}
}

func (j *judge) summary() string {
	scanned := where(j.rows, func(p *param) bool { return p.scanned })
	faulty := where(j.rows, func(p *param) bool { return p.faulty != nil })
	var kinds []string
	for _, f := range faults {
		if slices.ContainsFunc(faulty, func(p *param) bool { return p.faulty[f] != nil }) {
			kinds = append(kinds, strings.Replace(faultWords[f].name, "All", "all", 1))
		}
	}
	switch {
	case len(scanned) == 0:
		return "The optimizer holds no moments, so the run's health cannot be judged."
	case len(faulty) > 0 && j.report.Verdict != Fail:
		return fmt.Sprintf("Something went wrong in this run: %s moments in %s. sway's rule does not fail that.", strings.Join(kinds, " or "), share(faulty, j.rows))
	case len(faulty) > 0:
		return fmt.Sprintf("Something went wrong in this run: %s moments in %s.", strings.Join(kinds, " or "), share(faulty, j.rows))
	case len(j.withSecondMoment()) == 0:
		return "This optimizer keeps no plain second moment, so little can be judged. What it keeps as floating-point numbers has no NaN or Inf."
	}
	summary := "No NaN, Inf or all-zero moments in " + human.Count(len(scanned), "parameter")
	if warnings := len(slices.DeleteFunc(slices.Clone(j.findings), func(f finding.Finding) bool { return f.Severity != finding.Warning })); warnings > 0 {
		summary += ", but " + human.Count(warnings, "warning") + " to read"
	}
	return summary + ". Only validation loss can tell whether the run has learned enough."
}
