package checkpoint

import (
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// namedAlike returns the tensors that only seem to lie below a branch of the tree, as
// "ema.decay" does beside "ema". Where no such branch holds tensors, the path is a
// prefix of flat keys, and there are none.
func (c *Checkpoint) namedAlike(path string) map[tensor.Named]bool {
	if path == "" {
		return nil
	}
	var branches []Node
	beside, steps := tree.NewDict(), 1_000_000 // Containers can share their children.
	var search func(n Node, prefix string)
	search = func(n Node, prefix string) {
		for key, child := range n.Children() {
			if steps--; steps < 0 {
				return
			}
			switch name := prefix + key.String(); {
			case name == path:
				branches = append(branches, child)
			case strings.HasPrefix(name, path+"."):
				beside.Put(name, child)
			case strings.HasPrefix(path, name+"."):
				search(child, name+".")
			}
		}
	}
	search(c.Root(), "")
	if len(beside.Items) == 0 {
		return nil
	}
	// Opening the checkpoint has walked all of this, so the limits are not met here.
	if inside, _ := tree.Leaves(tree.Sequence(tree.List, branches...)); len(inside) == 0 {
		return nil
	}
	leaves, _ := tree.Leaves(tree.Of(beside))
	alike := map[tensor.Named]bool{}
	for _, leaf := range leaves {
		alike[leaf.Named] = true
	}
	return alike
}
