package checkpoint

import (
	"slices"
	"strings"

	"depickle/core/internal/assemble"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// Candidates lists the paths of the subtrees that look like a model's weights,
// such as "model" and "ema.shadow_params".
func (c *Checkpoint) Candidates() (paths []string) {
	const most, deepest, widest = 50, 3, 200
	lead := c.lead()
	if lead == nil {
		return nil
	}
	wrappers, visits := lead.WrapperKeys(), 20_000 // Containers can share their children.
	var search func(n Node, path string, depth int)
	search = func(n Node, path string, depth int) {
		switch visits--; {
		case visits < 0 || len(paths) == most || n.Kind() == tree.Tensor || tree.IsOptimizer(n):
		case tree.IsModule(n) || isStateDict(n) && (depth > 0 || len(wrappers) == 0):
			if path != "" {
				paths = append(paths, path)
			}
		case depth < deepest:
			seen := 0
			for key, child := range n.Children() {
				if seen++; seen > widest || visits < 0 {
					return
				}
				if tree.Unwrap(child) == nil {
					continue
				}
				if name := human.Clip(key.String(), 300); assemble.RoleOfName(name) == RoleWeights {
					search(child, strings.TrimPrefix(path+"."+name, "."), depth+1)
				}
			}
		}
	}
	search(lead.Root, "", 0)
	for _, key := range wrappers {
		if !slices.ContainsFunc(paths, func(path string) bool { return strings.HasPrefix(path+".", key+".") }) {
			paths = append(paths, key)
		}
	}
	return paths
}

// isStateDict reports whether most of a container's first children are tensors, and one is more than a number.
func isStateDict(n Node) bool {
	var children, tensors int
	var large bool
	for _, child := range n.Children() {
		if t := child.Tensor(); t != nil {
			tensors, large = tensors+1, large || t.Elements() > 1
		}
		if children++; children == 100 {
			break
		}
	}
	return large && 2*tensors > children
}
