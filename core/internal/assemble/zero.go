package assemble

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// This file gathers what DeepSpeed saves in stages 1 to 3 of ZeRO. Each rank holds a partition of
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
	// unplacedKey holds the state that cannot be dealt out to parameters, by rank and group.
	unplacedKey = "unplaced"
)

// gatherZeRO replaces the files of a DeepSpeed save by two parts. The model's is the first rank's file, with the
// weights under "module". The optimizer's is a state dict that is keyed by the parameters' names.
// A file that is there alone stays as it is, so that it can be looked into.
func gatherZeRO(ctx context.Context, f *Folder) {
	r := &zeroRun{
		models:     dataRank.sorted(lists.Where(f.Parts, func(p *Part) bool { return IsZeROModel(p.Name) })),
		optimizers: dataRank.sorted(lists.Where(f.Parts, func(p *Part) bool { return IsZeROOptimizer(p.Name) })),
	}
	members := slices.Concat(r.models, r.optimizers)
	if len(members) < 2 {
		return
	}
	r.stage = r.findStage()
	model, optimizer := combine(ModelPart, r.models), combine(ZeROOptimizerPart, r.optimizers)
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
		model.Faults = append(model.Faults, r.faults...)
	} else if len(r.models) > 0 {
		module = r.models[0].Root.Get("module")
	}
	// The weights of stage 3 lie in the optimizer's files, so the limit on a tree's size goes by all of them.
	size := model.Size() + optimizer.Size()
	model.setRootWithin(withModule(r.models, module), size)
	optimizer.setRootWithin(state, size)
	optimizer.fail(err)
	model.Format, optimizer.Format = format, format
	model.Findings = append(model.Findings, r.findings...)
	optimizer.Faults = append(optimizer.Faults, r.faults...)
	optimizer.noticed = &r.noticed
	f.replace(members, lists.Where([]*Part{model, optimizer}, func(p *Part) bool { return len(p.Files) > 0 })...)
}

// bookkeeping is of use only for gathering. The fragments would pass for a second model.
var bookkeeping = []string{"param_shapes", "frozen_param_shapes", "frozen_param_fragments"}

// withModule returns the first file that has the counters, with other weights.
func withModule(models []*Part, module tree.Node) tree.Node {
	first := slices.IndexFunc(models, func(file *Part) bool { return file.Root.Get("module").Exists() })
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
	stage              int
	models, optimizers []*Part
	groups             []*zeroGroup
	findings, faults   []diag.Diagnostic
	noticed            readingLog
}

