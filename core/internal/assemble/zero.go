package assemble

import (
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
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

// A ZeROFile is one that [IsModel] or [IsOptimizer] accepts. Without a root, Err says why.
type ZeROFile struct {
	Name string
	Root tree.Node
	Err  error
}

// A ZeROHalf is the model's files or the optimizer's, as one tree.
type ZeROHalf struct {
	Root tree.Node
	Err  error
}

// A ZeROSave is what one call of save_checkpoint wrote. The model is the first rank's file, with the weights
// under "module". The optimizer is a state dict that is keyed by the parameters' names.
type ZeROSave struct {
	Format           string
	Model, Optimizer ZeROHalf
	Findings         []diag.Diagnostic
}

// gatherZeROSave reads headers and step counters only.
func gatherZeROSave(ctx context.Context, files []ZeROFile) ZeROSave {
	models, optimizers := sortFiles(files)
	save := ZeROSave{Format: ZeROFormat}
	if len(models) > 0 {
		save.Model = ZeROHalf{models[0].Root, models[0].Err}
	}
	if err := refuseParallelism(files); err != nil {
		save.Model, save.Optimizer.Err = ZeROHalf{withModule(models, tree.Of(nil)), err}, err
		return save
	}
	r := &run{models: models, optimizers: optimizers, stage: stageOf(models, optimizers)}
	save.Format += fmt.Sprintf("-%d", r.stage)
	var module tree.Node
	module, save.Optimizer.Root, save.Optimizer.Err = r.gather(ctx)
	save.Findings = r.findings
	switch {
	case save.Optimizer.Err == nil && r.stage == 3:
		save.Model.Root = withModule(models, module)
	case save.Optimizer.Err == nil:
		save.Model.Root = withModule(models, save.Model.Root.Get("module"))
	case r.stage == 3: // Its files hold placeholders where the others have a copy of the weights.
		save.Model = ZeROHalf{withModule(models, tree.Of(nil)), save.Optimizer.Err}
	}
	return save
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

// A run is the files of one save, each list in the order of the ranks.
type run struct {
	stage              int64
	models, optimizers []zeroRankFile
	groups             []zeroGroup
	findings           []diag.Diagnostic
}

func (r *run) gather(ctx context.Context) (weights, optimizer tree.Node, err error) {
	if err := r.checkRanks(); err != nil {
		return weights, optimizer, err
	}
	if r.groups, err = r.readGroups(); err != nil {
		return weights, optimizer, err
	}
	if weights, err = r.weights(); err != nil {
		return weights, optimizer, err
	}
	optimizer, err = r.optimizer(ctx, weights)
	return weights, optimizer, err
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
