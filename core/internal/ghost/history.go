package ghost

import (
	"context"
	"math"
	"slices"

	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

const mostPoints = 1000

func (j *judge) drawHistory(ctx context.Context) {
	state := j.run.Progress.Node()
	if j.run.Progress.Source != train.StateFile {
		var err error
		if state, err = j.checkpoint.JSON(train.StateFile); err != nil {
			j.note(historyUnreadable, err)
		}
	}
	log := state.Get("log_history")
	j.report.Best = j.best(ctx, state)
	j.dateDivergence(log)
	h := History{Loss: thin(curve(log, "loss")), EvalLoss: thin(curve(log, "eval_loss")), LearningRate: thin(curve(log, "learning_rate"))}
	if len(h.Loss)+len(h.EvalLoss)+len(h.LearningRate) > 0 {
		j.report.History = &h
	}
}

func curve(log tree.Node, key string) (points []Point) {
	for _, entry := range log.Children() {
		step, hasStep := entry.Get("step").Int()
		if value, ok := entry.Get(key).Float(); ok && hasStep {
			points = append(points, Point{Step: step, Value: diag.Number(value)})
		}
	}
	return points
}

// thin replaces each stretch of a long curve by its mean and its range. The ends stay as they were logged.
func thin(points []Point) []Point {
	if len(points) <= mostPoints {
		return append([]Point{}, points...)
	}
	const mostStretches = mostPoints - 2
	kept, inner := []Point{points[0]}, points[1:len(points)-1]
	for stretch := range slices.Chunk(inner, (len(inner)+mostStretches-1)/mostStretches) {
		kept = append(kept, summarise(stretch))
	}
	return append(kept, points[len(points)-1])
}

// summarise gives way to the first NaN or Inf, so that it shows at its own step.
func summarise(stretch []Point) Point {
	span := &Range{Count: len(stretch), Low: diag.Number(math.Inf(1)), High: diag.Number(math.Inf(-1))}
	mean := Point{Step: stretch[len(stretch)/2].Step, Range: span}
	for _, p := range stretch {
		switch {
		case p.Value.Finite():
			span.Low, span.High = min(span.Low, p.Value), max(span.High, p.Value)
			mean.Value += p.Value / diag.Number(len(stretch))
		case mean.Value.Finite():
			mean.Step, mean.Value = p.Step, p.Value
		}
	}
	return mean
}
