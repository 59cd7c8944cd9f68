package ghost

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/layer"
	"depickle/core/internal/training"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// No picture is of use beyond these sizes.
const mostLayers, mostModules, mostPoints = 512, 64, 1000

func (j *judge) withSecondMoment() []*param {
	return where(j.rows, func(p *param) bool { return p.hasSecond })
}

func (j *judge) drawBars(owners []int) {
	params, ratio := j.withSecondMoment(), j.report.Thresholds.LayerRatio
	layerOf, by := namedLayer, string(j.report.Naming)+" names"
	if owners != nil && slices.ContainsFunc(params, func(p *param) bool { return p.Name == "" }) {
		layerOf, by = swayLayerOf(owners), "sway's order of ids"
	}
	if layers, threshold := compareLayers(params, layerOf, ratio); len(layers) > 1 && len(layers) <= mostLayers {
		caption := fmt.Sprintf("Mean exp_avg_sq of each layer, going by %s. The threshold is %g× the lowest.", by, ratio)
		j.report.Bars = &Bars{Caption: caption, Layers: layers, Threshold: finding.Number(threshold)}
	}
}

var (
	withinModule = regexp.MustCompile(`\.(lora_.*|base_layer\..*|modules_to_save\..*|weight|bias)$`)
	expertNumber = regexp.MustCompile(`(experts\.)\d+`)
)

func (j *judge) drawHeatMap() {
	params, stacks, rows := where(j.withSecondMoment(), func(p *param) bool { _, ok := namedLayer(p); return ok }), map[string]bool{}, map[int]bool{}
	for _, p := range params {
		stack, number, _, _ := layer.Split(p.Name)
		stacks[stack], rows[number] = true, true
	}
	if len(params) == 0 || len(rows) > mostLayers {
		return
	}
	m := &HeatMap{Caption: fmt.Sprintf("Mean exp_avg_sq of each module, going by %s names.", j.report.Naming), Layers: slices.Sorted(maps.Keys(rows))}
	members := map[Cell][]*param{}
	for _, p := range params {
		stack, number, rest, _ := layer.Split(p.Name)
		module := expertNumber.ReplaceAllString(withinModule.ReplaceAllString(rest, ""), "$1*")
		if len(stacks) > 1 {
			module = stack + ": " + module
		}
		if module = human.Clip(module, 200); !slices.Contains(m.Modules, module) {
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
		cell.Value, cell.Fault = finding.Number(sum/count), worstFault(params...)
		m.Cells = append(m.Cells, cell)
	}
	slices.SortFunc(m.Cells, func(a, b Cell) int { return cmp.Or(a.Row-b.Row, a.Column-b.Column) })
	j.report.HeatMap = m
}

func (j *judge) drawHistory() {
	state := j.run.Progress.Node()
	if j.run.Progress.Source != training.StateFile {
		var err error
		if state, err = j.checkpoint.JSON(training.StateFile); err != nil {
			j.add(finding.Warning, finding.NotChecked, "history-unreadable", "", "There are no curves. %s", err)
		}
	}
	log := state.Get("log_history")
	for _, key := range []string{"loss", "eval_loss", "grad_norm"} {
		points := curve(log, key)
		if broken := slices.DeleteFunc(slices.Clone(points), func(p Point) bool { return p.Value.Finite() }); len(broken) > 0 {
			j.findings = append(j.findings, finding.Finding{
				Severity: finding.Warning, Code: "history-non-finite", Path: training.StateFile,
				Message: fmt.Sprintf("The logged %s is NaN or Inf %d of %s, first at step %s.", key, len(broken), human.Count(len(points), "time"), human.Int(broken[0].Step)),
				Fix:     "With float16 a gradient overflows now and then. If it goes on, resume from before that step.",
			})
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
