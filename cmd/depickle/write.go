package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// writes makes a command write what a job plans into the folder of -o. Intro prints what comes before the plan.
func (s *session) writes(command *cobra.Command, plan job, intro func(*printer, *core.Report)) {
	folder := command.Flags().StringP("output", "o", "", "the `DIR` to write into; nothing in it is overwritten (required)")
	command.PreRunE = func(*cobra.Command, []string) error { return checkFolder(*folder) }
	command.Run = s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
		planned, err := plan(ctx, open, args)
		if err != nil {
			return nil, err
		}
		return core.Write(ctx, planned, source.Dir(*folder)), nil
	}, func(p *printer, r *core.Report) {
		intro(p, r)
		p.output(r, *folder)
	})
}

func checkFolder(folder string) error {
	if folder == "" {
		return errors.New("an output folder is needed: add -o DIR")
	}
	isLikeFile := slices.Contains([]string{".safetensors", ".gguf"}, strings.ToLower(filepath.Ext(folder)))
	if existing, err := os.Stat(folder); isLikeFile && (err != nil || !existing.IsDir()) {
		return fmt.Errorf("-o takes a folder, since a model is several files: give another name, or %s/ for a folder of that name", folder)
	}
	return nil
}

// output prints the plan and the verification of any job that writes.
func (p *printer) output(r *core.Report, folder string) {
	if r.Verification == nil {
		if r.Status == core.AnswerNo && r.Fit != nil {
			p.warningHeading("Nothing is written")
		}
		return
	}
	p.heading("%s", r.Plan.Title)
	for _, change := range r.Plan.Changes {
		text := change.Text
		if change.Count > 0 {
			text += " (" + human.Count(change.Count, "tensor") + ")"
		}
		p.paragraph(fmt.Sprintf("  %-11s", strings.ReplaceAll(string(change.Kind), "-", " ")), text)
	}
	p.verdict(r)
	for _, check := range r.Verification.Checks {
		p.paragraph("  ✓ ", check.Title+". "+check.Detail)
	}
	p.paragraph("    ", r.Verification.Sizes)

	p.heading("Written")
	var rows [][]string
	for _, file := range r.Verification.Files {
		rows = append(rows, []string{filepath.Join(folder, file.Name), human.Bytes(file.Size)})
	}
	p.table(rows...)
	if r.Plan.Snippet != "" {
		p.heading("Load it")
		for line := range strings.SplitSeq(r.Plan.SnippetFor(filepath.ToSlash(filepath.Clean(folder))), "\n") {
			p.line("  %s", line)
		}
	}
	if r.LoRA != nil && r.LoRA.Rounding != nil {
		p.heading("Rounding")
		p.paragraph("  ", r.LoRA.Rounding.Summary)
	}
}

func (p *printer) verdict(r *core.Report) {
	headline := r.Verification.Headline
	if r.Verification.Usable {
		p.heading("%s", headline)
	} else {
		p.warningHeading(headline)
	}
	switch {
	case r.Fit == nil:
	case r.Fit.Verdict == diag.DoesNotFit:
		p.paragraph("  ✗ ", r.Fit.Summary)
	case r.Fit.Verdict == diag.FitNotChecked || r.Fit.Derived:
		p.paragraph("  ? ", r.Fit.Summary)
	}
}
