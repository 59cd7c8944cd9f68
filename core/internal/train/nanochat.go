package train

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// Nanochat is karpathy/nanochat. One folder holds all its steps: model_STEP.pt, meta_STEP.json and optim_STEP_rankN.pt.
var Nanochat = &Trainer{
	Name:     "nanochat",
	state:    nanochatState,
	Position: nanochatPosition,
	Rate: func(tree.Node, float64) Rate {
		return Rate{Basis: "it follows from the step and the length of the run, which nanochat works out anew"}
	},
	Resumes: "nanochat resumes in full with --resume-from-step, on as many ranks as saved it. " +
		"Its data loader returns to about the same place.",
	NeedsNoScheduler: true,
}

var nanochatFile = regexp.MustCompile(`^(?:model_(\d{6,})|optim_(\d{6,})_rank\d+)\.pt$`)

func nanochatState(c *checkpoint.Checkpoint) *layout {
	if len(c.Parts) == 0 {
		return nil
	}
	match := nanochatFile.FindStringSubmatch(c.Parts[0].Name)
	if match == nil {
		return nil
	}
	step := cmp.Or(match[1], match[2])
	metaFile := "meta_" + step + ".json"
	meta, err := c.JSON(metaFile)
	ranks := lists.Where(c.Parts, func(p *checkpoint.Part) bool {
		own := nanochatFile.FindStringSubmatch(p.Name)
		return own != nil && own[2] == step
	})
	if err == nil && len(ranks) == 0 && !hasKeys(meta, "model_config") { // Other scripts number their models too.
		return nil
	}
	s := &layout{StepKey: "step", Step: meta.Get("step"), Optimizer: new(nanochatOptimizer(c, step, ranks))}
	if meta.Exists() || err != nil {
		s.Progress = Saved{Source: metaFile, Nodes: []tree.Node{meta}, Err: err}
	}
	return s
}

func nanochatPosition(record tree.Node, step *int64) (accumulation, samples Count) {
	accumulation = Count{Basis: "needs the number of processes"}
	tokens, length := Positive(record.Get("total_batch_size")), Positive(record.Get("max_seq_len"))
	if tokens == nil || length == nil {
		return accumulation, Count{Basis: "not recorded"}
	}
	sequences := Product(step, new(*tokens / *length))
	return accumulation, recorded(sequences, "step × total_batch_size ÷ max_seq_len", sampleIsSequence, Unchanged)
}

// nanochatOptimizer gives each parameter its own, whole state.
func nanochatOptimizer(c *checkpoint.Checkpoint, step string, parts []*checkpoint.Part) Saved {
	if len(parts) == 0 {
		return Saved{}
	}
	first := parts[0]
	for _, p := range parts {
		if p.Err != nil {
			return Saved{Source: p.Name, Err: p.Err}
		}
	}
	if first.Root.Get("param_groups").At(0).Get("kind").Kind() != tree.Text {
		return Saved{
			Source:  first.Name,
			NotRead: "it is not of the one optimizer for AdamW and Muon that nanochat has had since January 2026",
		}
	}
	weights, err := c.Weights("")
	if err != nil {
		return Saved{Source: first.Name, NotRead: "only the model's file can tell how many ranks shared it"}
	}
	count := nanochatRanks(weights.Tensors, first.Root)
	if count == 0 {
		return Saved{Source: first.Name, NotRead: "its first parameter is no share of the model's lm_head.weight"}
	}
	var ranks rankStates
	for rank := range max(count, len(parts)) {
		name := fmt.Sprintf("optim_%s_rank%d.pt", step, rank)
		p := c.Part(name)
		if p == nil || rank >= count {
			return Saved{Source: first.Name, Err: diag.Errorf("missing-rank",
				"Give the files of all ranks of one run. Each node writes its own.",
				"the optimizer was shared by %s, and %s is missing or from another run", human.Count(count, "rank"), name)}
		}
		ranks = append(ranks, statesByID(p.Root))
	}
	return savedAt(first, "", ranks.join(first.Root.Get("param_groups"), weights.Tensors))
}

// nanochatRanks counts the ranks by the share that one has of the first parameter. It is 0 if that does not fit.
func nanochatRanks(weights []tensor.Named, optimizer tree.Node) int {
	head := slices.IndexFunc(weights, func(t tensor.Named) bool { return t.Name == nanochatLeads[0] })
	share := statesByID(optimizer)["0"].Get("exp_avg").Tensor()
	if head < 0 || share == nil || share.Elements() == 0 || weights[head].Elements()%share.Elements() != 0 {
		return 0
	}
	return int(min(weights[head].Elements()/share.Elements(), 1<<16))
}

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
			named.Put("param_names", hf.List(nanochatLeads[at]))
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
	return hf.Dict("state", states, "param_groups", groups)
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
