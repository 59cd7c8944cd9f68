package convert

import (
	"bytes"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"depickle/core/export"
	"depickle/core/finding"
	"depickle/core/internal/model/layer"
	"depickle/core/tensor"
)

const fixPlain = "If that is as it should be, export it unchanged (--plain) and load it with the code that trained it."

func (j *job) gpt2Recipe(ctx context.Context, m *gpt2) (*export.Recipe, error) {
	if err := m.checkShapes(); err != nil {
		return nil, err
	}
	config, err := j.newConfig(ctx, m)
	if err != nil {
		return nil, err
	}
	tied, err := m.expectTie(ctx)
	if err != nil {
		return nil, err
	}
	if wanted, stated := config.fields.Get("tie_word_embeddings").Bool(); stated && !wanted {
		if tied = false; m.head == nil {
			return nil, finding.Problemf("missing-tensor", fixPlain, "the config says that the head is not tied, but one of %s and %s is missing", headName, m.prefix+embeddingName)
		}
	}
	j.noteHeadOutside(m)
	common := j.start("A Hugging Face GPT-2 model")
	m.addParameters(common)
	j.leaveOut(common)
	tokenizer, err := j.carry(common, true)
	if err != nil {
		return nil, err
	}
	common.Changes = append(common.Changes, config.changes...)
	common.Metadata = map[string]string{"model_name": j.modelName()}
	common.Snippet = gpt2Snippet(tokenizer)
	common.Checks = append(common.Checks, m.checkAgainstConfig)

	recipe := m.withHead(*common, config, tied)
	if tied && m.head != nil {
		recipe.Untied = m.withHead(*common, config, false)
	}
	return recipe, nil
}

// checkShapes refuses a GPT-2 that is incomplete or contradicts itself.
func (m *gpt2) checkShapes() error {
	check := func(name string, t *tensor.Tensor, want tensor.Shape) error {
		if !slices.Equal(t.Shape(), want) || !t.DType().IsFloat() {
			return finding.Problemf("wrong-shape", fixPlain, "%s is %s %s, but the rest of this GPT-2 calls for floats of shape %s", name, t.DType(), t.Shape(), want)
		}
		return nil
	}
	inSomeLayer := map[string]bool{}
	for name := range m.tensors {
		inSomeLayer[withinLayer(name)] = true
	}
	for _, p := range m.parameters() {
		t := m.tensors[p.name]
		if p.conv1D && m.linear {
			p.shape = tensor.Shape{p.shape[1], p.shape[0]}
		}
		switch {
		case t != nil:
			if err := check(m.prefix+p.name, t, p.shape); err != nil {
				return err
			}
		case !strings.HasSuffix(p.name, ".bias") || inSomeLayer[withinLayer(p.name)]: // bias=False holds for all layers alike.
			return finding.Problemf("missing-tensor", fixPlain, "this GPT-2 is incomplete: %s is missing", m.prefix+p.name)
		}
	}
	if m.head != nil {
		return check(headName, m.head, tensor.Shape{m.vocab, m.width})
	}
	return nil
}

func withinLayer(name string) string {
	_, _, rest, _ := layer.Split(name)
	return rest
}

// expectTie predicts the tie, from the first bytes where there are no checksums.
// Verification confirms it in full.
func (m *gpt2) expectTie(ctx context.Context) (bool, error) {
	if tied, known := m.predictTie(); known {
		return tied, nil
	}
	var starts [2][]byte
	for i, t := range []tensor.Named{{Name: headName, Tensor: m.head}, {Name: m.prefix + embeddingName, Tensor: m.tensors[embeddingName]}} {
		var err error
		if starts[i], err = t.Head(ctx, 4096); err != nil {
			return false, fmt.Errorf("tensor %s: %w", t.Name, err)
		}
	}
	return bytes.Equal(starts[0], starts[1]), nil
}

func (m *gpt2) addParameters(r *export.Recipe) {
	var transposed, zeros []tensor.Named
	conv1D := map[string]bool{}
	for _, p := range m.parameters() {
		if conv1D[p.name] = p.conv1D; m.tensors[p.name] == nil {
			weight := m.tensors[strings.TrimSuffix(p.name, "bias")+"weight"]
			zeros = append(zeros, tensor.Named{Name: m.prefix + p.name, Tensor: tensor.Zeros(weight.DType(), p.shape)})
		}
	}
	for _, name := range m.order {
		entry := export.Entry{Named: tensor.Named{Name: m.prefix + name, Tensor: m.tensors[name]}, Transpose: m.linear && conv1D[name]}
		if r.Entries = append(r.Entries, entry); entry.Transpose {
			transposed = append(transposed, entry.Named)
		}
	}
	for _, bias := range zeros {
		r.Entries = append(r.Entries, export.Entry{Named: bias})
	}
	if m.headIsEmbedding {
		change(r, export.Renamed, "embedding", "The tied embedding was saved as "+headName+" alone, and gets its own name back.",
			[]tensor.Named{{Name: m.prefix + embeddingName, Tensor: m.tensors[embeddingName]}})
	}
	change(r, export.Transposed, "linear weights", "Attention and MLP weights go from nn.Linear's layout to that of transformers' Conv1D.", transposed)
	change(r, export.Added, "zero biases", "The model has no biases here. GPT2LMHeadModel needs them, and zeros change nothing.", zeros)
	change(r, export.LeftOut, "causal masks", "The causal masks are constants that transformers makes itself.", m.masks)
	if len(m.masks) > 0 {
		r.Checks = append(r.Checks, m.checkMasks)
	}
}

// withHead completes a copy of the recipe for a head that is tied, or is not.
func (m *gpt2) withHead(r export.Recipe, config *config, tied bool) *export.Recipe {
	r.Entries, r.Changes, r.Config = slices.Clone(r.Entries), slices.Clone(r.Changes), config.node(tied)
	head := tensor.Named{Name: headName, Tensor: m.head}
	switch {
	case m.head == nil:
	case tied:
		embedding := &r.Entries[slices.Index(m.order, embeddingName)]
		embedding.Twin = head
		left := export.NewChange(export.LeftOut, "the tied head",
			"The head looks like a copy of the embedding, so it is written once. The conversion confirms that byte for byte.", []tensor.Named{head})
		if head.Identity() == embedding.Identity() {
			left.Text, left.Bytes = "The head is the embedding's own storage, so it is written once.", 0
		}
		r.Changes = append(r.Changes, left)
	default:
		r.Entries = append(r.Entries, export.Entry{Named: head})
		change(&r, export.Kept, "the head", "The head is not tied to the embedding, so it is written, with tie_word_embeddings set to false.", []tensor.Named{head})
	}
	return &r
}

func (j *job) modelName() string {
	if main := j.checkpoint.Main; main != nil && len(main.Files) == 1 {
		if stem := strings.TrimSuffix(main.Name, path.Ext(main.Name)); stem != "" {
			return strings.ToValidUTF8(stem, "\uFFFD")
		}
	}
	return "gpt2"
}

func gpt2Snippet(tokenizer bool) string {
	if tokenizer {
		return "from transformers import AutoTokenizer, GPT2LMHeadModel\n\nmodel = GPT2LMHeadModel.from_pretrained(\"OUTPUT\")\n" +
			"tokenizer = AutoTokenizer.from_pretrained(\"OUTPUT\")"
	}
	return "from transformers import GPT2LMHeadModel\n\nmodel = GPT2LMHeadModel.from_pretrained(\"OUTPUT\")"
}
