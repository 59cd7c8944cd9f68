package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/wording"
)

func init() { commands = append(commands, resumeCommand) }

func resumeCommand(s *session) *cobra.Command {
	var options core.ResumeOptions
	command := &cobra.Command{
		Use:   "resume PATH...",
		Short: "Tell how training would go on from a checkpoint",
		Long: `Tell how training would go on from a checkpoint: what each of three modes restores,
which parts are missing or damaged, and whether the step counters agree.

It reads the folders of Trainer, DeepSpeed, torchtitan and others, and single files. The exit
status is 1 unless a full resume is known to be possible.`,
		Example: `  depickle resume checkpoint-500
  depickle resume checkpoint-500 --dataset-size 52000
  depickle resume last.ckpt`,
		Args: paths(1, 0, "a checkpoint"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			c, err := open.checkpoint(ctx, args...)
			if err != nil {
				return nil, err
			}
			return core.Resume(ctx, c, options), nil
		}, func(p *printer, r *core.Report) {
			if r.Resume != nil {
				resumeView{p, r.Resume}.report()
			}
		}),
	}
	command.Flags().Int64Var(&options.DatasetSize, "dataset-size", 0, "the `SAMPLES` in one epoch, to show the epoch and the offset in it")
	return command
}

type resumeView struct {
	*printer
	*core.ResumeReport
}

func (v resumeView) report() {
	v.paragraph("", v.Summary)
	v.modes()
	v.parts()
	v.figures("Counters: "+strings.ToLower(wording.Agreement(v.Agree)), v.Counters)
	v.figures("Position", v.Figures)
	if len(v.Notes) > 0 {
		v.heading("Notes")
	}
	for _, note := range v.Notes {
		v.paragraph("  - ", note)
	}
}

func (v resumeView) modes() {
	var rows [][]string
	row := func(label string, cell func(core.ResumeMode) string) {
		cells := []string{label}
		for _, m := range v.Modes() {
			cells = append(cells, cell(m))
		}
		rows = append(rows, cells)
	}
	ifPossible := func(m core.ResumeMode, n *int64) string {
		switch {
		case !m.OK:
			return "-"
		case n == nil:
			return "unknown"
		}
		return human.Int(*n)
	}
	row("", func(m core.ResumeMode) string { return m.Title })
	row("possible", func(m core.ResumeMode) string {
		switch {
		case m.OK:
			return "yes"
		case m.Undecided:
			return "not known"
		}
		return "no"
	})
	for _, part := range v.Parts {
		row(string(part.Name), func(m core.ResumeMode) string {
			switch {
			case slices.Contains(m.Missing, part.Name):
				return string(part.Status)
			case slices.Contains(m.Restores, part.Name):
				return "restored"
			case m.OK:
				return "fresh"
			}
			return "-"
		})
	}
	row("step", func(m core.ResumeMode) string { return ifPossible(m, m.Step) })
	row("skipped", func(m core.ResumeMode) string { return ifPossible(m, m.SkipSamples) })
	label := "twinkle"
	for i := range v.WeightsRestart.Flags {
		row(label, func(m core.ResumeMode) string {
			if i >= len(m.Flags) {
				return ""
			}
			return m.Flags[i]
		})
		label = ""
	}
	v.line("")
	v.table(rows...)
}

func (v resumeView) parts() {
	v.heading("Parts (%s)", v.Layout)
	for _, part := range v.Parts {
		text := cmp.Or(part.Consequence, part.Detail)
		if part.Source != "" {
			text = part.Source + " — " + text
		}
		v.paragraph(fmt.Sprintf("  %-9s  %-10s  ", part.Name, part.Status), text)
	}
}

func (v resumeView) figures(title string, figures []core.ResumeFigure) {
	v.heading("%s", title)
	var rows [][]string
	var assumptions []string
	for _, f := range figures {
		basis := []string{f.Basis}
		for _, assumption := range f.Assumes {
			if !slices.Contains(assumptions, assumption) {
				assumptions = append(assumptions, assumption)
			}
			basis = append(basis, fmt.Sprintf("[%d]", slices.Index(assumptions, assumption)+1))
		}
		rows = append(rows, []string{f.Label, f.Text, strings.Join(basis, " ")})
	}
	v.table(rows...)
	for i, assumption := range assumptions {
		v.paragraph(fmt.Sprintf("  [%d] assumes: ", i+1), assumption)
	}
}
