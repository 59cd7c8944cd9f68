package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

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

// outputFlag adds the required -o.
func outputFlag(command *cobra.Command, folder *string) {
	command.Flags().StringVarP(folder, "output", "o", "", "the `DIR` to write into; nothing in it is overwritten (required)")
	command.PreRunE = func(*cobra.Command, []string) error {
		if *folder == "" {
			return errors.New("an output folder is needed: add -o DIR")
		}
		isLikeFile := slices.Contains([]string{".safetensors", ".gguf"}, strings.ToLower(filepath.Ext(*folder)))
		if existing, err := os.Stat(*folder); isLikeFile && (err != nil || !existing.IsDir()) {
			return fmt.Errorf("-o takes a folder, since a model is several files: give another name, or %s/ for a folder of that name", *folder)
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
