package main

import (
	"fmt"
	"path/filepath"
	"strings"

	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
)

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
