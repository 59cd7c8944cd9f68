// Package zero gathers what DeepSpeed saves in stages 1 to 3 of ZeRO. Each rank holds a stretch of
// the float32 weights and of their moments, flattened, and the model's file lists the names and shapes.
package zero

import (
	"context"
	"fmt"
	"slices"

	"depickle/core/finding"
	"depickle/core/internal/tree"
)

// Format starts the format of a gathered part.
const Format = "DeepSpeed ZeRO"

// The names of the gathered parts. Stages 1 and 2 have one file of the model, which keeps its own.
const (
	ModelPart     = "*_model_states.pt"
	OptimizerPart = "*_optim_states.pt"
)

// The keys that a gathered optimizer has beside those of a state dict.
const (
	// MasterKey holds the model's state dict with the float32 weights.
	MasterKey = "master_weights"
	// UnplacedKey holds the state that cannot be dealt out to parameters, by rank and group.
	UnplacedKey = "unplaced"
)

// A File is one that [IsModel] or [IsOptimizer] accepts. Without a root, Err says why.
type File struct {
	Name string
	Root tree.Node
	Err  error
}

// A Half is the model's files or the optimizer's, as one tree.
type Half struct {
	Root tree.Node
	Err  error
}

// A Save is what one call of save_checkpoint wrote. The model is the first rank's file, with the weights
// under "module". The optimizer is a state dict that is keyed by the parameters' names.
type Save struct {
	Format           string
	Model, Optimizer Half
	Findings         []finding.Finding
}

// Gather reads headers and step counters only.
func Gather(ctx context.Context, files []File) Save {
	models, optimizers := sortFiles(files)
	save := Save{Format: Format}
	if len(models) > 0 {
		save.Model = Half{models[0].Root, models[0].Err}
	}
	if err := refuseParallelism(files); err != nil {
		save.Model, save.Optimizer.Err = Half{withModule(models, tree.Of(nil)), err}, err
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
		save.Model = Half{withModule(models, tree.Of(nil)), save.Optimizer.Err}
	}
	return save
}

// bookkeeping is of use only for gathering. The fragments would pass for a second model.
var bookkeeping = []string{"param_shapes", "frozen_param_shapes", "frozen_param_fragments"}

// withModule returns the first file that has the counters, with other weights.
func withModule(models []rankFile, module tree.Node) tree.Node {
	first := slices.IndexFunc(models, func(file rankFile) bool { return file.Root.Get("module").Exists() })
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
	models, optimizers []rankFile
	groups             []group
	findings           []finding.Finding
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
func stageOf(models, optimizers []rankFile) int64 {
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
	return finding.Problemf("unsupported-zero", "Give the files of one save, as DeepSpeed wrote them. Or run the zero_to_fp32.py beside them.",
		"the ZeRO partitions were not read, because "+format, args...)
}
