package train

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"depickle/core/checkpoint"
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

func nanochatState(c *checkpoint.Checkpoint) *State {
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
	s := &State{StepKey: "step", Step: meta.Get("step"), Optimizer: new(nanochatOptimizer(c, step, ranks))}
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
