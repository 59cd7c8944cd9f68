package core

import (
	"maps"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// A Branch is one child in the object tree.
type Branch struct {
	Index    int    `json:"index"` // among its siblings
	Key      string `json:"key"`
	Path     string `json:"path"` // as tensors are listed and subtrees selected
	Kind     string `json:"kind"` // "dict", "list", "int", "tensor", "object", ...
	Value    string `json:"value"`
	Children int    `json:"children"`
	// Tensor is the row in the tensor table of a tensor, or of the first tensor
	// below a container. It is -1 where there is none.
	Tensor int `json:"tensor"`
}

// Browse returns up to limit children, from offset on, of the node that a path of
// child indices leads to. Asking level by level costs the same in a tree that is
// cyclic or astronomically large.
func Browse(c *checkpoint.Checkpoint, indices []int, offset, limit int) (branches []Branch, total int) {
	node, prefix := c.Root(), ""
	for _, index := range indices {
		children := branchesOf(node, prefix, index, 1)
		if len(children) == 0 {
			return nil, 0
		}
		node, prefix = children[0].node, children[0].Path+"."
	}
	if len(indices) == 0 && node.Exists() && node.Len() == 0 {
		root := tree.NewDict()
		root.Put(string(node.Kind()), node)
		node = tree.Of(root)
	}
	children, tensors := branchesOf(node, prefix, offset, limit), c.Tensors()
	for _, child := range children {
		below := child.Path + "."
		if isTensor := child.node.Kind() == tree.Tensor; isTensor || child.Children > 0 {
			child.Tensor = slices.IndexFunc(tensors, func(t tensor.Named) bool {
				return isTensor && t.Name == child.Path || !isTensor && strings.HasPrefix(t.Name, below)
			})
		}
		branches = append(branches, child.Branch)
	}
	return branches, node.Len()
}

type branch struct {
	Branch
	node tree.Node
}

func branchesOf(parent tree.Node, prefix string, offset, limit int) (branches []branch) {
	index := -1
	for key, node := range parent.Children() {
		if index++; index < offset {
			continue
		}
		if len(branches) >= limit {
			break
		}
		branches = append(branches, branch{node: node, Branch: Branch{
			Index: index, Key: human.Clip(key.String(), 300), Path: prefix + human.Clip(key.String(), 4096),
			Kind: string(node.Kind()), Value: tree.ReprAt(key.String(), node, 160), Children: node.Len(), Tensor: -1,
		}})
	}
	return branches
}

// A Setting is a value that is no tensor, such as a hyperparameter or a counter.
type Setting struct {
	Path  string `json:"path"`
	Value string `json:"value"` // as Python would print it, clipped
}

// settings lists the values near the top of the tree. The page's tree shows the rest.
func settings(c *checkpoint.Checkpoint) (found []Setting) {
	const most, deepest, visits = 500, 5, 2_000_000
	budget := visits
	var visit func(n tree.Node, prefix string, depth int)
	visit = func(n tree.Node, prefix string, depth int) {
		for key, child := range n.Children() {
			if budget--; budget < 0 || len(found) == most {
				return
			}
			if child.Kind() == tree.Tensor || tree.IsModule(child) || key == tree.Of("state") && tree.IsOptimizer(n) {
				continue
			}
			path := prefix + human.Clip(key.String(), 100)
			if budget -= len(path); depth < deepest && hasNamedParts(child) {
				visit(child, path+".", depth+1)
			} else {
				found = append(found, Setting{Path: path, Value: tree.ReprAt(path, child, 120)})
			}
		}
	}
	visit(c.Root(), "", 0)
	budget = visits
	if c.Main != nil {
		metadata := tree.NewDict()
		for _, key := range slices.Sorted(maps.Keys(c.Main.Metadata)) {
			metadata.Put(key, c.Main.Metadata[key])
		}
		visit(tree.Of(metadata), "__metadata__.", 0)
	}
	for _, name := range []string{"config.json", "adapter_config.json"} {
		config, _ := c.JSON(name) // Inspect reports its faults.
		visit(config, name+".", 0)
	}
	return found
}

// hasNamedParts tells a container that reads best as several settings from one that fits a line.
func hasNamedParts(n tree.Node) bool {
	switch n.Kind() {
	case tree.Dict:
		return n.Len() > 0
	case tree.Object:
		return len(tree.Unwrap(n).Args) == 0 && (tree.IsMapping(n) || tree.Unwrap(n).State.Kind() == tree.Dict)
	case tree.List, tree.Tuple:
		return n.At(0).Kind() == tree.Dict || n.At(0).Kind() == tree.Tensor
	default:
		return false
	}
}
