package ghost

import (
	"cmp"
	"math"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/model/trainer"
	"depickle/core/internal/tree"
	"depickle/internal/human"
	"depickle/internal/lists"
)

const mostPoints = 1000

func (j *judge) drawHistory() {
	state := j.run.Progress.Node()
	if j.run.Progress.Source != trainer.StateFile {
		var err error
		if state, err = j.checkpoint.JSON(trainer.StateFile); err != nil {
			j.note(historyUnreadable, err)
		}
	}
	log := state.Get("log_history")
	for _, key := range []string{"loss", "eval_loss", "grad_norm"} {
		points := curve(log, key)
		if broken := lists.Where(points, func(p Point) bool { return !p.Value.Finite() }); len(broken) > 0 {
			j.findings = append(j.findings, historyNonFinite.At(trainer.StateFile, key, len(broken), human.Count(len(points), "time"), human.Int(broken[0].Step)))
			break
		}
	}
	h := History{Loss: thin(curve(log, "loss")), EvalLoss: thin(curve(log, "eval_loss")), LearningRate: thin(curve(log, "learning_rate"))}
	if len(h.Loss)+len(h.EvalLoss)+len(h.LearningRate) > 0 {
		j.report.History = &h
	}
}

func curve(log tree.Node, key string) (points []Point) {
	for _, entry := range log.Children() {
		step, hasStep := entry.Get("step").Int()
		if value, ok := entry.Get(key).Float(); ok && hasStep {
			points = append(points, Point{Step: step, Value: finding.Number(value)})
		}
	}
	return points
}

// thin keeps the highest point of each stretch of a long curve, so that a spike or a NaN stays visible.
func thin(points []Point) []Point {
	height := func(p Point) float64 {
		if !p.Value.Finite() {
			return math.Inf(1)
		}
		return float64(p.Value)
	}
	kept := []Point{}
	for stretch := range slices.Chunk(points, max((len(points)+mostPoints-1)/mostPoints, 1)) {
		kept = append(kept, slices.MaxFunc(stretch, func(a, b Point) int { return cmp.Compare(height(a), height(b)) }))
	}
	return kept
}
