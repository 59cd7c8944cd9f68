package main

import (
	"context"

	"github.com/spf13/cobra"

	"depickle/core"
)

func init() { commands = append(commands, ghostCommand) }

func ghostCommand(s *session) *cobra.Command {
	options := core.GhostDefaults()
	var strict, all bool
	command := &cobra.Command{
		Use:   "ghost PATH...",
		Short: "Judge a training run by its optimizer state",
		Long: `Judge a training run by its optimizer state: NaN, Inf and all-zero moments, parameters
without state, step counters that disagree, and dlm-sway's gradient_ghost verdict.

It reads dlm's training_state.pt, Trainer and twinkle folders, nano-gpt, nanoGPT and
Lightning checkpoints, sharded state and a bare optimizer.pt. The exit status is 1 for
the verdict FAIL, and 2 for ERROR.`,
		Example: `  depickle ghost adapter/
  depickle ghost checkpoint-500 --strict
  depickle ghost ckpt.pt --layer-ratio 4 --all`,
		Args: paths(1, 0, "a checkpoint with its optimizer state"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			c, err := open.checkpoint(ctx, args...)
			if err != nil {
				return nil, err
			}
			return core.Ghost(ctx, c, options, strict), nil
		}, func(p *printer, r *core.Report) {
			if r.Ghost == nil {
				return
			}
			// Our findings come before sway's verdict, and not again after it.
			ghostView{p, r.Ghost}.report(r.Findings, all)
			r.Findings = nil
		}),
	}
	flags := command.Flags()
	flags.Int64Var(&options.MinSteps, "min-steps", options.MinSteps, "sway's rule fails a run of fewer than `N` steps")
	flags.Float64Var(&options.LayerRatio, "layer-ratio", options.LayerRatio, "it flags a layer above this `MULTIPLE` of the lowest")
	flags.Float64Var(&options.LayerFraction, "layer-fraction", options.LayerFraction, "it fails a run if more than this `SHARE` of layers is flagged")
	flags.BoolVar(&strict, "strict", false, "also exit with status 1 on a finding that is an error")
	flags.BoolVar(&all, "all", false, "also list every module and parameter")
	return command
}
