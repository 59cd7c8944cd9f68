package assemble

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// An inner is what the optimizer that one rank wraps keeps of a group, whose partition it takes for one parameter.
type inner struct {
	state    tree.Node
	settings tree.Node // its entry of param_groups; an elastic checkpoint has none
	step     tree.Node
}

// innersOf returns one for each group, if it understands the rank's optimizer.
func (r *zeroRun) innersOf(file *Part) (inners []inner) {
	add := func(state, settings tree.Node) {
		// Some optimizers keep the count of updates with their settings, and an elastic checkpoint has one for all groups.
		step := cmp.Or(state.Get("step"), settings.Get("step"), zeroState(file, "base_optimizer_state_step"))
		inners = append(inners, inner{state, settings, step})
	}
	switch saved := cmp.Or(zeroState(file, "base_optimizer_state"), zeroState(file, "optimizer_state_dict")); {
	case saved.Kind() == tree.List:
		for _, state := range saved.Children() {
			add(state, tree.Node{})
		}
	case tree.IsOptimizer(saved):
		states := map[string]tree.Node{}
		for id, state := range saved.Get("state").Children() {
			states[id.String()] = state
		}
		for _, settings := range saved.Get("param_groups").Children() {
			for _, id := range settings.Get("params").Children() {
				if len(inners) > len(r.groups) {
					return inners
				}
				add(states[id.String()], settings)
			}
		}
	}
	return inners
}

// optimizer returns a state dict that is keyed by name. If the ranks keep theirs in an
// unknown way, or it was stripped to save space, there are only the master weights.
func (r *zeroRun) optimizer(ctx context.Context, master tree.Node) (tree.Node, error) {
	root, byRank := tree.NewDict(), mapped(r.optimizers, r.innersOf)
	if !slices.ContainsFunc(byRank, func(inners []inner) bool { return len(inners) != len(r.groups) }) {
		if len(r.groups) > 0 {
			if err := checkSteps(ctx, r.optimizers, func(rank int) tree.Node { return byRank[rank][0].step }); err != nil {
				return tree.Node{}, err
			}
		}
		r.putState(root, byRank)
		root.Put("param_groups", r.paramGroups(byRank[0]))
	}
	if scaler := zeroState(r.optimizers[0], "loss_scaler"); scaler.Exists() {
		root.Put("loss_scaler", scaler)
	}
	if r.stage < 3 { // In stage 3 they are the model.
		root.Put(ZeROMasterKey, master)
	}
	return tree.Of(root), nil
}

func (r *zeroRun) putState(root *tree.Container, byRank [][]inner) {
	states, unplaced := tree.NewDict(), tree.NewDict()
	var unplacedKeys []string
	for i, g := range r.groups {
		first := byRank[0][i]
		var placed []string
		partitions := map[string][]*tensor.Tensor{}
		for _, key := range tensorKeys(first.state) {
			partitions[key] = mapped(byRank, func(inners []inner) *tensor.Tensor { return inners[i].state.Get(key).Tensor() })
			if g.misfit(partitions[key]) < 0 {
				placed = append(placed, key)
			} else {
				unplacedKeys = append(unplacedKeys, key)
				unplaced.Put(fmt.Sprintf("%d.%s", i, key), dictOf(partitions[key]))
			}
		}
		for _, p := range g.params {
			own := tree.NewDict()
			if first.step.Exists() {
				own.Put("step", first.step)
			}
			for _, key := range placed {
				own.Put(key, g.gather(p, partitions[key]))
			}
			if len(own.Items) > 0 {
				states.Put(p.name, own)
			}
		}
	}
	root.Put("state", states)
	if len(unplacedKeys) > 0 {
		root.Put(unplacedKey, unplaced)
		slices.Sort(unplacedKeys)
		r.findings = append(r.findings, diag.Infof("state-not-placed", "", "Some of the optimizer's state is not one value for each weight, and is not judged: %s.",
			human.List(slices.Compact(unplacedKeys), 6)).At(r.optimizers[0].Name).By(diag.NotChecked))
	}
}

// tensorKeys lists the tensors of a group's state, but for its counter.
func tensorKeys(state tree.Node) (keys []string) {
	left := 32 // more than any optimizer keeps for a parameter
	for key, value := range state.Children() {
		if left--; left < 0 {
			break
		}
		if value.Tensor() != nil && key.String() != "step" {
			keys = append(keys, key.String())
		}
	}
	return keys
}

// dictOf puts each partition under its rank.
func dictOf(partitions []*tensor.Tensor) *tree.Container {
	ranks := tree.NewDict()
	for rank, t := range partitions {
		if t != nil {
			ranks.Put(rank, t)
		}
	}
	return ranks
}

// paramGroups lists names in place of ids. Stage 3 cuts a large group into several, which become one again.
func (r *zeroRun) paramGroups(inners []inner) tree.Node {
	groups := &tree.Container{Kind: tree.List}
	var names *tree.Container
	for i, g := range r.groups {
		if i == 0 || inners[i].settings != inners[i-1].settings || !inners[i].settings.Exists() {
			names = &tree.Container{Kind: tree.List}
			settings := tree.Copy(inners[i].settings)
			settings.Put("params", names)
			groups.Append(tree.Of(settings))
		}
		for _, p := range g.params {
			names.Append(tree.Of(p.name))
		}
	}
	return tree.Of(groups)
}
