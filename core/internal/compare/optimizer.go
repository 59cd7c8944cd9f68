package compare

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// optimizerTensors returns the tensors that lie in a side's optimizers, and nowhere
// else: a pickled optimizer refers to the weights themselves.
func optimizerTensors(c *checkpoint.Checkpoint, optimizers []tree.Node) map[*tensor.Tensor]bool {
	inside := map[*tensor.Tensor]bool{}
	leaves, _ := tree.Leaves(tree.Sequence(tree.List, optimizers...)) // Opening has checked the limits.
	for _, leaf := range leaves {
		inside[leaf.Tensor] = true
	}
	if len(inside) == 0 {
		return inside
	}
	for _, p := range c.Parts {
		leaves, _ := tree.Leaves(p.Root)
		for _, leaf := range leaves {
			if !leaf.Optimizer {
				delete(inside, leaf.Tensor)
			}
		}
	}
	return inside
}

// outsideOptimizers returns those of the tensors that are no optimizer's.
func (s *side) outsideOptimizers(tensors []tensor.Named) []tensor.Named {
	return slices.DeleteFunc(slices.Clone(tensors), func(t tensor.Named) bool { return s.inOptimizer[t.Tensor] })
}

// compareOptimizers matches optimizers by their order, whatever file or key holds them.
func (c *comparison) compareOptimizers() {
	for n := range max(len(c.sides[0].optimizers), len(c.sides[1].optimizers)) {
		title, suffix := "optimizer", ""
		if n > 0 {
			title, suffix = fmt.Sprint("optimizer ", n+1), fmt.Sprintf(" (optimizer %d)", n+1)
		}
		roots := c.relabel(n)
		c.differ.children(title, roots[0], roots[1], 0)
		var tensors [2][]tensor.Named
		for i, root := range roots {
			leaves, _ := tree.Leaves(root)
			for _, leaf := range leaves {
				if !isNumber(leaf.Tensor) {
					tensors[i] = append(tensors[i], leaf.Named)
				}
			}
		}
		for _, p := range match(kindOther, tensors) {
			rest, isState := strings.CutPrefix(p.name, "state.")
			if dot := strings.LastIndexByte(rest, '.'); isState && dot >= 0 && rest[dot+1:] != kindWeights {
				p.name, p.kind = rest[:dot]+suffix, rest[dot+1:]
			} else {
				p.name = title + "." + p.name
			}
			c.pairs = append(c.pairs, p)
		}
	}
}

// relabel returns each side's nth optimizer with its parameters under common labels.
// They are matched by name if both sides record names, and otherwise by position.
func (c *comparison) relabel(n int) (roots [2]tree.Node) {
	var params [2][]train.Param
	regular := true
	for i, s := range c.sides {
		if n >= len(s.optimizers) {
			continue
		}
		roots[i] = s.optimizers[n]
		var err error
		params[i], err = train.Params(train.Saved{Nodes: roots[i : i+1]})
		// A pickled optimizer keys its state by tensors, which have no spelling that tells them apart.
		withState := lists.Where(params[i], func(p train.Param) bool { return p.State.Exists() })
		regular = regular && err == nil && roots[i].Kind() == tree.Dict && len(withState) == roots[i].Get("state").Len()
	}
	if !regular {
		return roots
	}
	if slices.ContainsFunc(slices.Concat(params[0], params[1]), func(p train.Param) bool { return p.Name == "" }) {
		c.nameByPosition(params)
	}
	for i, root := range roots {
		if root.Exists() {
			roots[i] = withLabels(root, params[i])
		}
	}
	return roots
}

// nameByPosition gives the parameters of one id the same name, from whichever side knows it.
func (c *comparison) nameByPosition(params [2][]train.Param) {
	names, taken := map[int64]string{}, map[string]bool{}
	learn := func(params []train.Param) (learnt bool) {
		for _, p := range params {
			if p.Name != "" && names[p.ID] == "" && !taken[p.Name] {
				names[p.ID], taken[p.Name], learnt = p.Name, true, true
			}
		}
		return learnt
	}
	learn(slices.Concat(params[0], params[1]))
	for i, s := range c.sides {
		train.InferNames(s.Checkpoint, params[i])
		if learn(params[i]) {
			c.findings = append(c.findings, diag.Diagnostic{
				Severity: diag.Info, Code: "names-inferred", Basis: diag.Heuristic,
				Message: "Optimizer state is matched by parameter id. The names shown are inferred from the order and shapes of the weights.",
			})
		}
	}
	for _, list := range params {
		for i, p := range list {
			list[i].Name = cmp.Or(names[p.ID], "parameter "+strconv.FormatInt(p.ID, 10))
		}
	}
}

// withLabels rebuilds an optimizer's state dict with names in place of ids.
func withLabels(root tree.Node, params []train.Param) tree.Node {
	state, members := tree.NewDict(), map[int][]tree.Node{}
	for _, p := range params {
		members[p.Group] = append(members[p.Group], tree.Of(p.Name))
		if p.State.Exists() {
			// Appending keeps both, if a file gives two parameters one name.
			state.Items = append(state.Items, tree.Item{Key: tree.Of(p.Name), Value: p.State})
		}
	}
	var groups []tree.Node
	for _, group := range root.Get("param_groups").Children() {
		labelled := tree.NewDict()
		for key, value := range group.Children() {
			if key.String() != "param_names" {
				labelled.Put(key, value)
			}
		}
		labelled.Put("params", tree.Sequence(tree.List, members[len(groups)]...))
		groups = append(groups, tree.Of(labelled))
	}
	whole := tree.Copy(root)
	whole.Put("state", state)
	whole.Put("param_groups", tree.Sequence(tree.List, groups...))
	return tree.Of(whole)
}
