package main

import (
	"context"
	"fmt"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
	"depickle/internal/wording"
)

func compareCommand(s *session) *cobra.Command {
	var options option.Options
	var view compareView
	command := &cobra.Command{
		Use:   "compare A B",
		Short: "Tell how two checkpoints differ",
		Long: `Tell how two checkpoints differ: in weights, optimizer state, settings and counters.

A and B are files or folders, in any formats that depickle reads. A checkpoint and
its export count as the same model. The exit status is 1 if they differ,
or if some weights could not be compared.`,
		Example: `  depickle compare out/ckpt.pt my-gpt2
  depickle compare checkpoint-500 checkpoint-600
  depickle compare epoch=3.ckpt weights --select-a ema`,
		Args: paths(2, 2, "two checkpoints"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (_ *core.Report, err error) {
			var both [2]*checkpoint.Checkpoint
			for i := range both {
				if both[i], err = open.checkpoint(ctx, args[i]); err != nil {
					return nil, err
				}
			}
			view.paths = args
			return core.Compare(ctx, both[0], both[1], options, nil), nil
		}, func(p *printer, r *core.Report) {
			view.printer = p
			if r.Compare != nil {
				view.report(r.Compare)
			}
		}),
	}
	optionFlags(command, &options, []string{option.SelectA, option.SelectB, option.WeightsOnly})
	command.Flags().BoolVar(&view.all, "all", false, "list every difference, not only the largest")
	return command
}

type compareView struct {
	*printer
	paths []string
	all   bool
}

func (v compareView) report(r *core.CompareReport) {
	v.line("A  %s", v.paths[0])
	v.line("B  %s", v.paths[1])
	v.line("")
	v.paragraph("", r.Summary)
	for i, g := range r.Groups {
		if i > 0 || g.Differ > 0 {
			v.group(g, i == 0)
		}
	}
	v.settings(r)
	v.bullets(wording.SeenThrough, r.SeenThrough)
	v.bullets(wording.NotCompared, r.NotCompared)
}

// shortTable prints a header and the first rows.
func (v compareView) shortTable(header []string, rows [][]string, most int) {
	if v.all || len(rows) <= most+1 {
		most = len(rows)
	}
	v.table(append([][]string{header}, rows[:most]...)...)
	if most < len(rows) {
		v.line("  and %s more (--all lists them)", human.Int(len(rows)-most))
	}
}

func (v compareView) group(g core.CompareGroup, isWeights bool) {
	v.heading("%s: %s", g.Title, g.Summary)
	if g.Differ == 0 {
		return
	}
	var rows [][]string
	for _, t := range g.Tensors[:g.Differ] {
		how := strings.TrimSuffix(wording.Difference(t)+"; "+t.Note, "; ")
		rows = append(rows, []string{human.Clip(t.Name, 100), human.Percent(t.Relative), human.Scientific(t.Largest), how})
	}
	most := 5
	if isWeights {
		most = 15
	}
	v.shortTable([]string{"tensor", "relative", "largest", "difference"}, rows, most)
	if isWeights || v.all {
		v.chart(g.Layers)
	}
}

func (v compareView) chart(layers []core.CompareLayer) {
	const width = 30
	var tallest diag.Number
	for _, l := range layers {
		if l.Relative.Finite() {
			tallest = max(tallest, l.Relative)
		}
	}
	if tallest == 0 || len(layers) < 2 {
		return
	}
	var rows [][]string
	for _, l := range layers {
		bar := ""
		if l.Relative.Finite() {
			bar = strings.Repeat("█", int(math.Ceil(float64(l.Relative/tallest*width))))
		}
		rows = append(rows, []string{l.Label, fmt.Sprintf("%d of %d", l.Differ, l.Tensors), human.Percent(l.Relative), bar})
	}
	v.heading("%s", wording.ByLayer)
	v.shortTable([]string{"layer", "differ", "relative", ""}, rows, 130)
}

func (v compareView) settings(r *core.CompareReport) {
	if len(r.Settings) == 0 {
		return
	}
	width := 28
	if v.all {
		width = math.MaxInt16
	}
	var rows [][]string
	for _, s := range r.Settings {
		a, b := wording.SettingValues(s, width)
		rows = append(rows, []string{human.Clip(s.Path, 100), a, b, wording.SettingNote(s)})
	}
	v.heading("%s: %s changed, %s equal.", wording.Settings, human.Int(len(r.Settings)), human.Int(r.SameSettings))
	v.shortTable([]string{"setting", "A", "B", ""}, rows, 30)
}
