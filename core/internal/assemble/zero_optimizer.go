package assemble

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"
	"strconv"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// An inner is the optimizer that one rank wraps. It takes each group's partition for one parameter.
type inner struct {
	states   []tree.Node // of each group
	settings []tree.Node // the entry of param_groups that each belongs to; an elastic checkpoint has none
	step     tree.Node   // of an elastic checkpoint, whose optimizer counts by group
}

func (r *zeroRun) innerOf(file zeroRankFile) (_ inner, understood bool) {
	partition := file.zeroState()
	saved := cmp.Or(partition.Get("base_optimizer_state"), partition.Get("optimizer_state_dict"))
	in := inner{step: partition.Get("base_optimizer_state_step")}
	switch {
	case saved.Kind() == tree.List:
		for _, state := range saved.Children() {
			in.states, in.settings = append(in.states, state), append(in.settings, tree.Node{})
		}
	case tree.IsOptimizer(saved):
		states := map[string]tree.Node{}
		for id, state := range saved.Get("state").Children() {
			states[id.String()] = state
		}
		for _, settings := range saved.Get("param_groups").Children() {
			for _, id := range settings.Get("params").Children() {
				if len(in.states) > len(r.groups) {
					break
				}
				in.states, in.settings = append(in.states, states[id.String()]), append(in.settings, settings)
			}
		}
	}
	return in, len(in.states) == len(r.groups)
}

// stepOf finds a group's count of updates, which some optimizers keep with their settings.
func (in inner) stepOf(group int) tree.Node {
	return cmp.Or(in.states[group].Get("step"), in.settings[group].Get("step"), in.step)
}

// optimizer returns a state dict that is keyed by name. If the ranks keep theirs in an
// unknown way, or it was stripped to save space, there are only the master weights.
func (r *zeroRun) optimizer(ctx context.Context, master tree.Node) (tree.Node, error) {
	root := tree.NewDict()
	inners := make([]inner, len(r.optimizers))
	understood := true
	for rank, file := range r.optimizers {
		in, ok := r.innerOf(file)
		inners[rank], understood = in, understood && ok
	}
	if understood {
		if err := r.checkSteps(ctx, inners); err != nil {
			return tree.Node{}, err
		}
		r.putState(root, inners)
		root.Put("param_groups", r.paramGroups(inners[0]))
	}
	if scaler := r.optimizers[0].zeroState().Get("loss_scaler"); scaler.Exists() {
		root.Put("loss_scaler", scaler)
	}
	if r.stage < 3 { // In stage 3 they are the model.
		root.Put(ZeROMasterKey, master)
	}
	return tree.Of(root), nil
}

// checkSteps holds the ranks' counters against each other, which is all that tells two saves of one run apart.
func (r *zeroRun) checkSteps(ctx context.Context, inners []inner) error {
	if len(r.groups) == 0 {
		return nil
	}
	steps := make([]string, len(inners))
	for rank, in := range inners {
		step := in.stepOf(0)
		steps[rank] = step.String()
		if t := step.Tensor(); t != nil && t.Elements() == 1 {
			value, err := t.Item(ctx)
			if err != nil {
				return fmt.Errorf("%s: %w", r.optimizers[rank].Name, err)
			}
			steps[rank] = strconv.FormatFloat(value, 'f', -1, 64)
		}
		if steps[rank] != steps[0] {
			return mixedSaves(r.optimizers[0].Name, steps[0], r.optimizers[rank].Name, steps[rank])
		}
	}
	return nil
}

// mostKeys is more than any optimizer keeps for a parameter.
const mostKeys = 32

func (r *zeroRun) putState(root *tree.Container, inners []inner) {
	states, unplaced := tree.NewDict(), tree.NewDict()
	var unplacedKeys []string
	for i, g := range r.groups {
		own := make([]*tree.Container, len(g.params))
		for j := range own {
			own[j] = tree.NewDict()
		}
		if step := inners[0].stepOf(i); step.Exists() {
			for _, state := range own {
				state.Put("step", step)
			}
		}
		for key, partitions := range partitionsOf(inners, i) {
			if g.misfit(partitions) >= 0 {
				unplacedKeys = append(unplacedKeys, key)
				unplaced.Put(fmt.Sprintf("%d.%s", i, key), byRank(partitions))
				continue
			}
			for j, p := range g.params {
				own[j].Put(key, g.gather(p, partitions))
			}
		}
		for j, p := range g.params {
			if len(own[j].Items) > 0 {
				states.Put(p.name, own[j])
			}
		}
	}
	root.Put("state", states)
	if len(unplacedKeys) > 0 {
		root.Put(UnplacedKey, unplaced)
		slices.Sort(unplacedKeys)
		r.findings = append(r.findings, diag.Infof("state-not-placed", "", "Some of the optimizer's state is not one value for each weight, and is not judged: %s.",
			human.List(slices.Compact(unplacedKeys), 6)).At(r.optimizers[0].Name).By(diag.NotChecked))
	}
}

// partitionsOf yields each tensor of a group's state as all ranks hold it.
func partitionsOf(inners []inner, group int) iter.Seq2[string, []*tensor.Tensor] {
	return func(yield func(string, []*tensor.Tensor) bool) {
		seen := 0
		for key, value := range inners[0].states[group].Children() {
			seen++
			if seen > mostKeys {
				return
			}
			if value.Tensor() == nil || key.String() == "step" {
				continue
			}
			partitions := make([]*tensor.Tensor, len(inners))
			for rank, in := range inners {
				partitions[rank] = in.states[group].Get(key.String()).Tensor()
			}
			if !yield(key.String(), partitions) {
				return
			}
		}
	}
}

func byRank(partitions []*tensor.Tensor) *tree.Container {
	ranks := tree.NewDict()
	for rank, t := range partitions {
		if t != nil {
			ranks.Put(rank, t)
		}
	}
	return ranks
}

// paramGroups lists names in place of ids. Stage 3 cuts a large group into several, which become one again.
func (r *zeroRun) paramGroups(in inner) tree.Node {
	groups := &tree.Container{Kind: tree.List}
	var names *tree.Container
	for i, g := range r.groups {
		if i == 0 || in.settings[i] != in.settings[i-1] || !in.settings[i].Exists() {
			names = &tree.Container{Kind: tree.List}
			settings := tree.Copy(in.settings[i])
			settings.Put("params", names)
			groups.Append(tree.Of(settings))
		}
		for _, p := range g.params {
			names.Append(tree.Of(p.name))
		}
	}
	return tree.Of(groups)
}
