package resume

import (
	"context"
	"fmt"
	"math"
	"slices"

	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
)

func (p *planner) addLearningRate(ctx context.Context) {
	if p.run.Trainer.Rate != nil {
		p.show(p.computedRate())
		return
	}
	var own, scheduled []float64
	if !p.lacks(Optimizer) {
		own = rates(ctx, p.run.Optimizer, "param_groups", "lr")
	}
	if !p.lacks(Scheduler) {
		scheduled = rates(ctx, p.run.Scheduler, "_last_lr")
	}
	assumes := []string{"The resume is a full one."}
	switch {
	case len(own) > 0:
		if p.lacks(Scheduler) {
			assumes = append(assumes, "No scheduler or loop sets another rate before the step.")
		}
		p.show(rate(own, "lr of the optimizer's groups", assumes...))
	case len(scheduled) > 0:
		p.show(rate(scheduled, "the scheduler's _last_lr", "The optimizer is given the scheduler's rate."))
	default:
		p.show(unknown("next_lr", "neither optimizer nor scheduler gives it"))
	}
	// The optimizer may keep its rate in float32.
	same := func(a, b float64) bool { return math.Abs(a-b) <= 1e-6*math.Abs(a) }
	// Lightning lists several schedulers in an order of their own.
	inOrder := func(values []float64) []float64 {
		if len(p.run.Scheduler.Nodes) > 1 {
			return slices.Sorted(slices.Values(values))
		}
		return values
	}
	if len(own) > 0 && len(own) == len(scheduled) && !slices.EqualFunc(inOrder(own), inOrder(scheduled), same) {
		p.add(lrDisagrees.At(p.run.Scheduler.Source, spellRates(own), spellRates(scheduled)))
	}
	if len(own) > 0 && slices.Max(own) == 0 && p.run.Progress.Step != nil && *p.run.Progress.Step > 0 {
		p.add(lrZero.At(p.run.Optimizer.Source))
	}
}

// rates returns the number at the end of the path in each element of a list.
func rates(ctx context.Context, s train.Saved, list string, path ...string) (found []float64) {
	const most = 10_000
	for _, n := range s.Nodes {
		for _, element := range n.Get(list).Children() {
			// The part was read through, so an error can only be the context's, which Plan returns.
			value, _ := train.Float(ctx, element.Get(path...))
			if value == nil || len(found) == most {
				return found
			}
			found = append(found, *value)
		}
	}
	return found
}

func spellRates(values []float64) string {
	var words []string
	for _, value := range values {
		words = append(words, fmt.Sprintf("%.4g", value))
	}
	return human.List(slices.Compact(words), 4)
}

// rate has the first group's rate as its value, and every group's in its text.
func rate(values []float64, basis string, assumes ...string) Figure {
	return Figure{Key: "next_lr", Label: labels["next_lr"], Value: diag.Number(values[0]), Text: spellRates(values), Basis: basis, Assumes: assumes}
}

// computedRate asks a trainer whose optimizer holds the rate of the step before.
func (p *planner) computedRate() Figure {
	at := p.run.Progress
	if at.Step == nil {
		return unknown("next_lr", "it follows from the step")
	}
	next := p.run.Trainer.Rate(at.Node(), float64(*at.Step))
	if !next.Known {
		return unknown("next_lr", next.Basis)
	}
	return rate([]float64{next.Value}, next.Basis, "The schedule is "+p.run.Trainer.Name+"'s own, with the saved settings.")
}
