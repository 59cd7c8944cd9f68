package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"unicode/utf8"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// A printer is the only way to the terminal. It escapes every line and cell, so
// text from a file cannot move the cursor or start a line of its own.
type printer struct {
	out     *bufio.Writer
	width   int // to wrap prose at; 0 for no wrapping
	started bool
}

func newPrinter(w io.Writer) *printer {
	return &printer{out: bufio.NewWriter(w), width: min(terminalWidth(w), 120)}
}

func (p *printer) flush() error { return p.out.Flush() }

// line prints one line.
func (p *printer) line(format string, args ...any) {
	p.started = true
	fmt.Fprintln(p.out, strings.TrimRight(human.Printable(fmt.Sprintf(format, args...)), " "))
}

// heading starts a section.
func (p *printer) heading(format string, args ...any) {
	if p.started {
		p.line("")
	}
	p.line(format, args...)
}

// warningHeading starts a section, on a terminal in yellow.
func (p *printer) warningHeading(text string) {
	if p.width == 0 || os.Getenv("NO_COLOR") != "" {
		p.heading("%s", text)
		return
	}
	p.line("")
	fmt.Fprintf(p.out, "\x1b[1;33m%s\x1b[0m\n", human.Printable(text))
}

// paragraph prints prose after a label, and on a terminal wraps it to stay clear of the label.
func (p *printer) paragraph(label, text string) {
	indent, line := utf8.RuneCountInString(label), ""
	for word := range strings.SplitSeq(text, " ") {
		if p.width > 0 && line != "" && indent+utf8.RuneCountInString(line+word) >= p.width {
			p.line("%s%s", label, line)
			label, line = strings.Repeat(" ", indent), ""
		}
		line += word + " "
	}
	p.line("%s%s", label, line)
}

// bullets prints a section of sentences, if there are any.
func (p *printer) bullets(title string, sentences []string) {
	if len(sentences) > 0 {
		p.heading("%s", title)
	}
	for _, sentence := range sentences {
		p.paragraph("  - ", sentence)
	}
}

// table prints indented, aligned columns.
func (p *printer) table(rows ...[]string) {
	var aligned strings.Builder
	columns := tabwriter.NewWriter(&aligned, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = human.Printable(cell)
		}
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	_ = columns.Flush()
	for line := range strings.Lines(aligned.String()) {
		p.line("  %s", strings.TrimSuffix(line, "\n"))
	}
}

func (p *printer) findings(findings []diag.Diagnostic) {
	if len(findings) == 0 {
		return
	}
	p.heading("Findings")
	const perCode = 10
	counts := map[string]int{}
	for _, f := range findings {
		if counts[f.Code]++; counts[f.Code] > perCode {
			if counts[f.Code] == perCode+1 {
				p.line("  %-8s (more of this kind are listed by --json)", "")
			}
			continue
		}
		text := f.Message
		if f.Path != "" {
			text = human.Clip(f.Path, 200) + ": " + text
		}
		if f.Basis != "" {
			text = "(" + strings.ReplaceAll(string(f.Basis), "-", " ") + ") " + text
		}
		if f.Fix != "" && counts[f.Code] == 1 {
			text += " " + f.Fix
		}
		p.paragraph(fmt.Sprintf("  %-8s ", f.Severity), text)
	}
}
