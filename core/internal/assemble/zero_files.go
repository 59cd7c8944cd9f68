package assemble

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
)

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

func (f zeroRankFile) partition() tree.Node { return f.Root.Get("optimizer_state_dict") }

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

const mostRanks = 1 << 16

// ranks returns how many there were, by the optimizer's record or else the model's.
func (r *zeroRun) ranks() (int, error) {
	recorded := r.models[0].Root.Get("dp_world_size")
	if len(r.optimizers) > 0 && r.optimizers[0].Err == nil {
		recorded = r.optimizers[0].partition().Get("partition_count")
	}
	if recorded.Kind() == tree.List { // It has one count for each group, and they differ only for experts.
		recorded = recorded.At(0)
	}
	if count, ok := recorded.Int(); ok && count >= 1 && count <= mostRanks {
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

// noteRepeatedStretches notices one rank's file under two names where the archives do not record their names.
func (r *zeroRun) noteRepeatedStretches() {
	seen := map[string]string{}
	for rank, file := range r.optimizers {
		var sums []uint32
		for _, g := range r.groups {
			if stretch := g.master[rank]; stretch.Elements() > 0 {
				sums = append(sums, stretch.Checksum())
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
