package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"strconv"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/diag"
)

func scoreCommand(s *session) *cobra.Command {
	var model core.ModelOptions
	var options core.ScoreOptions
	var textPath string
	command := &cobra.Command{
		Use:   "score (MODEL [ADAPTER] | [BASE] RUN) (--text FILE | --ids 1,2,3)",
		Short: "Measure a model's loss on a text, with and without its adapter",
		Long: `Measure a model's loss on a text, with and without its adapter. These families run:
` + core.Families() + `.

The weights are read layer by layer, so a model of any size fits in memory. A long
text goes in windows that overlap by half. Given a run's folder, it ranks the checkpoints.
Of conversations in JSON or JSON Lines, only the assistant's turns are scored.`,
		Example: `  depickle score out/ckpt.pt --text val.txt
  depickle score base/ adapter/ --text mine.txt --json
  depickle score base/ output/ --text held-out.jsonl`,
		Args: paths(1, 0, "a model or a run, after its base if it needs one"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (_ *core.Report, err error) {
			if options.IDs == nil {
				if options.Text, err = readText(textPath); err != nil {
					return nil, err
				}
			}
			if base, run, err := open.runToRank(ctx, args); err != nil {
				return nil, err
			} else if run != nil {
				return core.Rank(ctx, base, run, model, options), nil
			}
			return open.withModel(ctx, "score", args, model, func(m *core.Model) *core.Report { return m.Score(ctx, options) })
		}, (*printer).score),
	}
	command.Flags().StringVar(&textPath, "text", "", "the `FILE` to score: a text, or conversations")
	idsFlag(command, &options.IDs, "text")
	command.Flags().IntVar(&options.Window, "window", 0, "let the model see `N` tokens at once (default 1024, or its context if that is less)")
	runnableFlags(command, &model)
	return command
}

// readText reads one byte more than can be scored, which is enough to refuse the file. A pipe will do.
func readText(path string) (text []byte, err error) {
	file, err := os.Open(path)
	if err == nil {
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(file, core.MaxScoreText+1))
	}
	if err != nil {
		return nil, diag.Errorf("unreadable", "--text takes the path of a text file.", "the text cannot be read: %v", err)
	}
	return text, nil
}

func (p *printer) score(r *core.Report) {
	if r.Ranking != nil {
		p.ranking(r.Ranking)
	}
	s := r.Score
	if s == nil {
		return
	}
	p.heading("%s: %s", r.Summary.Name, r.Summary.Line)
	p.heading("Score")
	p.paragraph("  ", s.Summary+" "+s.Rule)
	row := func(name string, l *core.Likelihood) []string {
		return []string{name, fmt.Sprintf("%.4f", l.Loss), fmt.Sprintf("%.5g", float64(l.Perplexity))}
	}
	p.line("")
	header := []string{"", "loss", "perplexity"}
	if s.Base == nil {
		p.table(header, row("model", &s.Likelihood))
		return
	}
	p.table(header, row("base", s.Base), row("with the adapter", &s.Likelihood))
	p.heading("Adapter")
	p.paragraph("  ", s.Change.Summary)
	if len(s.Change.Tokens) == 0 {
		return
	}
	p.heading("Tokens whose surprise changed most")
	rows := [][]string{{"at", "token", "base", "with the adapter"}}
	for _, t := range s.Change.Tokens {
		text := "id " + strconv.Itoa(s.IDs[t.Index])
		if t.Text != "" {
			text = strconv.Quote(t.Text)
		}
		rows = append(rows, []string{strconv.Itoa(t.Index), text, fmt.Sprintf("%.2f", -t.Base), fmt.Sprintf("%.2f", -t.Adapted)})
	}
	p.table(rows...)
}
