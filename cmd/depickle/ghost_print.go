package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"depickle/core/finding"
	"depickle/core/ghost"
	"depickle/internal/human"
)

type ghostView struct {
	*printer
	*ghost.Report
}

func (v ghostView) report(findings []finding.Finding, all bool) {
	v.paragraph("", v.Summary)
	if v.Score != nil {
		v.line("")
		v.table(v.snapshot()...)
	}
	v.findings(findings)
	if v.Score == nil {
		v.heading("gradient_ghost, by sway's rule: %s", v.Verdict)
		return
	}
	v.heading("gradient_ghost, by sway's rule: %s, score %g", v.Verdict, *v.Score)
	v.paragraph("  ", v.Reason)
	v.table(v.evidence()...)
	v.bars()
	v.curves()
	if all {
		v.modules()
		v.parameters()
	}
}

func (v ghostView) snapshot() [][]string {
	rows := [][]string{{"state", fmt.Sprintf("%s (%s)", v.Source, strings.TrimSuffix(v.Layout+", "+v.Optimizer, ", "))}, {"step", "unknown"}}
	if !slices.Contains(v.Absent, "global_step") {
		rows[1][1] = human.Int(v.GlobalStep)
	}
	if !slices.Contains(v.Absent, "epoch") {
		rows = append(rows, []string{"epoch", statistic(v.Epoch)})
	}
	if !slices.Contains(v.Absent, "best_val_loss") {
		rows = append(rows, []string{"best validation loss", statistic(v.BestValLoss)})
	}
	return rows
}

func (v ghostView) evidence() [][]string {
	e, layers := v.Evidence, "not mapped"
	if e.Layers > 0 {
		layers = fmt.Sprintf("%d, with %s each", e.Layers, human.Count(e.ParamsPerLayer, "parameter"))
	}
	rows := [][]string{{"layers", layers}, {"means not finite", fmt.Sprintf("%d of %d", e.NonFinite, len(v.PerParam))}}
	var worst []string
	for _, l := range e.WorstLayers {
		worst = append(worst, fmt.Sprintf("%d (%s×)", l.Layer, statistic(l.Ratio)))
	}
	if len(worst) > 0 {
		rows = append(rows, []string{"highest layers", strings.Join(worst, ", ")})
	}
	return rows
}

func statistic(n finding.Number) string {
	if !n.Finite() {
		return "not finite"
	}
	return fmt.Sprintf("%.3g", n)
}

// bars draws the threshold as a mark that a flagged bar runs through.
func (v ghostView) bars() {
	if v.Bars == nil || !v.Bars.Threshold.Finite() {
		return
	}
	const width = 36
	tallest := v.Bars.Threshold
	for _, l := range v.Bars.Layers {
		if l.Mean > tallest {
			tallest = l.Mean
		}
	}
	cells := func(n finding.Number) int { return min(max(int(math.Round(float64(n/tallest*width))), 1), width) }
	mark := cells(v.Bars.Threshold)
	rows := [][]string{{"layer", "mean", "ratio", ""}}
	for _, l := range v.Bars.Layers {
		if !l.Mean.Finite() {
			rows = append(rows, []string{strconv.Itoa(l.Layer), statistic(l.Mean), "", ""})
			continue
		}
		below := min(cells(l.Mean), mark)
		bar := strings.Repeat("█", below) + strings.Repeat(" ", mark-below) + "|" + strings.Repeat("█", cells(l.Mean)-below)
		if l.Flagged {
			bar += " above"
		}
		rows = append(rows, []string{strconv.Itoa(l.Layer), statistic(l.Mean), statistic(l.Ratio) + "×", bar})
	}
	v.line("")
	v.paragraph("", v.Bars.Caption)
	v.table(rows...)
}

func (v ghostView) curves() {
	if v.History == nil {
		return
	}
	var rows [][]string
	names := []string{"loss", "validation loss", "learning rate"}
	for i, points := range [][]ghost.Point{v.History.Loss, v.History.EvalLoss, v.History.LearningRate} {
		if len(points) > 0 {
			first, last := points[0], points[len(points)-1]
			rows = append(rows, []string{names[i], sparkline(points),
				fmt.Sprintf("%s at step %s → %s at step %s", statistic(first.Value), human.Int(first.Step), statistic(last.Value), human.Int(last.Step))})
		}
	}
	v.heading("History")
	v.table(rows...)
}

// sparkline shows the mean of each stretch of a curve, and "!" where that is not finite.
func sparkline(points []ghost.Point) string {
	const width = 32
	var means []finding.Number
	low, high := finding.Number(math.Inf(1)), finding.Number(math.Inf(-1))
	for stretch := range slices.Chunk(points, (len(points)+width-1)/width) {
		var mean finding.Number
		for _, p := range stretch {
			mean += p.Value / finding.Number(len(stretch))
		}
		means = append(means, mean)
		if mean.Finite() {
			low, high = min(low, mean), max(high, mean)
		}
	}
	levels, line := []rune("▁▂▃▄▅▆▇█"), make([]rune, len(means))
	for i, mean := range means {
		line[i] = '!'
		if height := (mean - low) / cmp.Or(high-low, 1); height.Finite() {
			line[i] = levels[int(height*7+0.5)]
		}
	}
	return string(line)
}

func (v ghostView) modules() {
	if v.HeatMap == nil {
		return
	}
	rows := [][]string{append([]string{"layer"}, v.HeatMap.Modules...)}
	for _, number := range v.HeatMap.Layers {
		rows = append(rows, append([]string{strconv.Itoa(number)}, make([]string, len(v.HeatMap.Modules))...))
	}
	for _, cell := range v.HeatMap.Cells {
		rows[cell.Row+1][cell.Column+1] = statistic(cell.Value)
		if cell.Fault != "" {
			rows[cell.Row+1][cell.Column+1] += " (" + cell.Fault + ")"
		}
	}
	v.heading("%s", v.HeatMap.Caption)
	v.table(rows...)
}

func (v ghostView) parameters() {
	rows := [][]string{{"id", "step", "exp_avg norm", "exp_avg_sq mean", "elements", "fault", "name"}}
	for _, p := range v.PerParam {
		from := func(key, figure string) string {
			if slices.Contains(p.Absent, key) {
				return "-"
			}
			return figure
		}
		rows = append(rows, []string{
			strconv.FormatInt(p.ID, 10), from("step", human.Int(p.Step)), from("exp_avg", statistic(p.ExpAvgNorm)),
			from("exp_avg_sq", statistic(p.ExpAvgSqMean)), from("exp_avg_sq", human.Int(p.Numel)), p.Fault, human.Clip(p.Name, 200),
		})
	}
	v.heading("Parameters (names: %s)", v.Naming)
	v.table(rows...)
}
