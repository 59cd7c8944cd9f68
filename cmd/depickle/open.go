package main

import (
	"context"
	"io"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"depickle/core"
	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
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

var (
	errNoAdapter = diag.Errorf("usage", "Give the full state first, and then the adapter.", "these paths make up one checkpoint")
	errTooMany   = diag.Errorf("several-checkpoints", "Give one model and one adapter, each as a file or a folder.", "these paths cannot be sorted into a model and an adapter")
)

// A pathGroup is the paths of one checkpoint, and what the first of them opens as.
type pathGroup struct {
	paths  []string
	opened *checkpoint.Checkpoint
}

var shardName = regexp.MustCompile(`(-\d+-of-\d+\.\w+|\.\w+\.index\.json)$`)

// takes reports whether the next path, which opens as c, is more of the same checkpoint.
func (g *pathGroup) takes(path string, c *checkpoint.Checkpoint) bool {
	first := g.paths[0]
	if shardName.MatchString(path) && shardName.MatchString(first) {
		return shardName.ReplaceAllString(path, "") == shardName.ReplaceAllString(first, "")
	}
	isTrainingState := c.Main == nil && core.GhostApplies(c)
	return lacksRanks(c) && lacksRanks(g.opened) || isTrainingState && filepath.Dir(path) == filepath.Dir(first)
}

// modelAndAdapter is oneOrTwo for paths that may come in either order.
func (o *opener) modelAndAdapter(ctx context.Context, paths []string) (model, adapter *checkpoint.Checkpoint, err error) {
	model, adapter, err = o.oneOrTwo(ctx, paths)
	if err == nil && adapter != nil && adapterRank(model) > adapterRank(adapter) {
		return adapter, model, nil
	}
	return model, adapter, err
}

// oneOrTwo opens paths as one checkpoint or as two, in their order. Rank files or shards
// that follow each other belong together, and a config or a tokenizer goes with the checkpoint
// that it describes. The second is nil if there is only one.
func (o *opener) oneOrTwo(ctx context.Context, paths []string) (first, second *checkpoint.Checkpoint, err error) {
	var groups []*pathGroup
	var configs []string
	for _, path := range paths {
		isConfig := isJSON(path) && !strings.HasSuffix(path, ".index.json") || filepath.Ext(path) == ".yaml"
		if isConfig || filepath.Base(path) == "merges.txt" {
			configs = append(configs, path)
			continue
		}
		c, err := o.checkpoint(ctx, path)
		if isTokenizer(c, err) {
			configs = append(configs, path)
			continue
		}
		if err != nil {
			return nil, nil, err
		}
		if last := len(groups) - 1; last >= 0 && groups[last].takes(path, c) {
			groups[last].paths = append(groups[last].paths, path)
		} else {
			groups = append(groups, &pathGroup{[]string{path}, c})
		}
	}
	if len(groups) != 2 {
		if len(paths) == 1 && len(groups) == 1 {
			return groups[0].opened, nil, nil
		}
		if first, err = o.checkpoint(ctx, paths...); diag.CodeOf(err) == "several-checkpoints" && len(groups) > 2 {
			err = errTooMany
		}
		return first, nil, err
	}
	model, adapter := groups[0], groups[1]
	if adapterRank(model.opened) > adapterRank(adapter.opened) {
		model, adapter = adapter, model
	}
	for _, path := range configs {
		if filepath.Base(path) == "adapter_config.json" {
			adapter.paths = append(adapter.paths, path)
		} else {
			model.paths = append(model.paths, path)
		}
	}
	for _, group := range groups {
		if len(group.paths) > 1 && err == nil {
			group.opened, err = o.checkpoint(ctx, group.paths...)
		}
	}
	return groups[0].opened, groups[1].opened, err
}

// isTokenizer takes the result of opening a path by itself.
func isTokenizer(c *checkpoint.Checkpoint, err error) bool {
	if err == nil {
		err = c.Err()
	}
	return diag.CodeOf(err) == "tokenizer-file"
}

func lacksRanks(c *checkpoint.Checkpoint) bool {
	return slices.ContainsFunc(c.Tensors(), func(t core.NamedTensor) bool { return diag.CodeOf(t.Err()) == "missing-rank" })
}

// adapterRank is higher for the one of two checkpoints that is more likely meant as the adapter.
func adapterRank(c *checkpoint.Checkpoint) int {
	return slices.Index([]core.LoRARole{core.LoRARoleNone, core.LoRARoleFull, core.LoRARoleAdapter}, core.IdentifyLoRA(c).Role)
}
