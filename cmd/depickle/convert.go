package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

func convertCommand(s *session) *cobra.Command {
	var options convert.Options
	var folder string
	command := &cobra.Command{
		Use:   "convert PATH... -o DIR",
		Short: "Convert a checkpoint to safetensors, and verify the result",
		Long: `Convert a checkpoint to safetensors, and verify the result.

Where the files say what model it is, the result is a folder that transformers loads:
from nanoGPT, Meta, torchtune, llama2.c, torchtitan, litgpt or Lightning too. Any other
network keeps its names and bytes. What would not load is not written, and the files
appear only once they are verified.`,
		Example: `  depickle convert out/ckpt.pt -o my-gpt2
  depickle convert checkpoint-500 --to gguf --quantize q4_k_m -o for-ollama
  depickle convert epoch=3.ckpt --select ema --dtype bf16 -o weights
  depickle convert model_rank_*.pt --max-shard-size 5GB -o gathered`,
		Args: paths(1, 0, "a checkpoint's files or folder"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			c, err := open.checkpoint(ctx, args...)
			if err != nil {
				return nil, err
			}
			return core.Write(ctx, core.PlanConvert(ctx, c, options), source.Dir(folder)), nil
		}, func(p *printer, r *core.Report) {
			if r.Plan != nil {
				p.heading("%s: %s", r.Summary.Name, r.Summary.Line)
			}
			p.output(r, folder)
		}),
	}
	outputFlag(command, &folder)
	optionFlags(command, &options, modelOptions, outputOptions, []string{option.Plain, option.Salvage, option.Rename})
	return command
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
