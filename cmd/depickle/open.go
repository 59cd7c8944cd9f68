package main

import (
	"context"
	"io"
	"path"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
)

// An opener opens paths for one job, and closes them when the job is over.
type opener struct{ closers []io.Closer }

func (o *opener) files(paths ...string) ([]source.File, error) {
	files, closer, err := checkpoint.List(paths...)
	if err != nil {
		return nil, err
	}
	o.closers = append(o.closers, closer)
	return files, nil
}

// checkpoint opens the paths as one checkpoint.
func (o *opener) checkpoint(ctx context.Context, paths ...string) (*checkpoint.Checkpoint, error) {
	files, err := o.files(paths...)
	if err != nil {
		return nil, err
	}
	return checkpoint.Open(ctx, files)
}

// run opens the paths as one run, which may be a single checkpoint.
func (o *opener) run(ctx context.Context, paths ...string) (*core.Run, error) {
	files, err := o.files(paths...)
	if err != nil {
		return nil, err
	}
	return core.OpenRun(ctx, files)
}

func isJSON(name string) bool { return path.Ext(name) == ".json" }
