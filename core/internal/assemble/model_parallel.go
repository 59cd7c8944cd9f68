package assemble

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"regexp"
	"slices"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// This file joins the slices into which model parallelism cuts a model, where the way of cutting is known.

// The formats of Meta's model-parallel ranks. They differ in how the embedding is cut.
const (
	Llama2Ranks = "model-parallel ranks, cut as Llama 2"
	Llama3Ranks = "model-parallel ranks, cut as Llama 3"
)

// A browser adds a number to the name of a file that it has downloaded before.
var metaRankName = regexp.MustCompile(`^consolidated\.(\d{1,3})(?: ?\(\d+\))?\.(?:pth|pt|safetensors)$`)

var metaRank = rankNumber{regexp.MustCompile(`^consolidated\.(\d+)`)}

const (
	metaEmbedding = "tok_embeddings.weight"
	metaQueries   = "layers.0.attention.wq.weight"
	metaNorm      = "layers.0.attention_norm.weight"
	everyRank     = -1 // in place of a dimension: each rank holds the whole tensor
)

// metaCuts gives the dimension along which the ranks share a tensor. Files that hold any other are not joined.
var metaCuts = []struct {
	names *regexp.Regexp
	dim   int
}{
	{regexp.MustCompile(`^(output|layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13]))\.weight$`), 0},
	{regexp.MustCompile(`^layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight$`), 1},
	{regexp.MustCompile(`^(norm|layers\.\d+\.(attention|ffn)_norm)\.weight$|\brope\.freqs$`), everyRank},
}

// joinMeta replaces Meta's consolidated.NN.pth by the one model of which each is a slice.
func joinMeta(ctx context.Context, f *Folder) {
	var params tree.Node
	if file, ok := source.Find(f.Files, "params.json"); ok {
		params, _ = tree.ReadJSON(file) // Its faults are for the jobs that need it to report.
	}
	named := lists.Where(f.Parts, func(p *Part) bool { return metaRankName.MatchString(p.Name) })
	for _, members := range lists.GroupBy(named, func(p *Part) string { return path.Ext(p.Name) }) {
		i := slices.IndexFunc(members, func(p *Part) bool { return metaWorldSize(p, params) > 1 })
		if len(members) > 1 && i >= 0 && len(uncut(members[i])) == 0 {
			f.replace(members, joinMetaRanks(ctx, members, members[i], metaWorldSize(members[i], params)))
		}
	}
	for _, p := range f.Parts {
		if world := metaWorldSize(p, params); world > 1 {
			p.Findings = append(p.Findings, describeSlice(p, world))
		}
	}
}

// metaWorldSize returns the number of ranks, which no file records. Each holds its share of the queries and all of a norm.
func metaWorldSize(p *Part, params tree.Node) int {
	queries, norm := p.Root.Get(metaQueries).Tensor(), p.Root.Get(metaNorm).Tensor()
	if queries == nil || norm == nil || len(queries.Shape()) != 2 || queries.Elements() == 0 {
		return 1
	}
	rows := norm.Elements()
	heads, _ := params.Get("n_heads").Int()
	if size, stated := params.Get("head_dim").Int(); stated {
		rows = heads * size
	}
	const mostRanks = 1000
	if rows%queries.Shape()[0] != 0 || rows/queries.Shape()[0] > mostRanks {
		return 1
	}
	return int(rows / queries.Shape()[0])
}

func cutOf(name string) (dim int, known bool) {
	for _, cut := range metaCuts {
		if cut.names.MatchString(name) {
			return cut.dim, true
		}
	}
	return 0, name == metaEmbedding
}

// uncut returns the names of the tensors whose cut is not known.
func uncut(p *Part) (names []string) {
	for _, leaf := range p.Leaves {
		if _, known := cutOf(leaf.Name); !known {
			names = append(names, leaf.Name)
		}
	}
	return names
}

func describeSlice(p *Part, world int) diag.Diagnostic {
	slice := diag.Warnf("one-slice", fmt.Sprintf("Give all of %s to %s together.", metaRankFile(0), metaRankFile(world-1)),
		"This is one slice of a model on %d model-parallel ranks, and is no model by itself.", world).At(p.Name)
	if unknown := uncut(p); len(unknown) > 0 {
		slice.Message += " The slices are not joined, because it is not known how these are cut: " + human.List(unknown, 3) + "."
		slice.Fix = "Join them with the code that belongs to this model."
	}
	return slice
}

func metaRankFile(rank int) string { return fmt.Sprintf("consolidated.%02d.pth", rank) }

const fixOneModel = "Give all the files of one model, and no others."

