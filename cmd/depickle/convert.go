package main

import (
	"context"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/convert"
	"depickle/internal/option"
)

func convertCommand(s *session) *cobra.Command {
	var options convert.Options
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
	}
	s.writes(command, func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
		c, err := open.checkpoint(ctx, args...)
		if err != nil {
			return nil, err
		}
		return core.PlanConvert(ctx, c, options), nil
	}, func(p *printer, r *core.Report) {
		if r.Plan != nil {
			p.heading("%s: %s", r.Summary.Name, r.Summary.Line)
		}
	})
	optionFlags(command, &options, modelOptions, outputOptions, []string{option.Plain, option.Salvage, option.Rename})
	return command
}
