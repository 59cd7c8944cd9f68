package ghost

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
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
