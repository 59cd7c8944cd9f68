package main

import (
	"context"
	"path/filepath"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/finding"
	"depickle/core/lora"
	"depickle/core/tensor"
)

var errNoAdapter = finding.Problemf("usage", "Give the full state first, and then the adapter.", "these paths make up one checkpoint")

// A pathGroup is the paths of one checkpoint, and what the first of them opens as.
type pathGroup struct {
	paths  []string
	opened *checkpoint.Checkpoint
}

// oneOrTwo opens paths as one checkpoint or as two, in their order. Rank files
// that follow each other belong together, and a JSON file goes with the checkpoint
// that it describes. The second is nil if there is only one.
func (o *opener) oneOrTwo(ctx context.Context, paths []string) (first, second *checkpoint.Checkpoint, err error) {
	var groups []*pathGroup
	var configs []string
	for _, path := range paths {
		if filepath.Ext(path) == ".json" && !strings.HasSuffix(path, ".index.json") {
			configs = append(configs, path)
			continue
		}
		c, err := o.checkpoint(ctx, path)
		if err != nil {
			return nil, nil, err
		}
		if last := len(groups) - 1; last >= 0 && lacksRanks(c) && lacksRanks(groups[last].opened) {
			groups[last].paths = append(groups[last].paths, path)
		} else {
			groups = append(groups, &pathGroup{[]string{path}, c})
		}
	}
	if len(groups) != 2 {
		if len(paths) == 1 && len(groups) == 1 {
			return groups[0].opened, nil, nil
		}
		first, err = o.checkpoint(ctx, paths...)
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

func lacksRanks(c *checkpoint.Checkpoint) bool {
	return slices.ContainsFunc(c.Tensors(), func(t tensor.Named) bool { return finding.CodeOf(t.Err()) == "missing-rank" })
}

// adapterRank is higher for the one of two checkpoints that is more likely meant as the adapter.
func adapterRank(c *checkpoint.Checkpoint) int {
	return slices.Index([]lora.Role{lora.RoleNone, lora.RoleFull, lora.RoleAdapter}, lora.Identify(c).Role)
}
