package main

import (
	"cmp"
	"context"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/convert"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/option"
	"depickle/internal/wording"
)

func checkCommand(s *session) *cobra.Command {
	return &cobra.Command{
		Use:   "check PATH...",
		Short: "Read every checkpoint in full, and fail if any is not sound",
		Long: `Read every checkpoint in full, and give one row for each.

The exit status is 1 if any is unreadable, fails a checksum, holds NaN or Inf, does not
fit its config, is a faulty adapter, or names a dangerous call.`,
		Example: `  depickle check output/
  depickle check epoch_*.pt --json | jq '.check.checkpoints[] | select(.ok | not)'`,
		Args: paths(1, 0, "checkpoints, or the folders of runs"),
		Run: s.run(func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
			all, err := open.list(ctx, args)
			if err != nil {
				return nil, err
			}
			return core.Check(ctx, core.Runs(ctx, all)...), nil
		}, func(p *printer, r *core.Report) {
			if r.Check == nil {
				return
			}
			p.paragraph("", r.Check.Summary)
			rows := [][]string{{"CHECKPOINT", "STEP", "HEALTH"}}
			for _, row := range r.Check.Checkpoints {
				rows = append(rows, []string{row.Path, wording.Step(row.Step), wording.Health(row)})
			}
			p.line("")
			p.table(rows...)
		}),
	}
}

func averageCommand(s *session) *cobra.Command {
	var options convert.Options
	command := &cobra.Command{
		Use:   "average PATH... -o DIR",
		Short: "Write the mean of a run's checkpoints, and verify it",
		Long: `Write the mean of a run's checkpoints, or of those that you name, and verify it.

Floats are summed in float64, and integers are the latest's. The result is written as
convert would write it. Adapters give one adapter, whose update is the mean of theirs.`,
		Example: `  depickle average output/ --last 3 -o averaged
  depickle average seed1.pt seed2.pt --select ema -o soup`,
		Args: paths(1, 0, "a run's folder, or two or more checkpoints"),
	}
	s.writes(command, func(ctx context.Context, open *opener, args []string) (*core.Report, error) {
		all, err := open.list(ctx, args)
		if err != nil {
			return nil, err
		}
		// A folder, or "the last", means one run. Any checkpoints go together if each is named.
		run := core.Picked(ctx, all)
		if len(all) > len(args) || options.Last > 0 {
			if run, err = core.OneRun(ctx, all); run == nil {
				return nil, cmp.Or(err, diag.Errorf("several-checkpoints", "Name each checkpoint that you mean, without --last.",
					"these %d checkpoints are not the steps of one run", len(all)))
			}
		}
		return core.PlanAverage(ctx, run, options), nil
	}, func(*printer, *core.Report) {})
	optionFlags(command, &options, modelOptions, outputOptions, []string{option.Last, option.Plain, option.Rename})
	return command
}

// runToRank returns the run that the paths are, with its base if that comes first. The run is nil for one model or adapter.
func (o *opener) runToRank(ctx context.Context, paths []string) (base *checkpoint.Checkpoint, _ *core.Run, err error) {
	if len(paths) > 1 {
		run, err := o.series(ctx, paths[1:])
		if err != nil || run != nil && run.IsOfAdapters() {
			base, openErr := o.checkpoint(ctx, paths[0])
			return base, run, cmp.Or(err, openErr)
		}
	}
	run, err := o.series(ctx, paths)
	if len(paths) > 1 && (err != nil || run != nil && !run.IsOfAdapters() && slices.ContainsFunc(run.LeftOut, (*core.Saved).IsAdapter)) {
		return nil, nil, nil //nolint:nilerr // They are a model and its adapter, and opening each tells what is wrong.
	}
	return nil, run, err
}

// series returns the run in the paths if it has several checkpoints, and otherwise nil.
func (o *opener) series(ctx context.Context, paths []string) (*core.Run, error) {
	all, err := o.list(ctx, paths)
	if err != nil {
		return nil, err
	}
	run, err := core.OneRun(ctx, all)
	if run == nil || len(run.Checkpoints) < 2 {
		return nil, err
	}
	return run, nil
}

func (p *printer) ranking(r *core.Ranking) {
	p.paragraph("", r.Summary)
	rows := [][]string{{"CHECKPOINT", "STEP", "LOSS", ""}}
	for _, row := range r.Checkpoints {
		note := ""
		if row.Path == r.Best.Path {
			note = "best"
		} else if row.Loss == nil {
			note = "cannot be scored"
		}
		rows = append(rows, []string{row.Path, wording.Step(row.Step), wording.Loss(row.Loss), note})
	}
	p.line("")
	p.table(rows...)
}

// list finds every checkpoint in the paths. Paths from several folders, such as a/model.pt and
// b/model.pt, keep those folders in their names, so that neither is taken for a part of the other.
func (o *opener) list(ctx context.Context, paths []string) ([]*core.Saved, error) {
	var files []source.File
	prefixes, seen := prefixesOf(paths), map[string]bool{}
	shareFolder := !slices.ContainsFunc(prefixes, func(prefix string) bool { return prefix != "" })
	for i, given := range paths {
		own, err := o.files(given)
		if err != nil {
			return nil, err
		}
		for _, file := range own {
			// The folder above a path is of use only if it is the one above all of them.
			if strings.HasPrefix(file.Name, "../") && !shareFolder {
				continue
			}
			if file.Name = path.Join(prefixes[i], file.Name); !seen[file.Name] {
				files, seen[file.Name] = append(files, file), true
			}
		}
	}
	return core.List(ctx, files)
}

// prefixesOf returns the folders that lie between each path and the one that holds them all.
func prefixesOf(paths []string) []string {
	homes := make([]string, len(paths))
	for i, given := range paths {
		absolute, _ := filepath.Abs(given) // Opening it reports what is wrong with it.
		homes[i] = strings.TrimSuffix(filepath.ToSlash(filepath.Dir(absolute)), "/") + "/"
	}
	common := homes[0]
	for _, home := range homes {
		for !strings.HasPrefix(home, common) {
			common, _ = path.Split(strings.TrimSuffix(common, "/"))
		}
	}
	for i := range homes {
		homes[i] = homes[i][len(common):]
	}
	return homes
}
