package ghost

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

const mostPoints = 1000

func (j *judge) drawHistory(ctx context.Context) {
	state := j.run.Progress.Node()
	if j.run.Progress.Source != train.StateFile {
		var err error
		if state, err = j.checkpoint.JSON(train.StateFile); err != nil {
			j.note(diag.Warnf("history-unreadable", "", "There are no curves. %s", err).By(diag.NotChecked))
		}
	}
	log := state.Get("log_history")
	j.report.Best = j.best(ctx, state)
	j.dateDivergence(log)
	h := History{Loss: thin(curve(log, "loss")), EvalLoss: thin(curve(log, "eval_loss")), LearningRate: thin(curve(log, "learning_rate"))}
	for _, key := range evalKeys(log) {
		if name, _ := train.EvalSet(key); name != "" {
			h.EvalSets = append(h.EvalSets, EvalSet{human.Clip(name, 60), thin(curve(log, key))})
		}
	}
	if len(h.Loss)+len(h.EvalLoss)+len(h.LearningRate)+len(h.EvalSets) > 0 {
		j.report.History = &h
	}
}

// evalKeys returns the keys of the first few validation losses, in the order in which they were first logged.
func evalKeys(log tree.Node) (keys []string) {
	const mostSets = 8
	for _, entry := range log.Children() {
		for key := range entry.Children() {
			if name := key.String(); len(keys) < mostSets && strings.HasSuffix(name, "_loss") && !slices.Contains(keys, name) {
				if _, isLoss := train.EvalSet(name); isLoss {
					keys = append(keys, name)
				}
			}
		}
	}
	return keys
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

const validationLoss = "validation loss"

// best looks wherever trainers keep their best result. state is trainer_state.json.
func (j *judge) best(ctx context.Context, state tree.Node) *Best {
	if !slices.Contains(j.report.Absent, "best_val_loss") {
		return &Best{validationLoss, j.report.BestValLoss}
	}
	log := state.Get("log_history")
	if value, ok := state.Get("best_metric").Float(); ok {
		return &Best{metricName(loggedAs(log, value)), diag.Number(value)}
	}
	for _, callback := range j.run.Progress.Node().Get("callbacks").Children() { // Lightning's ModelCheckpoint
		if value, err := train.Float(ctx, callback.Get("best_model_score")); value != nil && err == nil {
			monitor, _ := callback.Get("monitor").Text()
			return &Best{metricName(monitor), diag.Number(*value)}
		}
	}
	for _, key := range append([]string{"eval_loss"}, evalKeys(log)...) {
		if losses := lists.Where(curve(log, key), func(p Point) bool { return p.Value.Finite() }); len(losses) > 0 {
			return &Best{metricName(key), slices.MinFunc(losses, func(a, b Point) int { return cmp.Compare(a.Value, b.Value) }).Value}
		}
	}
	return nil
}

// loggedAs finds the key of a value, since Trainer's state does not say what best_metric measures.
func loggedAs(log tree.Node, value float64) string {
	for _, entry := range log.Children() {
		for key, logged := range entry.Children() {
			if number, ok := logged.Float(); ok && number == value && strings.HasPrefix(key.String(), "eval_") {
				return key.String()
			}
		}
	}
	return ""
}

func metricName(key string) string {
	if slices.Contains([]string{"eval_loss", "val_loss", "val/loss"}, key) {
		return validationLoss
	}
	if set, isLoss := train.EvalSet(key); isLoss {
		return validationLoss + " on " + human.Clip(set, 60)
	}
	return human.Clip(cmp.Or(key, "metric"), 60)
}

// A series counts how often one logged quantity was not finite.
type series struct {
	key            string
	logged, broken int
	first          int64 // the step at which it first was
	since          int64 // the step from which it stayed so, or -1 if it recovered
}

// dateDivergence reports the earliest NaN or Inf in any series of the log. The loss is often
// the last to show it: Trainer filters it, and evaluates rarely.
func (j *judge) dateDivergence(log tree.Node) {
	broken := brokenSeries(log)
	if len(broken) == 0 {
		return
	}
	earliest := broken[0]
	f := diag.Warnf("history-non-finite", "With float16 a gradient overflows now and then. If it goes on, resume from before that step.",
		"The logged %s is NaN or Inf %d of %s, first at step %s.",
		human.Clip(earliest.key, 100), earliest.broken, human.Count(earliest.logged, "time"), human.Int(earliest.first))
	if earliest.since > earliest.first {
		f.Message += " It stays so from step " + human.Int(earliest.since) + " on."
	}
	var later []string
	for _, s := range broken[1:] {
		later = append(later, fmt.Sprintf("%s at step %s", s.key, human.Int(s.first)))
	}
	if len(later) > 0 {
		f.Message += " Also: " + human.List(later, 3) + "."
	}
	j.note(f.At(train.StateFile))
}

// brokenSeries returns those that were ever not finite, the earliest first.
func brokenSeries(log tree.Node) (broken []*series) {
	byKey := map[string]*series{}
	for _, entry := range log.Children() {
		step, hasStep := entry.Get("step").Int()
		for key, logged := range entry.Children() {
			value, isNumber := logged.Float()
			if !isNumber || !hasStep {
				continue
			}
			s := byKey[key.String()]
			if s == nil {
				s = &series{key: key.String(), since: -1}
				byKey[s.key] = s
			}
			s.add(step, diag.Number(value).Finite())
			if s.broken == 1 && s.since >= 0 {
				broken = append(broken, s)
			}
		}
	}
	slices.SortStableFunc(broken, func(a, b *series) int { return cmp.Compare(a.first, b.first) })
	return broken
}

func (s *series) add(step int64, isFinite bool) {
	s.logged++
	if isFinite {
		s.since = -1
		return
	}
	s.broken++
	if s.broken == 1 {
		s.first = step
	}
	if s.since < 0 {
		s.since = step
	}
}
