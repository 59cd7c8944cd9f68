package main

import (
	"context"
	"io"
	"path"
	"slices"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
)

// An opener opens paths for one job, and closes them when the job is over.
type opener struct{ closers []io.Closer }

func (o *opener) files(paths ...string) ([]source.File, error) {
	files, closer, err := source.Open(paths...)
	if err != nil {
		return nil, err
	}
	o.closers = append(o.closers, closer)
	if len(paths) == 1 {
		files = append(files, o.above(paths[0])...)
	}
	return files, nil
}

// checkpoint opens the paths as one checkpoint.
func (o *opener) checkpoint(ctx context.Context, paths ...string) (*checkpoint.Checkpoint, error) {
	files, err := o.filesOfOne(paths...)
	if err != nil {
		return nil, err
	}
	return checkpoint.Open(ctx, files)
}

// run opens the paths as one run, which may be a single checkpoint.
func (o *opener) run(ctx context.Context, paths ...string) (*core.Run, error) {
	files, err := o.filesOfOne(paths...)
	if err != nil {
		return nil, err
	}
	return core.OpenRun(ctx, files)
}

// filesOfOne lists the files of one model or run.
func (o *opener) filesOfOne(paths ...string) ([]source.File, error) {
	files, err := o.files(paths...)
	if err != nil {
		return nil, err
	}
	given := map[string]bool{}
	for _, file := range files {
		// Rank files may share a name, and core tells those apart by their content. It refuses folders that clash.
		if given[file.Name] && path.Dir(file.Name) == "." && isJSON(file.Name) {
			return nil, diag.Errorf("several-checkpoints", "Give only the one you mean.", "two of these paths lead to a file called %s", file.Name)
		}
		given[file.Name] = true
	}
	// A config that is named by itself stands in for the one in a folder.
	return slices.DeleteFunc(files, func(file source.File) bool {
		return path.Dir(file.Name) != "." && isJSON(file.Name) && given[path.Base(file.Name)]
	}), nil
}

func isJSON(name string) bool { return path.Ext(name) == ".json" }