// joinMetaRanks takes the names and shapes from the example, which is one of the members.
func joinMetaRanks(ctx context.Context, members []*Part, example *Part, world int) *Part {
	whole, ranks := combine("consolidated.*"+path.Ext(example.Name), members), metaRank.sorted(members)
	whole.Format = Llama3Ranks
	if whole.fail(checkMetaRanks(ranks, world)); whole.Err != nil {
		return whole
	}
	root, width := tree.NewDict(), example.Root.Get(metaNorm).Tensor().Elements()
	for _, leaf := range example.Leaves {
		dim, _ := cutOf(leaf.Name)
		if shape := leaf.Shape(); leaf.Name == metaEmbedding && len(shape) == 2 && shape[1] != width {
			dim, whole.Format = 1, Llama2Ranks
		}
		joined, err := joinSlices(leaf.Named, dim, ranks, example)
		if err != nil {
			whole.fail(err)
			return whole
		}
		root.Put(leaf.Name, joined)
	}
	if whole.fail(cmp.Or(refuseRepeatedRank(ctx, ranks), metaRank.checkSaved(ranks))); whole.Err == nil {
		whole.setRoot(tree.Of(root))
	}
	return whole
}

func checkMetaRanks(files []*Part, world int) error {
	switch twice, surplus, missing := metaRank.callRoll(files, world); {
	case twice != nil:
		return diag.Errorf("mixed-ranks", "Remove one of them.", "%s and %s are both rank %d", twice[0].Name, twice[1].Name, metaRank.of(twice[0]))
	case surplus != nil:
		return diag.Errorf("mixed-ranks", fixOneModel,
			"the shapes are those of %d model-parallel ranks, so %s is one too many", world, surplus[0].Name)
	case missing != nil:
		return diag.Errorf("missing-rank", "Add what is missing.",
			"the model is cut over %d model-parallel ranks, and lacks %s", world, human.List(mapped(missing, metaRankFile), 8))
	}
	return nil
}

// refuseRepeatedRank notices one rank's file under another's name, which agrees in every shape and norm.
func refuseRepeatedRank(ctx context.Context, ranks []*Part) error {
	same := twins(ranks, func(p *Part) any {
		start, err := p.Root.Get(metaQueries).Tensor().Head(ctx, 64<<10)
		if err != nil {
			return p // Whatever reads the tensor reports that.
		}
		return string(start)
	})
	if same == nil {
		return nil
	}
	return diag.Errorf("mixed-ranks", "Get each rank's own file.", "%s and %s hold the same slice of the model", same[0].Name, same[1].Name)
}

func joinSlices(like tensor.Named, dim int, ranks []*Part, example *Part) (*tensor.Tensor, error) {
	var pieces []piece
	for _, p := range ranks {
		t := p.Root.Get(like.Name).Tensor()
		if len(p.Leaves) != len(example.Leaves) {
			return nil, diag.Errorf("mixed-ranks", fixOneModel, "%s holds %s and %s holds %d",
				example.Name, human.Count(len(example.Leaves), "tensor"), p.Name, len(p.Leaves))
		}
		if t == nil || t.DType() != like.DType() || !slices.Equal(t.Shape(), like.Shape()) {
			return nil, diag.Errorf("mixed-ranks", fixOneModel, "%s has %s as %s %s, and %s has not",
				example.Name, human.Clip(like.Name, 200), like.DType(), like.Shape(), p.Name)
		}
		pieces = append(pieces, wholePiece(t, p.Name))
	}
	if dim != everyRank {
		return tensor.Concat(dim, mapped(pieces, func(p piece) *tensor.Tensor { return p.Tensor })...), nil
	}
	// A tensor that all ranks hold cannot be read unless they agree. Nothing else tells a
	// model's ranks from those of its fine-tune. Checksums, where there are any, show it at once.
	refuse := func(kept, other string) error {
		return diag.Errorf("mixed-ranks", fixOneModel, "%s and %s differ in %s, which the ranks of one model have in common",
			kept, other, human.Clip(like.Name, 200))
	}
	if kept, other, differ := differingCopies(pieces); differ {
		return nil, refuse(kept, other)
	}
	return assemble(like.DType(), like.Shape(), pieces, refuse), nil
}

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
		whole, root, names := combine(withoutParallelRank(members[0].Name), members), tree.NewDict(), namesOf(members)
		whole.Format = members[0].Format
		for i, p := range members {
			if home := path.Dir(p.Files[0].Name); home != f.Name {
				names[i] = path.Base(home)
			}
			if p.Root.Exists() {
				root.Put(names[i], p.Root)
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
