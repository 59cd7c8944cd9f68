package assemble

import (
	"context"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strconv"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// The formats of Meta's model-parallel ranks. They differ in how the embedding is cut.
const (
	Llama2Ranks = "model-parallel ranks, cut as Llama 2"
	Llama3Ranks = "model-parallel ranks, cut as Llama 3"
)

// A browser adds a number to the name of a file that it has downloaded before.
var metaRankName = regexp.MustCompile(`^consolidated\.(\d{1,3})(?: ?\(\d+\))?\.(?:pth|pt|safetensors)$`)

var metaRank = regexp.MustCompile(`^consolidated\.(\d+)`)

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
func metaWorldSize(p *Part, params tree.Node) int64 {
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
	return rows / queries.Shape()[0]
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

func describeSlice(p *Part, world int64) diag.Diagnostic {
	slice := diag.Warnf("one-slice", fmt.Sprintf("Give all of %s to %s together.", metaRankFile(0), metaRankFile(world-1)),
		"This is one slice of a model on %d model-parallel ranks, and is no model by itself.", world).At(p.Name)
	if unknown := uncut(p); len(unknown) > 0 {
		slice.Message += " The slices are not joined, because it is not known how these are cut: " + human.List(unknown, 3) + "."
		slice.Fix = "Join them with the code that belongs to this model."
	}
	return slice
}

func metaRankFile(rank int64) string { return fmt.Sprintf("consolidated.%02d.pth", rank) }

const fixOneModel = "Give all the files of one model, and no others."

// joinMetaRanks takes the names and shapes from the example, which is one of the members.
func joinMetaRanks(ctx context.Context, members []*Part, example *Part, world int64) *Part {
	whole := combine("consolidated.*"+path.Ext(example.Name), members)
	whole.Format = Llama3Ranks
	ranks, err := orderRanks(members, world)
	if whole.fail(err); whole.Err != nil {
		return whole
	}
	root := tree.NewDict()
	for _, leaf := range example.Leaves {
		dim, _ := cutOf(leaf.Name)
		width := example.Root.Get(metaNorm).Tensor().Elements()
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
	whole.fail(refuseRepeatedRank(ctx, ranks))
	for _, p := range ranks {
		whole.fail(p.checkSavedRank(metaRank))
	}
	if whole.Err == nil {
		whole.setRoot(tree.Of(root))
	}
	return whole
}

// refuseRepeatedRank notices one rank's file under another's name, which agrees in every shape and norm.
func refuseRepeatedRank(ctx context.Context, ranks []*Part) error {
	seen := map[string]*Part{}
	for _, p := range ranks {
		start, err := p.Root.Get(metaQueries).Tensor().Head(tensor.WithoutProgress(ctx), 64<<10)
		if err != nil {
			continue // Whatever reads the tensor reports that.
		}
		if twin := seen[string(start)]; twin != nil {
			return diag.Errorf("mixed-ranks", "Get each rank's own file.", "%s and %s hold the same slice of the model", twin.Name, p.Name)
		}
		seen[string(start)] = p
	}
	return nil
}

// orderRanks goes by the files' names.
func orderRanks(members []*Part, world int64) ([]*Part, error) {
	ranks := make([]*Part, world)
	for _, p := range members {
		rank, _ := strconv.ParseInt(metaRankName.FindStringSubmatch(p.Name)[1], 10, 64)
		if rank >= world {
			return nil, diag.Errorf("mixed-ranks", fixOneModel,
				"the shapes are those of %d model-parallel ranks, so %s is one too many", world, p.Name)
		}
		if ranks[rank] != nil {
			return nil, diag.Errorf("mixed-ranks", "Remove one of them.", "%s and %s are both rank %d", ranks[rank].Name, p.Name, rank)
		}
		ranks[rank] = p
	}
	var missing []string
	for rank := range world {
		if ranks[rank] == nil {
			missing = append(missing, metaRankFile(rank))
		}
	}
	if len(missing) > 0 {
		return nil, diag.Errorf("missing-rank", "Add what is missing.",
			"the model is cut over %d model-parallel ranks, and lacks %s", world, human.List(missing, 8))
	}
	return ranks, nil
}

func joinSlices(like tensor.Named, dim int, ranks []*Part, example *Part) (*tensor.Tensor, error) {
	parts := make([]*tensor.Tensor, len(ranks))
	for i, p := range ranks {
		t := p.Root.Get(like.Name).Tensor()
		if len(p.Leaves) != len(example.Leaves) {
			return nil, diag.Errorf("mixed-ranks", fixOneModel, "%s holds %s and %s holds %d",
				example.Name, human.Count(len(example.Leaves), "tensor"), p.Name, len(p.Leaves))
		}
		if t == nil || t.DType() != like.DType() || !slices.Equal(t.Shape(), like.Shape()) {
			return nil, diag.Errorf("mixed-ranks", fixOneModel, "%s has %s as %s %s, and %s has not",
				example.Name, human.Clip(like.Name, 200), like.DType(), like.Shape(), p.Name)
		}
		parts[i] = t
	}
	if dim != everyRank {
		return tensor.Concat(dim, parts...), nil
	}
	return agreedCopy(like.Name, parts, ranks)
}

// agreedCopy returns a tensor that all ranks hold, and that cannot be read unless they agree. Nothing else
// tells a model's ranks from those of its fine-tune. Checksums, where there are any, show it at once.
func agreedCopy(name string, copies []*tensor.Tensor, ranks []*Part) (*tensor.Tensor, error) {
	first := copies[0]
	differs := func(i int) error {
		return diag.Errorf("mixed-ranks", fixOneModel, "%s and %s differ in %s, which the ranks of one model have in common",
			ranks[0].Name, ranks[i].Name, human.Clip(name, 200))
	}
	for i, other := range copies {
		if other.Err() != nil {
			return other, nil //nolint:nilerr // The tensor carries its error to whatever reads it.
		}
		if first.Checksum() != 0 && other.Checksum() != 0 && first.Checksum() != other.Checksum() {
			return nil, differs(i)
		}
	}
	return tensor.New(first.DType(), first.Shape(), func(ctx context.Context) (io.ReadCloser, error) {
		for i := 1; i < len(copies); i++ {
			equal, err := first.Equal(tensor.WithoutProgress(ctx), copies[i])
			if err != nil {
				return nil, err
			}
			if !equal {
				return nil, differs(i)
			}
		}
		return first.Open(ctx)
	}), nil
}
