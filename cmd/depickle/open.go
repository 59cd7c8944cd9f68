package main

import (
	"context"
	"io"
	"path"
	"slices"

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
	return checkpoint.Open(ctx, slices.DeleteFunc(files, func(file source.File) bool {
		return path.Dir(file.Name) != "." && isJSON(file.Name) && given[path.Base(file.Name)]
	}))
}

func isJSON(name string) bool { return path.Ext(name) == ".json" }
