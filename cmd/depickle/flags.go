package main

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/internal/human"
	"depickle/internal/option"
)

// paths checks the number of arguments, and says in words what is wanted. A most of 0 means any number.
func paths(least, most int, wanted string) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) < least || most > 0 && len(args) > most {
			return fmt.Errorf("%s takes %s, and got %s", command.Name(), wanted, human.Count(len(args), "path"))
		}
		return nil
	}
}

// outputFlag adds the required -o.
func outputFlag(command *cobra.Command, folder *string) {
	command.Flags().StringVarP(folder, "output", "o", "", "the `DIR` to write into; nothing in it is overwritten (required)")
	command.PreRunE = func(*cobra.Command, []string) error {
		if *folder == "" {
			return errors.New("an output folder is needed: add -o DIR")
		}
		return nil
	}
}

// exportFlags adds --dtype and --max-shard-size.
func exportFlags(command *cobra.Command, options *core.LoRAOptions) {
	command.Flags().Func("dtype", "cast floating-point tensors to `f32|f16|bf16`", func(name string) error {
		dtype, _ := core.ParseDType(name)
		if options.DType = dtype; !dtype.IsFloat() || dtype == core.F64 {
			return errors.New("choose f32, f16 or bf16")
		}
		return nil
	})
	command.Flags().Func("max-shard-size", "split the tensors over files of at most this `SIZE`, such as 5GB", func(text string) (err error) {
		options.MaxShardSize, err = human.ParseBytes(text)
		return err
	})
}

// The options that several commands share.
var (
	modelOptions = []string{
		option.Select, option.MasterWeights, option.Activation, option.NHead, option.RopeTheta, option.RopeFactor, option.NormEps, option.Tokenizer,
	}
	outputOptions = []string{option.To, option.DType, option.Quantize, option.MaxShardSize, option.Strict}
)

// optionFlags makes a flag of each named row of the option table.
func optionFlags(command *cobra.Command, options *option.Options, names ...[]string) {
	for _, name := range slices.Concat(names...) {
		row := options.Row(name)
		if row.IsSwitch {
			command.Flags().BoolFunc(name, row.Help, row.Set)
			continue
		}
		command.Flags().Func(name, row.Help, row.Set)
		// That fails only for a flag that is absent, or has a completion already.
		_ = command.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(row.Choices, cobra.ShellCompDirectiveNoFileComp))
	}
}
