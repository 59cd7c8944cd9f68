package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
	"depickle/internal/wording"
)

func ghostCommand(s *session) *cobra.Command {
	var options option.Options
	var all bool
	command := &cobra.Command{
		Use:   "ghost PATH...",
		Short: "Judge a training run by its weights and optimizer state",
		Long: `Judge a training run by its weights and optimizer state: NaN and Inf, moments that are all
zero, parameters without state, step counters that disagree, and dlm-sway's gradient_ghost verdict.

It reads dlm's training_state.pt, Trainer and twinkle folders, nano-gpt, nanoGPT and
Lightning checkpoints, sharded state and a bare optimizer.pt. Of a run's folder it takes
the latest sound checkpoint. The exit status is 1 for the verdict FAIL, and 2 for ERROR.`,
		Example: `  depickle ghost adapter/
  depickle ghost checkpoint-500 --strict
  depickle ghost ckpt.pt --layer-ratio 4 --all`,
		Args: paths(1, 0, "a checkpoint with its optimizer state"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			run, err := open.run(ctx, args...)
			if err != nil {
				return nil, err
			}
			return run.Ghost(ctx, options), nil
		}, func(p *printer, r *core.Report) {
			if r.Ghost == nil {
				return
			}
			// The findings come before the details, and not again after them.
			ghostView{p, r.Ghost}.report(r.Findings, all)
			r.Findings = nil
		}),
	}
	optionFlags(command, &options, []string{option.MinSteps, option.LayerRatio, option.LayerFraction, option.Strict})
	command.Flags().Lookup(option.Strict).Usage = "also exit with status 1 on a finding that is an error"
	command.Flags().BoolVar(&all, "all", false, "also list every module and parameter")
	return command
}

type ghostView struct {
	*printer
	*core.GhostReport
}

func (v ghostView) report(findings []diag.Diagnostic, all bool) {
	v.paragraph(string(v.Verdict)+"  ", v.Summary)
	v.curves()
	if v.Sway.Score != nil || v.History != nil {
		v.heading("%s", cmp.Or(v.Source, "Recorded"))
		v.facts(wording.Snapshot(v.GhostReport))
	}
	v.findings(findings)
	if v.Sway.Score == nil {
		return
	}
	v.heading("%s: %s, score %g", wording.Rule, v.Sway.Verdict, *v.Sway.Score)
	v.paragraph("  ", wording.AboutRule)
	v.paragraph("  ", v.Sway.Reason)
	v.facts(wording.Evidence(v.GhostReport))
	v.bars()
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
	for _, c := range wording.Curves(v.History) {
		first, last := c.Points[0], c.Points[len(c.Points)-1]
		rows = append(rows, []string{strings.ToLower(c.Name[:1]) + c.Name[1:], sparkline(c.Points), wording.Logged(first) + " → " + wording.Logged(last)})
	}
	v.line("")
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
