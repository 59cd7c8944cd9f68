package main

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/wording"
)

type ghostView struct {
	*printer
	*core.GhostReport
}

func (v ghostView) report(findings []diag.Diagnostic, all bool) {
	v.paragraph("", v.Summary)
	if v.Source != "" && v.Score != nil {
		v.heading("%s", v.Source)
	}
	if v.Score != nil || v.History != nil {
		v.facts(wording.Snapshot(v.GhostReport))
	}
	v.findings(findings)
	if v.Score == nil {
		v.heading("%s: %s", wording.Rule, v.Verdict)
		v.curves()
		return
	}
	v.heading("%s: %s, score %g", wording.Rule, v.Verdict, *v.Score)
	v.paragraph("  ", wording.AboutRule)
	v.paragraph("  ", v.Reason)
	v.facts(wording.Evidence(v.GhostReport))
	v.bars()
	v.curves()
	if all {
		v.modules()
		v.parameters()
	}
}

func (v ghostView) facts(facts []wording.Fact) {
	var rows [][]string
	for _, f := range facts {
		rows = append(rows, []string{strings.ToLower(f.Label[:1]) + f.Label[1:], f.Value})
	}
	v.table(rows...)
}

func statistic(n diag.Number) string {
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
	cells := func(n diag.Number) int { return min(max(int(math.Round(float64(n/tallest*width))), 1), width) }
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
	for i, points := range [][]core.GhostPoint{v.History.Loss, v.History.EvalLoss, v.History.LearningRate} {
		if len(points) > 0 {
			first, last := points[0], points[len(points)-1]
			rows = append(rows, []string{names[i], sparkline(points), wording.Logged(first) + " → " + wording.Logged(last)})
		}
	}
	v.heading("History")
	v.table(rows...)
}

// sparkline shows the mean of each stretch of a curve, and "!" where that is not finite.
func sparkline(points []core.GhostPoint) string {
	const width = 32
	var means []diag.Number
	low, high := diag.Number(math.Inf(1)), diag.Number(math.Inf(-1))
	for stretch := range slices.Chunk(points, (len(points)+width-1)/width) {
		var mean diag.Number
		for _, p := range stretch {
			mean += p.Value / diag.Number(len(stretch))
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
