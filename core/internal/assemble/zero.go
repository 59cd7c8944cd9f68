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
	var members []*Part
	for _, file := range files {
		members = append(members, file.Part)
	}
	return combine(name, members)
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
	r.noteRepeatedPartitions()
	r.sampleAgainstCopy(ctx)
	return weights, optimizer, nil
}

// stageOf goes by the files' names and structure, since DeepSpeed's optimizer for bfloat16 records no stage.
func stageOf(models, optimizers []zeroRankFile) int64 {
	if len(models) > 0 && models[0].ranked || len(optimizers) > 0 && optimizers[0].zeroState().Get(flatKeys[3]).Exists() {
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

// The names say which rank wrote a file. A browser may have numbered a download.
var (
	modelName     = regexp.MustCompile(`(mp_rank_\d+_|^layer_\d+(-model_\d+)?-)model_states( ?\(\d+\))?\.pt$`)
	optimizerName = regexp.MustCompile(`(zero_pp|^expp)_rank_\d+_mp_rank_\d+_?optim_states( ?\(\d+\))?\.pt$`)
	dataRank      = regexp.MustCompile(`zero_pp_rank_(\d+)`)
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

type zeroRankFile struct {
	*Part
	rank   int
	ranked bool // the name has a rank, which a model's has only in stage 3
}

func (f zeroRankFile) zeroState() tree.Node { return f.Root.Get("optimizer_state_dict") }

func newZeRORun(files []*Part) *zeroRun {
	r := new(zeroRun)
	for _, p := range files {
		f := zeroRankFile{Part: p}
		if match := dataRank.FindStringSubmatch(p.Name); match != nil {
			f.rank, _ = strconv.Atoi(match[1]) // One that overflows is the largest int, and so out of range.
			f.ranked = true
		}
		if IsZeROModel(p.Name) {
			r.models = append(r.models, f)
		} else {
			r.optimizers = append(r.optimizers, f)
		}
	}
	byRank := func(a, b zeroRankFile) int { return cmp.Compare(a.rank, b.rank) }
	slices.SortStableFunc(r.models, byRank)
	slices.SortStableFunc(r.optimizers, byRank)
	r.stage = stageOf(r.models, r.optimizers)
	return r
}

// parallelisms cut the model itself, in ways that only its code knows.
var parallelisms = []struct {
	name  string
	shows func(*Part) bool
}{
	{"expert", func(f *Part) bool {
		return strings.Contains(f.Name, "expert_") || strings.HasPrefix(f.Name, "expp_") || f.Root.Get("num_experts").Kind() == tree.List ||
			f.Root.Get("ds_autoep_layers").Len() > 0 || f.Root.Get("optimizer_state_dict", "ds_zero_partition_groups").IsSet()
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

// ranks returns how many there were, by the optimizer's record or else the model's.
func (r *zeroRun) ranks() (int, error) {
	recorded := r.models[0].Root.Get("dp_world_size")
	if len(r.optimizers) > 0 && r.optimizers[0].Err == nil {
		recorded = r.optimizers[0].zeroState().Get("partition_count")
	}
	if recorded.Kind() == tree.List { // It has one count for each group, and they differ only for experts.
		recorded = recorded.At(0)
	}
	if count, ok := recorded.Int(); ok && count >= 1 && count <= maxRanks {
		return int(count), nil
	}
	return 0, notUnderstood("the number of ranks is given as %s", tree.Repr(recorded, 40))
}

const fixMissing = "Give the whole folder. With several nodes, each may have written its ranks' files to a disk of its own."

// checkRanks makes sure that each list has every rank once, and that all files are readable.
func (r *zeroRun) checkRanks() error {
	for _, file := range slices.Concat(r.models, r.optimizers) {
		if file.Err != nil {
			return file.Err
		}
	}
	if len(r.models) == 0 {
		return diag.Errorf("missing-rank", fixMissing,
			"the model's file (%s) is missing, and only it has the names and shapes", r.modelFile(0))
	}
	ranks, err := r.ranks()
	if err != nil {
		return err
	}
	if err := checkEachOnce(r.optimizers, ranks, r.optimizerFile); err != nil {
		return err
	}
	if r.stage < 3 {
		ranks = 1
	}
	if err := checkEachOnce(r.models, ranks, r.modelFile); err != nil {
		return err
	}
	for _, file := range slices.Concat(r.models, r.optimizers) {
		if err := file.checkSavedRank(dataRank); err != nil {
			return err
		}
	}
	for _, file := range r.models {
		if first, own := r.models[0].Root.Get("global_steps"), file.Root.Get("global_steps"); first.String() != own.String() {
			return mixedSaves(r.models[0].Name, first.String(), file.Name, own.String())
		}
	}
	return nil
}

func (r *zeroRun) modelFile(rank int) string {
	if r.stage < 3 {
		return "mp_rank_00_model_states.pt"
	}
	return fmt.Sprintf("zero_pp_rank_%d_mp_rank_00_model_states.pt", rank)
}

func (r *zeroRun) optimizerFile(rank int) string {
	prefix := "*"
	if len(r.optimizers) > 0 {
		prefix, _, _ = strings.Cut(r.optimizers[0].Name, "zero_pp_rank_")
	}
	return fmt.Sprintf("%szero_pp_rank_%d_mp_rank_00_optim_states.pt", prefix, rank)
}

func checkEachOnce(files []zeroRankFile, ranks int, nameOf func(rank int) string) error {
	const fixSurplus = "Keep the files of one save only. DeepSpeed leaves older ones in place when it saves under the same tag."
	seen := make([]bool, ranks)
	for i, file := range files {
		switch {
		case file.rank >= ranks:
			return diag.Errorf("mixed-saves", fixSurplus, "the run had %s, and %s is from none of them", human.Count(ranks, "rank"), file.Name)
		case seen[file.rank]:
			return diag.Errorf("repeated-rank", fixSurplus, "%s and %s are both from rank %d", files[i-1].Name, file.Name, file.rank)
		}
		seen[file.rank] = true
	}
	var missing []string
	for rank, there := range seen {
		if !there {
			missing = append(missing, fmt.Sprintf("rank %d (%s)", rank, nameOf(rank)))
		}
	}
	if len(missing) > 0 {
		return diag.Errorf("missing-rank", fixMissing, "the run had %s, and there is no file of %s",
			human.Count(ranks, "rank"), human.List(missing, 3))
	}
	return nil
}

func mixedSaves(first, firstStep, other, otherStep string) error {
	return diag.Errorf("mixed-saves", "Give the files of one save.",
		"the files are from different saves: %s is at step %s and %s at step %s",
		first, human.Clip(firstStep, 40), other, human.Clip(otherStep, 40))
}

// noteRepeatedPartitions notices one rank's file under two names where the archives do not record their names.
func (r *zeroRun) noteRepeatedPartitions() {
	seen := map[string]string{}
	for rank, file := range r.optimizers {
		var sums []uint32
		for _, g := range r.groups {
			if partition := g.master[rank]; partition.Elements() > 0 {
				sums = append(sums, partition.Checksum())
			}
		}
		if len(sums) == 0 || slices.Contains(sums, 0) {
			continue
		}
		key := fmt.Sprint(sums)
		if twin, isRepeated := seen[key]; isRepeated {
			r.faults = append(r.faults, diag.Faultf("repeated-rank", "Get each rank's own file.",
				"%s and %s hold the same share of the weights, as one rank's file under two names does.", twin, file.Name))
			break
		}
		seen[key] = file.Name
	}
}
