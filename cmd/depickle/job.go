package main

import (
	"context"

	"github.com/spf13/cobra"

	"depickle/core"
)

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
