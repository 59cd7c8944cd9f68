package main

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/wording"
)

func inspectCommand(s *session) *cobra.Command {
	var options core.InspectOptions
	command := &cobra.Command{
		Use:   "inspect PATH...",
		Short: "Show the tensors, the settings and what the pickle would call",
		Long: `Show the tensors, the settings and what the pickle would call.

Only headers are read, unless --scan, --stats or --hash asks for the values.
A run's folder is summed up, with one line for each checkpoint.`,
		Example: `  depickle inspect epoch=3.ckpt
  depickle inspect checkpoint-500/ --scan
  depickle inspect model.pt --hash --json | jq '.tensors[].sha256'`,
		Args: paths(1, 0, "files or folders"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			files, err := open.files(args...)
			if err != nil {
				return nil, err
			}
			return core.InspectFiles(ctx, files, options), nil
		}, func(p *printer, r *core.Report) {
			if r.Runs != nil {
				p.runs(r)
				return
			}
			if r.Summary != nil && (r.Status == core.Done || len(r.Tensors) > 0) {
				p.summary(r.Summary, r.Fit)
				p.settings(r.Settings)
				p.tensors(r.Tensors, options)
			}
			p.globals(r.Globals)
		}),
	}
	command.Flags().BoolVar(&options.Scan, "scan", false, "read every tensor, to find NaN, Inf and bad checksums")
	command.Flags().BoolVar(&options.Stats, "stats", false, "the same, with each tensor's range, mean and standard deviation")
	command.Flags().BoolVar(&options.Hash, "hash", false, "add the SHA-256 of each tensor's row-major little-endian bytes")
	command.Flags().BoolVar(&options.All, "all", false, "list the tensors and settings of every checkpoint of a run")
	return command
}

// runs lists the checkpoints of each run, and of a long one its ends.
func (p *printer) runs(r *core.Report) {
	const ends = 10
	for _, run := range r.Runs {
		p.heading("%s: %s", run.Name, human.Count(len(run.Checkpoints), "checkpoint"))
		rows := [][]string{{"CHECKPOINT", "STEP", "RECORDED LOSS", ""}}
		for i, s := range slices.Concat(run.Checkpoints, run.LeftOut) {
			if count := len(run.Checkpoints); i < ends || i >= count-ends {
				rows = append(rows, []string{s.Path, wording.Step(s.Step), wording.Loss(s.Loss), s.Reason})
			} else if i == ends {
				rows = append(rows, []string{human.Int(count-2*ends) + " more", "", "", ""})
			}
		}
		p.table(rows...)
	}
	if r.Summary != nil {
		p.summary(r.Summary, r.Fit)
	}
	p.globals(lists.Where(r.Globals, func(g diag.Global) bool { return g.Class != diag.Known }))
	p.heading("Give one checkpoint's path to see its tensors and settings, or --all for those of all.")
}

func (p *printer) summary(s *core.Summary, fit *diag.Fit) {
	p.heading("%s: %s", s.Name, s.Line)
	var rows [][]string
	for _, fact := range wording.Overview(s) {
		rows = append(rows, []string{fact.Label, fact.Value})
	}
	for _, share := range wording.Shares(s) {
		rows = append(rows, []string{share.Label, human.Bytes(share.Bytes)})
	}
	if fit != nil {
		rows = append(rows, []string{"Fit", strings.ReplaceAll(string(fit.Verdict), "-", " ") + ". " + fit.Summary})
	}
	if len(s.Candidates) > 1 {
		rows = append(rows, []string{"For --select", human.List(s.Candidates, 12)})
	}
	p.table(rows...)
}

func (p *printer) settings(settings []core.Setting) {
	if len(settings) == 0 {
		return
	}
	p.heading("Settings")
	rows := make([][]string, len(settings))
	for i, setting := range settings {
		rows[i] = []string{human.Clip(setting.Path, 70), setting.Value}
	}
	p.table(rows...)
}

func (p *printer) tensors(tensors []core.TensorInfo, options core.InspectOptions) {
	p.heading("%s", human.Count(len(tensors), "tensor"))
	if len(tensors) == 0 {
		return
	}
	header := []string{"PATH", "DTYPE", "SHAPE", "SIZE"}
	if options.Stats {
		header = append(header, "MIN", "MAX", "MEAN", "STD", "NAN", "INF", "ZEROS")
	}
	if options.Hash {
		header = append(header, "SHA256")
	}
	rows := [][]string{append(header, "")}
	for _, t := range tensors {
		row := []string{human.Clip(t.Path, 200), string(t.DType), t.Shape.String(), human.Bytes(t.Bytes)}
		if s := t.Stats; s != nil {
			row = append(row, number(s.Min), number(s.Max), number(s.Mean), number(s.Std), human.Int(s.NaN), human.Int(s.Inf), human.Int(s.Zeros))
		} else if options.Stats {
			row = append(row, strings.Fields("- - - - - - -")...)
		}
		if options.Hash {
			row = append(row, t.SHA256)
		}
		note := cmp.Or(t.Problem, wording.Tie(t))
		if t.Stats != nil {
			note = strings.TrimSpace(note + " " + t.Stats.Note)
		}
		rows = append(rows, append(row, note))
	}
	p.table(rows...)
}

// number spells a statistic to four digits, and one that is unknown as a dash.
func number(n diag.Number) string {
	if !n.Finite() {
		return "-"
	}
	return fmt.Sprintf("%.4g", float64(n))
}

func (p *printer) globals(globals []diag.Global) {
	if len(globals) == 0 {
		return
	}
	p.heading("What the pickle would call (none of it was run)")
	for _, g := range globals {
		count := wording.Calls(g)
		if g.Reason != "" {
			count += "; " + g.Reason
		}
		p.line("  %-10s %s (%s)", g.Class, g.Name, count)
		for i, use := range g.Uses {
			if g.Class == diag.Known || g.Class == diag.Unknown && i == 3 {
				break
			}
			p.line("  %-10s   in %s, %s: (%s)", "", use.File, wording.Place(use), use.Args)
		}
	}
}
