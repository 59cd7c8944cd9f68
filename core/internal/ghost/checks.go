package ghost

import (
	"slices"
	"strings"

	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/human"
	"depickle/internal/lists"
)

func (j *judge) checkMoments() {
	for _, f := range faults {
		if hit := lists.Where(j.rows, func(p *param) bool { return p.faulty[f] != nil }); len(hit) > 0 {
			j.note(faultyMoments[f], share(hit, j.rows), inLayers(hit), list(hit, func(p *param) string { return strings.Join(p.faulty[f], ", ") }))
		}
	}
}

// checkCoverage reports the parameters about which the state says too little.
func (j *judge) checkCoverage() {
	if hit := lists.Where(j.params, func(p *param) bool { return p.State.Exists() && !tree.IsMapping(p.State) }); len(hit) > 0 {
		j.note(malformedEntries, share(hit, j.params), list(hit, func(p *param) string { return train.Describe(p.State) }))
	}
	empty := func(p *param) bool { return !p.State.Exists() || tree.IsMapping(p.State) && p.State.Len() == 0 }
	switch hit := lists.Where(j.params, empty); {
	case len(hit) == len(j.params):
		j.note(emptyState)
	case len(hit) > 0:
		j.note(noState, share(hit, j.params), inLayers(hit), list(hit, nil))
	}
	if hit := lists.Where(j.rows, func(p *param) bool { return !p.hasSecond && !empty(p) }); len(hit) > 0 {
		kind := noSecondMoment
		if !slices.ContainsFunc(hit, func(p *param) bool { return p.scanned }) {
			kind = kind.WithFix("They hold nothing that could be checked for NaN, Inf or zeros.")
		}
		j.note(kind, share(hit, j.rows))
	}
}

func (j *judge) checkSteps() {
	steps, progress := j.steps(), j.run.Progress
	if hit := lists.Where(j.rows, func(p *param) bool { return p.step != nil && *p.step < steps[p.Optimizer] }); len(hit) > 0 {
		j.note(stepsDiffer, human.Int(steps[hit[0].Optimizer]), share(hit, j.rows), inLayers(hit),
			list(hit, func(p *param) string { return human.Int(*p.step) }))
	}
	_, disagreements := j.run.Reconcile(steps)
	j.findings = append(j.findings, disagreements...)
	switch {
	case progress.Err != nil:
		j.note(stepsUnreadable, progress.Err)
	case j.run.Updates() == nil && steps.Highest() != nil:
		j.note(noTrainerSteps, human.Int(*steps.Highest()))
	case len(steps) < len(j.run.Optimizer.Nodes) && len(j.rows) > 0:
		j.note(noOptimizerSteps)
	}
}

// checkLayers says how far sway's comparison of layers can be trusted here.
func (j *judge) checkLayers(owners []int, whyNot string) {
	if !slices.ContainsFunc(j.rows, func(p *param) bool { return p.hasSecond }) {
		return
	}
	if whyNot != "" {
		j.note(layersNotMapped, whyNot)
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
		j.note(layersShifted, share(misplaced, j.rows), human.Clip(misplaced[0].label(), 200), spellLayers(flagged(layers)))
	}
	if len(j.report.FlaggedLayers) > 0 {
		j.note(layersUneven, spellLayers(j.report.FlaggedLayers))
	}
}
