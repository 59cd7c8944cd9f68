package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/option"
	"depickle/internal/wording"
)

func resumeCommand(s *session) *cobra.Command {
	var options option.Options
	command := &cobra.Command{
		Use:   "resume PATH...",
		Short: "Tell how training would go on from a checkpoint",
		Long: `Tell how training would go on from a checkpoint: what each of three modes restores,
which parts are missing or damaged, and whether the step counters agree.

It reads the folders of Trainer, DeepSpeed, torchtitan and others, and single files. Of a run's
folder it takes the latest checkpoint that allows a full resume. The exit status is 1 unless
a full resume is known to be possible.`,
		Example: `  depickle resume checkpoint-500
  depickle resume checkpoint-500 --dataset-size 52000
  depickle resume last.ckpt`,
		Args: paths(1, 0, "a checkpoint"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			run, err := open.run(ctx, args...)
			if err != nil {
				return nil, err
			}
			return run.Resume(ctx, options), nil
		}, func(p *printer, r *core.Report) {
			if r.Resume != nil {
				resumeView{p, r.Resume}.report()
			}
		}),
	}
	optionFlags(command, &options, []string{option.DatasetSize})
	return command
}

type resumeView struct {
	*printer
	*core.ResumeReport
}

func (v resumeView) report() {
	v.paragraph("", v.Summary)
	if best := v.Best(); best.OK && (best.How != "" || len(best.Flags) > 0) {
		v.paragraph("", cmp.Or(best.How, "In twinkle: "+strings.Join(best.Flags, ", ")))
	}
	v.modes()
	v.parts()
	v.figures("Counters: "+strings.ToLower(wording.Agreement(v.Agree)), v.Counters)
	v.figures("Position", v.Figures)
	v.bullets("Notes", v.Notes)
}

func (v resumeView) modes() {
	v.heading("Ways to go on")
	for _, m := range v.Modes() {
		text := m.Effect
		if m.OK && m.Title != v.Best().Title {
			text += " " + m.How + strings.Join(m.Flags, ", ")
		}
		v.paragraph(fmt.Sprintf("  %-24s", m.Title), text)
	}
}

func (v resumeView) parts() {
	v.heading("Parts (%s)", v.Layout)
	for _, part := range v.NeededParts() {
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
