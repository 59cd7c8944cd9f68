package compare

import (
	"fmt"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
)

// An optimizer is a state_dict() of one, wherever the checkpoint keeps it.
type optimizer struct {
	prefix string // of the paths of its tensors
	root   tree.Node
}

func findOptimizers(c *checkpoint.Checkpoint) (found []optimizer) {
	const deepest, widest = 3, 200
	var search func(n tree.Node, prefix string, depth int)
	search = func(n tree.Node, prefix string, depth int) {
		switch {
		case tree.IsOptimizer(n):
			found = append(found, optimizer{prefix, n})
		case depth < deepest && n.Len() <= widest && len(found) < widest:
			for key, child := range n.Children() {
				search(child, prefix+key.String()+".", depth+1)
			}
		}
	}
	for _, p := range c.Parts {
		search(p.Root, c.Prefix(p), 0)
	}
	return found
}

func (s *side) optimizerPaths() (paths []string) {
	for _, o := range s.optimizers {
		paths = append(paths, o.prefix)
	}
	return paths
}

// compareOptimizers matches optimizers by their order, whatever file or key holds them.
func (c *comparison) compareOptimizers() {
	for n := range max(len(c.sides[0].optimizers), len(c.sides[1].optimizers)) {
		name := "optimizer"
		if n > 0 {
			name = fmt.Sprint("optimizer ", n+1)
		}
		var roots [2]tree.Node
		for i, s := range c.sides {
			if n < len(s.optimizers) {
				roots[i] = s.optimizers[n].root
			}
		}
		c.differ.children(name, roots[0], roots[1], 0)
		var lists [2][]tensor.Named
		for i, root := range roots {
			leaves, _ := tree.Leaves(root)
			for _, leaf := range leaves {
				if !isNumber(leaf.Tensor) {
					lists[i] = append(lists[i], leaf.Named)
				}
			}
		}
		for _, p := range match("", lists) {
			p.kind = p.name[strings.LastIndexByte(p.name, '.')+1:]
			c.pairs = append(c.pairs, p)
		}
	}
}
