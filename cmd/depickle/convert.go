package main

import (
	"context"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/convert"
	"depickle/core/source"
)

func init() { commands = append(commands, convertCommand) }

func convertCommand(s *session) *cobra.Command {
	var options convert.Options
	var folder string
	command := &cobra.Command{
		Use:   "convert PATH... -o DIR",
		Short: "Convert a checkpoint to safetensors, and verify the result",
		Long: `Convert a checkpoint to safetensors, and verify the result.

A GPT-2 becomes a folder that transformers loads. With --to transformers, so does a
Llama from Meta, torchtune, llama2.c, torchtitan or litgpt. Any other model keeps its
names and bytes. The files appear only once they are verified.`,
		Example: `  depickle convert out/ckpt.pt -o my-gpt2
  depickle convert Llama-2-13b --to transformers -o llama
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
	exportFlags(command, &options.Options)
	modelFlags(command, &options)
	command.Flags().BoolVar(&options.Plain, "plain", false, "export a GPT-2 unchanged, like any other model")
	command.Flags().StringVar(&options.To, "to", "", "`transformers`: write a folder that loads there, or else refuse")
	command.Flags().BoolVar(&options.Salvage, "salvage", false, "export what survives of a file that is cut short")
	command.Flags().BoolVar(&options.Strict, "strict", false, "write nothing, and exit with status 1, if the model does not fit its config")
	return command
}

// modelFlags adds those that say what a model is, which run and score take too.
func modelFlags(command *cobra.Command, options *convert.Options) {
	command.Flags().StringVar(&options.Select, "select", "", "take the subtree at this `TREE.PATH`, as inspect spells it")
	command.Flags().BoolVar(&options.MasterWeights, "master-weights", false, "take the float32 weights of DeepSpeed ZeRO stage 1 or 2")
	command.Flags().StringVar(&options.Activation, "activation", "", "the `NAME` of a GPT-2's activation if no file records it, such as gelu")
	command.Flags().Int64Var(&options.NHead, "n-head", 0, "the `N` attention heads of a GPT-2 or Llama that does not record them")
	command.Flags().Float64Var(&options.RopeTheta, "rope-theta", 0, "the rotary base `X` of a Llama that does not record it")
	command.Flags().Float64Var(&options.RopeFactor, "rope-factor", 0, "its rotary scaling factor `X`, as in Llama 3.1; 1 for no scaling")
	command.Flags().Float64Var(&options.NormEps, "norm-eps", 0, "its norms' epsilon `X`, in place of the one that is assumed")
	command.Flags().StringVar(&options.Tokenizer, "tokenizer", "", "`gpt2` for its built-in vocabulary, or none (default: the model's own)")
}
