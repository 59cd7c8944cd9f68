package assemble

import (
	"context"
	"path"
	"regexp"

	"depickle/core/internal/tree"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// parallelRank matches how Megatron, NeMo, fairseq and their kin number the slices of a model, in a file's name or in its folder's.
var parallelRank = regexp.MustCompile(`((?:^|[^a-z])(?:(?:mp|tp|pp|ep)_rank_|model_part-))\d+(?:_\d+)*`)

// withoutParallelRank puts a "*" for those numbers.
func withoutParallelRank(name string) string { return parallelRank.ReplaceAllString(name, "$1*") }

// joinUnplacedSlices makes one part of the slices that only the model's own code can place, lest each pass for a model.
// Its tree has each slice under the name that has its number.
func joinUnplacedSlices(_ context.Context, f *Folder) {
	numbered := lists.Where(f.Parts, func(p *Part) bool {
		return len(p.Files) == 1 && p.HoldsWeights() && !IsZeROModel(p.Name) && parallelRank.MatchString(p.Files[0].Name)
	})
	for _, members := range lists.GroupBy(numbered, func(p *Part) string { return withoutParallelRank(p.Files[0].Name) }) {
		if len(members) < 2 {
			continue
		}
		whole, root := combine(withoutParallelRank(members[0].Name), members), tree.NewDict()
		whole.Format = members[0].Format
		var names []string
		for _, p := range members {
			name := p.Name
			if home := path.Dir(p.Files[0].Name); home != f.Name {
				name = path.Base(home)
			}
			if names = append(names, name); p.Root.Exists() {
				root.Put(name, p.Root)
			}
		}
		whole.setRoot(tree.Of(root))
		whole.fail(diag.Errorf("model-parallel", "Join them with the tools of the trainer that wrote them, such as Megatron's tools/checkpoint/convert.py.",
			"%s are slices of one model, cut by tensor or pipeline parallelism in a way that the files do not record", human.List(names, 4)))
		f.replace(members, whole)
	}
}

var (
	rankPrefix  = regexp.MustCompile(`^shard-\d+-`)
	innerOffset = regexp.MustCompile(`"saved_offsets":\s*\[[0,\s]*[1-9]`)
)

// refuseSlices recognises a safetensors file in which HuggingFaceStorageWriter saved one rank's
// slices as if they were whole tensors. It records no full shapes, so a missing rank could go unseen.
// Only the name gives away the first rank, whose offsets are all zero.
func refuseSlices(name string, metadata map[string]string) error {
	offsets, ok := metadata["DCP_SHARDING_INFO"]
	if !ok || !rankPrefix.MatchString(name) && !innerOffset.MatchString(offsets) {
		return nil
	}
	return diag.Errorf("unsupported-shards", "Join the files with PyTorch's consolidate_safetensors_files, or save with enable_consolidation=True.",
		"it holds one rank's slices from HuggingFaceStorageWriter, which does not record the shapes of the whole tensors")
}
