package ghost

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// No picture is of use beyond these sizes.
const mostLayers, mostModules = 512, 64

func (j *judge) withSecondMoment() []*param {
	return lists.Where(j.rows, func(p *param) bool { return p.hasSecond })
}

func (j *judge) drawBars(owners []int) {
	params, ratio := j.withSecondMoment(), j.report.Thresholds.LayerRatio
	layerOf, by := namedLayer, string(j.report.Naming)+" names"
	if owners != nil && slices.ContainsFunc(params, func(p *param) bool { return p.Name == "" }) {
		layerOf, by = swayLayerOf(owners), "sway's order of ids"
	}
	if layers, threshold := compareLayers(params, layerOf, ratio); len(layers) > 1 && len(layers) <= mostLayers {
		caption := fmt.Sprintf("Mean exp_avg_sq of each layer, going by %s. The threshold is %g× the lowest.", by, ratio)
		j.report.Bars = &Bars{Caption: caption + j.report.againstRule(layers), Layers: layers, Threshold: diag.Number(threshold)}
	}
}

// againstRule explains why the bars flag other layers than sway's rule does, if they do.
func (r *Report) againstRule(bars []Layer) string {
	switch {
	case slices.Equal(flagged(bars), r.FlaggedLayers):
		return ""
	case len(r.Evidence.WorstLayers) == 0:
		return " sway's rule compared no layers here, so these flags are no part of its verdict."
	}
	return " sway's rule deals out the parameters by their ids, and flags " + spellLayers(r.FlaggedLayers) + "."
}

var expertNumber = regexp.MustCompile(`(experts\.)\d+`)

func (j *judge) drawHeatMap() {
	params := lists.Where(j.withSecondMoment(), func(p *param) bool { return tensor.PlaceOf(p.Name).Exists() })
	stacks, rows := map[string]bool{}, map[int]bool{}
	for _, p := range params {
		stack, number, _, _ := tensor.SplitLayer(p.Name)
		stacks[stack], rows[number] = true, true
	}
	if len(params) == 0 || len(rows) > mostLayers {
		return
	}
	m := &HeatMap{Caption: fmt.Sprintf("Mean exp_avg_sq of each module, going by %s names.", j.report.Naming), Layers: slices.Sorted(maps.Keys(rows))}
	members := map[Cell][]*param{}
	for _, p := range params {
		stack, number, rest, _ := tensor.SplitLayer(p.Name)
		module := expertNumber.ReplaceAllString(adapter.ModuleOf(rest), "$1*")
		if len(stacks) > 1 {
			module = stack + ": " + module
		}
		module = human.Clip(module, 200)
		if !slices.Contains(m.Modules, module) {
			m.Modules = append(m.Modules, module)
		}
		if len(m.Modules) > mostModules {
			return
		}
		at := Cell{Row: slices.Index(m.Layers, number), Column: slices.Index(m.Modules, module)}
		members[at] = append(members[at], p)
	}
	for cell, params := range members {
		var sum, count float64
		for _, p := range params {
			sum, count = sum+p.mean*float64(p.numel), count+float64(p.numel)
		}
		cell.Value, cell.Fault = diag.Number(sum/count), worstFault(params...)
		m.Cells = append(m.Cells, cell)
	}
	slices.SortFunc(m.Cells, func(a, b Cell) int { return cmp.Or(a.Row-b.Row, a.Column-b.Column) })
	j.report.HeatMap = m
}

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

// dateDivergence reports the earliest NaN or Inf in any series of the log. The loss is often
// the last to show it: Trainer filters it, and evaluates rarely.
func (j *judge) dateDivergence(log tree.Node) {
	keys, first := brokenSeries(log)
	if len(keys) == 0 {
		return
	}
	points, broken, since := curve(log, keys[0]), 0, 0 // from which point on it stays so
	for i, p := range points {
		if p.Value.Finite() {
			since = i + 1
		} else {
			broken++
		}
	}
	f := diag.Warnf("history-non-finite", "With float16 a gradient overflows now and then. If it goes on, resume from before that step.",
		"The logged %s is NaN or Inf %d of %s, first at step %s.",
		human.Clip(keys[0], 100), broken, human.Count(len(points), "time"), human.Int(first[keys[0]]))
	if since < len(points) && points[since].Step > first[keys[0]] {
		f.Message += " It stays so from step " + human.Int(points[since].Step) + " on."
	}
	var later []string
	for _, key := range keys[1:] {
		later = append(later, key+" at step "+human.Int(first[key]))
	}
	if len(later) > 0 {
		f.Message += " Also: " + human.List(later, 3) + "."
	}
	j.note(f.At(train.StateFile))
}

// brokenSeries returns the keys of those that were ever not finite, the earliest first, and the step at which each first was.
func brokenSeries(log tree.Node) (keys []string, first map[string]int64) {
	first = map[string]int64{}
	for _, entry := range log.Children() {
		step, hasStep := entry.Get("step").Int()
		for key, logged := range entry.Children() {
			value, _ := logged.Float()
			if _, isKnown := first[key.String()]; hasStep && !isKnown && !diag.Number(value).Finite() {
				keys, first[key.String()] = append(keys, key.String()), step
			}
		}
	}
	slices.SortStableFunc(keys, func(a, b string) int { return cmp.Compare(first[a], first[b]) })
	return keys, first
}
