package train

import (
	"slices"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// nanochatLeads are the only parameters of the first two groups. They have one shape, so nothing else tells them apart.
var nanochatLeads = []string{"lm_head.weight", "transformer.wte.weight"}

// rankStates are the states of nanochat's optimizer on each rank, by the parameters' ids.
type rankStates []map[string]tree.Node

func statesByID(optimizer tree.Node) map[string]tree.Node {
	states := map[string]tree.Node{}
	for id, state := range optimizer.Get("state").Children() {
		states[id.String()] = state
	}
	return states
}

// join returns a state dict in which each parameter has its own, whole state.
func (ranks rankStates) join(paramGroups tree.Node, weights []tensor.Named) tree.Node {
	cut := map[string]bool{} // AdamW cuts the large parameters by rows, and keeps the small ones whole on every rank.
	for _, t := range weights {
		cut[t.Shape().String()] = t.Elements() >= 1024
	}
	states, groups := tree.NewDict(), &tree.Container{Kind: tree.List}
	budget := len(weights) // A small file can name one long list many times.
	for _, group := range paramGroups.Children() {
		ids, named := group.Get("params"), tree.Copy(group)
		if at := len(groups.Items); at < len(nanochatLeads) && ids.Len() == 1 {
			named.Put("param_names", tree.Sequence(tree.List, tree.Of(nanochatLeads[at])))
		}
		groups.Append(tree.Of(named))
		budget -= ids.Len() + 1
		if budget < -len(weights) {
			break
		}
		for i := range ids.Len() {
			state := ranks.joinRows(ids.At(i).String(), cut)
			if group.Get("kind") == tree.Of("muon") {
				state = ranks.unstack(ids, i)
			}
			if len(state.Items) > 0 {
				states.Put(ids.At(i), state)
			}
		}
	}
	return dict("state", states, "param_groups", groups)
}

// unstack takes one parameter's state out of Muon's. That stacks a group's under its
// first parameter, and deals the stack out over the ranks in equal chunks.
func (ranks rankStates) unstack(ids tree.Node, index int) *tree.Container {
	chunk := (ids.Len() + len(ranks) - 1) / len(ranks)
	state := tree.NewDict()
	for _, key := range []string{"momentum_buffer", "second_momentum_buffer"} {
		stack := ranks[index/chunk][ids.At(0).String()].Get(key).Tensor()
		if stack == nil || len(stack.Shape()) == 0 {
			continue
		}
		shape := stack.Shape()[1:]
		state.Put(key, stack.Span(int64(index%chunk)*shape.Elements(), shape.Elements()).Reinterpret(stack.DType(), shape))
	}
	return state
}

func (ranks rankStates) joinRows(id string, cut map[string]bool) *tree.Container {
	state := tree.Copy(ranks[0][id])
	for _, key := range []string{"exp_avg", "exp_avg_sq"} {
		first := ranks[0][id].Get(key).Tensor()
		if first == nil || len(first.Shape()) == 0 || len(ranks) == 1 {
			continue
		}
		whole := slices.Clone(first.Shape())
		whole[0] *= int64(len(ranks))
		if !cut[whole.String()] {
			continue
		}
		var pieces []tensor.Piece
		for rank, states := range ranks {
			if t := states[id].Get(key).Tensor(); t != nil {
				offset := make([]int64, len(whole))
				offset[0] = int64(rank) * first.Shape()[0]
				pieces = append(pieces, tensor.Piece{Offset: offset, Tensor: t})
			}
		}
		state.Put(key, tensor.Gather(first.DType(), whole, pieces))
	}
	return state
}
