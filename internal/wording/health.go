package wording

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// What is said around the verdict of gradient_ghost.
const (
	Rule      = "gradient_ghost, by sway's rule"
	AboutRule = "This is a rule of thumb from dlm-sway, a tool that tests fine-tuned adapters. It calls a run undertrained " +
		"if it took few steps, or if some layers still get far larger gradients than others."
)

// Snapshot lists what the trainer recorded.
func Snapshot(g *core.GhostReport) []Fact {
	best := Fact{"Best validation loss", Unknown}
	if g.Best != nil {
		best = Fact{"Best " + g.Best.Metric, human.Digits(g.Best.Value, 4)}
	}
	facts := []Fact{
		{"Step", UnlessAbsent(g.Absent, "global_step", human.Int(g.GlobalStep))},
		{"Epoch", UnlessAbsent(g.Absent, "epoch", human.Figure(g.Epoch))},
		best,
	}
	if g.Source != "" {
		facts = append(facts, Fact{"Optimizer", cmp.Or(g.Optimizer, Unknown)}, Fact{"Written by", cmp.Or(g.Layout, Unknown)})
	}
	return facts
}

// UnlessAbsent shows as unknown what the report, like sway, gives as 0.
func UnlessAbsent(absent []string, key, value string) string {
	if slices.Contains(absent, key) {
		return Unknown
	}
	return value
}

// Evidence lists what sway's rule saw.
func Evidence(g *core.GhostReport) []Fact {
	e := g.Evidence
	notFinite := Fact{"Means not finite", human.Int(e.NonFinite) + " of " + human.Int(len(g.PerParam))}
	if e.Layers == 0 {
		return []Fact{{"Layers", "not mapped"}, notFinite}
	}
	layers := Fact{"Layers", fmt.Sprintf("%d, with %s each", e.Layers, human.Count(e.ParamsPerLayer, "parameter"))}
	if len(e.WorstLayers) == 0 {
		return []Fact{layers, {"Flagged by the rule", "not compared"}, notFinite}
	}
	var worst []string
	for _, layer := range e.WorstLayers {
		worst = append(worst, fmt.Sprintf("%d (%s×)", layer.Layer, human.Figure(layer.Ratio)))
	}
	flagged := fmt.Sprintf("%d of %d (%s)", len(g.FlaggedLayers), e.Layers, human.Percent(e.FlaggedFraction))
	return []Fact{layers, {"Flagged by the rule", flagged}, {"Highest layers", strings.Join(worst, ", ")}, notFinite}
}

// Logged spells one point of a curve.
func Logged(p core.GhostPoint) string {
	value := "NaN or Inf"
	if p.Value.Finite() {
		value = human.Figure(p.Value)
	}
	return value + " at step " + human.Int(p.Step)
}

// Agreement says whether a run's step counters agree. Nil stands for fewer than two.
func Agreement(agree *bool) string {
	switch {
	case agree == nil:
		return "Too few to compare"
	case *agree:
		return "They agree"
	}
	return "They disagree"
}

// A Curve is one logged quantity.
type Curve struct {
	Name   string
	Points []core.GhostPoint
}

// LearningRate names the one curve that is no loss.
const LearningRate = "Learning rate"

// Curves lists those that have points: the losses, and then the learning rate.
func Curves(h *core.GhostHistory) []Curve {
	all := []Curve{{"Training loss", h.Loss}, {"Validation loss", h.EvalLoss}}
	for _, set := range h.EvalSets {
		all = append(all, Curve{"Validation loss on " + set.Name, set.Loss})
	}
	return lists.Where(append(all, Curve{LearningRate, h.LearningRate}), func(c Curve) bool { return len(c.Points) > 0 })
}

// Skipped spells the samples that a way of resuming skips.
func Skipped(m core.ResumeMode) string {
	switch {
	case m.SkipSamples == nil:
		return Unknown
	case m.Estimated:
		return "about " + human.Int(*m.SkipSamples)
	}
	return human.Int(*m.SkipSamples)
}

// Possible says whether a way of resuming is.
func Possible(m core.ResumeMode) string {
	switch {
	case m.OK:
		return "Possible"
	case m.Undecided:
		return "Not known"
	}
	return "Not possible"
}

// Step spells a checkpoint's step for a table.
func Step(step *int64) string {
	if step == nil {
		return "–"
	}
	return human.Int(*step)
}

// Loss spells a checkpoint's loss for a table.
func Loss(loss *diag.Number) string {
	switch {
	case loss == nil:
		return "–"
	case !loss.Finite():
		return "NaN or Inf"
	}
	return fmt.Sprintf("%.4f", *loss)
}

// Health says in a few words what checking a checkpoint found.
func Health(row core.Checked) string { return cmp.Or(strings.Join(row.Faults, ", "), "sound") }
