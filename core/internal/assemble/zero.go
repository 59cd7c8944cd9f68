package assemble

import (
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/format/pickle"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// This file gathers what DeepSpeed saves in stages 1 to 3 of ZeRO. Each rank holds a stretch of
// the float32 weights and of their moments, flattened, and the model's file lists the names and shapes.

// ZeROFormat starts the format of a gathered part.
const ZeROFormat = "DeepSpeed ZeRO"

// The names of the gathered parts. Stages 1 and 2 have one file of the model, which keeps its own.
const (
	ModelPart         = "*_model_states.pt"
	ZeROOptimizerPart = "*_optim_states.pt"
)

// The keys that a gathered optimizer has beside those of a state dict.
const (
	// ZeROMasterKey holds the model's state dict with the float32 weights.
	ZeROMasterKey = "master_weights"
	// UnplacedKey holds the state that cannot be dealt out to parameters, by rank and group.
	UnplacedKey = "unplaced"
)

// gatherZeRO replaces the files of a DeepSpeed save by two parts. The model's is the first rank's file, with the
// weights under "module". The optimizer's is a state dict that is keyed by the parameters' names.
// A file that is there alone stays as it is, so that it can be looked into.
func gatherZeRO(ctx context.Context, f *Folder) {
	members := lists.Where(f.Parts, func(p *Part) bool { return IsZeROModel(p.Name) || IsZeROOptimizer(p.Name) })
	if len(members) < 2 {
		return
	}
	r := newZeRORun(members)
	model, optimizer := joinZeROFiles(ModelPart, r.models), joinZeROFiles(ZeROOptimizerPart, r.optimizers)
	if len(r.models) == 1 {
		model.Name = r.models[0].Name
	}
	format, module := ZeROFormat, tree.Of(nil)
	var state tree.Node
	err := refuseParallelism(members)
	hasCopy := err == nil && r.stage < 3 // Stage 3 has placeholders in place of a copy of the weights.
	if err == nil {
		format += fmt.Sprintf("-%d", r.stage)
		module, state, err = r.gather(ctx)
	}
	if !hasCopy {
		model.fail(err)
	} else if len(r.models) > 0 {
		module = r.models[0].Root.Get("module")
	}
	// The weights of stage 3 lie in the optimizer's files, so the limit on a tree's size goes by all of them.
	size := model.Size() + optimizer.Size()
	model.setRootWithin(withModule(r.models, module), size)
	optimizer.setRootWithin(state, size)
	optimizer.fail(err)
	model.Format, optimizer.Format = format, format
	if !hasCopy {
		model.Faults = append(model.Faults, r.faults...)
	}
	optimizer.Faults, optimizer.noticed = append(optimizer.Faults, r.faults...), &r.noticed
	halves := lists.Where([]*Part{model, optimizer}, func(p *Part) bool { return len(p.Files) > 0 })
	halves[0].Findings = append(halves[0].Findings, r.findings...)
	f.replace(members, halves...)
}

func joinZeROFiles(name string, files []zeroRankFile) *Part {
	whole := &Part{Name: name}
	for _, file := range files {
		whole.include(file.Part)
	}
	whole.Globals = pickle.Merge(whole.Globals)
	return whole
}

// bookkeeping is of use only for gathering. The fragments would pass for a second model.
var bookkeeping = []string{"param_shapes", "frozen_param_shapes", "frozen_param_fragments"}

// withModule returns the first file that has the counters, with other weights.
func withModule(models []zeroRankFile, module tree.Node) tree.Node {
	first := slices.IndexFunc(models, func(file zeroRankFile) bool { return file.Root.Get("module").Exists() })
	if first < 0 {
		return tree.Node{}
	}
	root := tree.NewDict()
	for item := range tree.Items(models[first].Root) {
		if !slices.Contains(bookkeeping, item.Key.String()) {
			root.PutItem(item)
		}
	}
	root.Put("module", module)
	return tree.Of(root)
}

// A zeroRun is the files of one save, each list in the order of the ranks.
type zeroRun struct {
	stage              int64
	models, optimizers []zeroRankFile
	groups             []zeroGroup
	findings, faults   []diag.Diagnostic
	noticed            readingLog
}

// gather reads headers, step counters and a few weights of each rank. Beside an error the weights are None.
func (r *zeroRun) gather(ctx context.Context) (weights, optimizer tree.Node, err error) {
	if err = r.checkRanks(); err == nil {
		r.groups, err = r.readGroups()
	}
	if err == nil {
		weights, err = r.weights()
	}
	if err == nil {
		optimizer, err = r.optimizer(ctx, weights)
	}
	if err != nil {
		return tree.Of(nil), tree.Node{}, err
	}
	r.noteRepeatedStretches()
	r.sampleAgainstCopy(ctx)
	return weights, optimizer, nil
}

// stageOf goes by the files' names and structure, since DeepSpeed's optimizer for bfloat16 records no stage.
func stageOf(models, optimizers []zeroRankFile) int64 {
	if len(models) > 0 && models[0].ranked || len(optimizers) > 0 && optimizers[0].partition().Get(flatKeys[3]).Exists() {
		return 3
	}
	for _, file := range models {
		if stage, _ := file.Root.Get("ds_config", "zero_optimization", "stage").Int(); stage == 2 {
			return 2
		}
	}
	return 1
}

func notUnderstood(format string, args ...any) error {
	return diag.Errorf("unsupported-zero", "Give the files of one save, as DeepSpeed wrote them. Or run the zero_to_fp32.py beside them.",
		"the ZeRO partitions were not read, because "+format, args...)
}
