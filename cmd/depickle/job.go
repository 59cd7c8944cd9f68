package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/export"
	"depickle/core/source"
	"depickle/core/tensor"
	"depickle/internal/human"
)

// An opener opens paths for one job, and closes them when the job is over.
type opener struct{ closers []io.Closer }

func (o *opener) files(paths ...string) ([]source.File, error) {
	files, closer, err := source.Open(paths...)
	if err == nil {
		o.closers = append(o.closers, closer)
	}
	return files, err
}

// checkpoint opens the paths as one checkpoint.
func (o *opener) checkpoint(ctx context.Context, paths ...string) (*checkpoint.Checkpoint, error) {
	files, err := o.files(paths...)
	if err != nil {
		return nil, err
	}
	return checkpoint.Open(ctx, files)
}

// A job turns a command's arguments into a report. An error means that it could not start.
type job func(ctx context.Context, open *opener, args []string) (*core.Report, error)

// run returns what cobra runs for a job. Render gets the report even if the job
// failed, so any section may be missing; findings and the error are printed after it.
func (s *session) run(do job, render func(*printer, *core.Report)) func(*cobra.Command, []string) {
	return func(command *cobra.Command, args []string) {
		ctx, finish := withProgressBar(command.Context(), s.stderr)
		defer finish()
		var open opener
		report, err := do(ctx, &open, args)
		for _, closer := range open.closers {
			_ = closer.Close()
		}
		if err != nil {
			report = core.Failure(jobName(command), err)
		}
		s.report, s.render = report, render
	}
}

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
func exportFlags(command *cobra.Command, options *export.Options) {
	command.Flags().Func("dtype", "cast floating-point tensors to `f32|f16|bf16`", func(name string) error {
		dtype, _ := tensor.ParseDType(name)
		if options.DType = dtype; !dtype.IsFloat() || dtype == tensor.F64 {
			return errors.New("choose f32, f16 or bf16")
		}
		return nil
	})
	command.Flags().Func("max-shard-size", "split the tensors over files of at most this `SIZE`, such as 5GB", func(text string) (err error) {
		options.MaxShardSize, err = human.ParseBytes(text)
		return err
	})
}
