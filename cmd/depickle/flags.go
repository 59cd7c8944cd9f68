package main

import (
	"fmt"
	"slices"

	"github.com/spf13/cobra"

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

// The options that several commands share.
var (
	modelOptions = []string{
		option.Select, option.MasterWeights, option.Activation, option.NHead, option.RopeTheta, option.RopeFactor, option.NormEps, option.Tokenizer,
	}
	outputOptions = []string{option.To, option.DType, option.Quantize, option.MaxShardSize, option.Strict}
	scaleOptions  = []string{option.Adapter, option.Alpha, option.RSLoRA}
	applyOptions  = []string{option.Strength, option.Rename, option.Layout}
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
