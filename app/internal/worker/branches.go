package worker

import (
	"maps"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/internal/option"
)

// branchesOf lists the paths that a menu of weights offers: the first levels of the tensors' names, down to
// a layer's number. A prefix of flat keys is as good a path as a dict.
func branchesOf(c *checkpoint.Checkpoint) []string {
	const most, deepest, longest = 60, 3, 200
	depths := map[string]int{}
	roles := c.Roles()
	for i, t := range c.Tensors() {
		limit := deepest
		if roles[i] == checkpoint.RoleOptimizer {
			limit = 1
		}
		steps := strings.SplitN(t.Name, ".", limit+1)
		for depth := 1; depth < len(steps); depth++ {
			path := strings.Join(steps[:depth], ".")
			isNumber := strings.Trim(steps[depth-1], "0123456789") == ""
			if isNumber && depth > 1 || path == "" || len(path) > longest {
				break
			}
			depths[path] = depth
		}
	}
	paths := slices.SortedFunc(maps.Keys(depths), compareNames)
	slices.SortStableFunc(paths, func(a, b string) int { return depths[a] - depths[b] })
	return slices.SortedFunc(slices.Values(paths[:min(len(paths), most)]), compareNames)
}

// preferredOf returns the one candidate that would keep optimizer state out of the weights, if they now hold some.
func preferredOf(weights *checkpoint.Weights) string {
	for _, f := range weights.Findings {
		if q := f.Question; f.Code == "optimizer-among-weights" && q != nil && q.Option == option.Select && len(q.Choices) == 1 {
			return q.Choices[0]
		}
	}
	return ""
}