// gather reads headers, step counters and a few weights of each rank. Beside an error the weights are None.
func (r *zeroRun) gather(ctx context.Context) (weights, optimizer tree.Node, err error) {
	if err = r.checkRanks(ctx); err == nil {
		err = r.readGroups()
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
	if same := twins(r.optimizers, r.checksums); same != nil {
		r.faults = append(r.faults, diag.Faultf("repeated-rank", "Get each rank's own file.",
			"%s and %s hold the same share of the weights, as one rank's file under two names does.", same[0].Name, same[1].Name))
	}
	if i := slices.IndexFunc(r.optimizers, func(file *Part) bool { return r.disagreesWithCopy(ctx, dataRank.of(file)) }); i >= 0 {
		r.faults = append(r.faults, diag.Faultf("mixed-ranks",
			"Give the files of one save, under the names that they were saved with. Or take the copy under module.",
			"Its float32 weights do not round to the model's own copy, so it is the file of another rank or another save.").At(r.optimizers[i].Name))
	}
	return weights, optimizer, nil
}

// findStage goes by the files' names and structure, since DeepSpeed's optimizer for bfloat16 records no stage.
func (r *zeroRun) findStage() int {
	if len(r.models) > 0 && dataRank.MatchString(r.models[0].Name) || len(r.optimizers) > 0 && zeroState(r.optimizers[0], flatKeys[3]).Exists() {
		return 3
	}
	if slices.ContainsFunc(r.models, func(file *Part) bool { return file.Root.Get("ds_config", "zero_optimization", "stage") == tree.Of(2) }) {
		return 2
	}
	return 1
}

func zeroState(file *Part, key string) tree.Node { return file.Root.Get("optimizer_state_dict", key) }

func notUnderstood(format string, args ...any) error {
	return diag.Errorf("unsupported-zero", "Give the files of one save, as DeepSpeed wrote them. Or run the zero_to_fp32.py beside them.",
		"the ZeRO partitions were not read, because "+format, args...)
}

// The names say which rank wrote a file. A browser may have numbered a download.
var (
	modelName     = regexp.MustCompile(`(mp_rank_\d+_|^layer_\d+(-model_\d+)?-)model_states( ?\(\d+\))?\.pt$`)
	optimizerName = regexp.MustCompile(`(zero_pp|^expp)_rank_\d+_mp_rank_\d+_?optim_states( ?\(\d+\))?\.pt$`)
	dataRank      = rankNumber{regexp.MustCompile(`zero_pp_rank_(\d+)`)} // which a model's name has only in stage 3
	modelRank     = regexp.MustCompile(`mp_rank_0*[1-9]`)
)

// IsZeROModel reports whether DeepSpeed gives this name to a file of weights.
func IsZeROModel(name string) bool { return modelName.MatchString(name) }

// IsZeROOptimizer reports whether DeepSpeed gives this name to a rank's optimizer state.
func IsZeROOptimizer(name string) bool { return optimizerName.MatchString(name) }

// IsZeROPartition reports whether root is the top of one rank's optimizer file.
func IsZeROPartition(root tree.Node) bool {
	return root.Get("optimizer_state_dict", "partition_count").Exists()
}

// parallelisms cut the model itself, in ways that only its code knows.
var parallelisms = []struct {
	name  string
	shows func(*Part) bool
}{
	{"expert", func(f *Part) bool {
		return strings.Contains(f.Name, "expert_") || strings.HasPrefix(f.Name, "expp_") || f.Root.Get("num_experts").Kind() == tree.List ||
			f.Root.Get("ds_autoep_layers").Len() > 0 || zeroState(f, "ds_zero_partition_groups").IsSet()
	}},
	{"pipeline", func(f *Part) bool {
		return strings.HasPrefix(f.Name, "layer_") || f.Root.Get("module").Kind() == tree.None ||
			several(f.Root.Get("checkpoint_parallel_dimensions", "pp_degree"))
	}},
	{"tensor", func(f *Part) bool {
		return modelRank.MatchString(f.Name) || several(f.Root.Get("mp_world_size")) ||
			several(f.Root.Get("checkpoint_parallel_dimensions", "tp_degree"))
	}},
}

func several(n tree.Node) bool {
	count, _ := n.Int()
	return count > 1
}

func refuseParallelism(files []*Part) error {
	for _, kind := range parallelisms {
		if slices.ContainsFunc(files, kind.shows) {
			return diag.Errorf("model-parallel", "Merge the files with DeepSpeed's ds_to_universal.py, or with the tools of the trainer.",
				"this DeepSpeed run used %s parallelism, whose pieces are not read: only data parallelism is", kind.name)
		}
	}
	return nil
}

const fixMissing = "Give the whole folder. With several nodes, each may have written its ranks' files to a disk of its own."

// checkRanks makes sure that each list has every rank once, and that all files are readable and of one save.
func (r *zeroRun) checkRanks(ctx context.Context) error {
	all := slices.Concat(r.models, r.optimizers)
	if i := slices.IndexFunc(all, func(file *Part) bool { return file.Err != nil }); i >= 0 {
		return all[i].Err
	}
	if len(r.models) == 0 {
		return diag.Errorf("missing-rank", fixMissing,
			"the model's file (%s) is missing, and only it has the names and shapes", r.modelFile(0))
	}
	recorded, prefix := r.models[0].Root.Get("dp_world_size"), "*"
	if len(r.optimizers) > 0 {
		recorded = zeroState(r.optimizers[0], "partition_count")
		prefix, _, _ = strings.Cut(r.optimizers[0].Name, "zero_pp_rank_")
	}
	if recorded.Kind() == tree.List { // It has one count for each group, and they differ only for experts.
		recorded = recorded.At(0)
	}
	ranks, _ := recorded.Int()
	if ranks < 1 || ranks > maxRanks {
		return notUnderstood("the number of ranks is given as %s", tree.Repr(recorded, 40))
	}
	models := int(ranks)
	if r.stage < 3 {
		models = 1
	}
	optimizerFile := func(rank int) string {
		return fmt.Sprintf("%szero_pp_rank_%d_mp_rank_00_optim_states.pt", prefix, rank)
	}
	return cmp.Or(
		checkEachOnce(r.optimizers, int(ranks), optimizerFile),
		checkEachOnce(r.models, models, r.modelFile),
		dataRank.checkSaved(all),
		checkSteps(ctx, r.models, func(rank int) tree.Node { return r.models[rank].Root.Get("global_steps") }),
	)
}

func (r *zeroRun) modelFile(rank int) string {
	if r.stage < 3 {
		return "mp_rank_00_model_states.pt"
	}
	return fmt.Sprintf("zero_pp_rank_%d_mp_rank_00_model_states.pt", rank)
}

func checkEachOnce(files []*Part, ranks int, nameOf func(rank int) string) error {
	const fixSurplus = "Keep the files of one save only. DeepSpeed leaves older ones in place when it saves under the same tag."
	switch twice, surplus, missing := dataRank.callRoll(files, ranks); {
	case twice != nil:
		return diag.Errorf("repeated-rank", fixSurplus, "%s and %s are both from rank %d", twice[0].Name, twice[1].Name, dataRank.of(twice[0]))
	case surplus != nil:
		return diag.Errorf("mixed-saves", fixSurplus, "the run had %s, and %s is from none of them", human.Count(ranks, "rank"), surplus[0].Name)
	case missing != nil:
		names := mapped(missing, func(rank int) string { return fmt.Sprintf("rank %d (%s)", rank, nameOf(rank)) })
		return diag.Errorf("missing-rank", fixMissing, "the run had %s, and there is no file of %s", human.Count(ranks, "rank"), human.List(names, 3))
	}
	return nil
}

// checkSteps holds the ranks' counters against each other, which is all that tells two saves of one run apart.
func checkSteps(ctx context.Context, files []*Part, stepOf func(rank int) tree.Node) error {
	steps := make([]string, len(files))
	for rank, file := range files {
		steps[rank] = stepOf(rank).String()
		if t := stepOf(rank).Tensor(); t != nil && t.Elements() == 1 {
			value, err := t.Item(ctx)
			if err != nil {
				return fmt.Errorf("%s: %w", file.Name, err)
			}
			steps[rank] = strconv.FormatFloat(value, 'f', -1, 64)
		}
		if steps[rank] != steps[0] {
			return mixedSaves(files[0].Name, steps[0], file.Name, steps[rank])
		}
	}
	return nil
}

func mixedSaves(first, firstStep, other, otherStep string) error {
	return diag.Errorf("mixed-saves", "Give the files of one save.",
		"the files are from different saves: %s is at step %s and %s at step %s",
		first, human.Clip(firstStep, 40), other, human.Clip(otherStep, 40))
}

// checksums is equal for one rank's file under two names, which it shows where the archives do not record their names.
func (r *zeroRun) checksums(file *Part) any {
	var sums []uint32
	for _, partition := range zeroState(file, flatKeys[r.stage]).Children() {
		if t := partition.Tensor(); t != nil && t.Elements() > 0 {
			sums = append(sums, t.Checksum())
		}
	}
	if len(sums) == 0 || slices.Contains(sums, 0) {
		return file
	}
	return fmt.Sprint(sums)
}
