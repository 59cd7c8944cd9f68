package convert

import (
	"context"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
)

// modelRecipe writes a model of a known family as the folder that transformers loads.
func (j *job) modelRecipe(ctx context.Context, layout model.Layout) (*export.Recipe, error) {
	m, findings, err := layout.Model(ctx, j.options.answers())
	if err == nil && m.Unanswered != nil {
		return nil, m.Unanswered
	}
	j.findings = append(j.findings, findings...)
	if err != nil {
		return nil, err
	}
	common := j.start("A Hugging Face " + m.Family.Name + " model")
	for _, t := range m.Tensors {
		common.Entries = append(common.Entries, entryOf(t))
	}
	common.Changes = append(common.Changes, m.Changes...)
	j.leaveOut(common)
	common.Changes = append(common.Changes, m.ConfigChanges...)
	common.Metadata = map[string]string{"model_name": j.modelName(m)}
	for _, check := range m.Checks {
		common.Checks = append(common.Checks, func(ctx context.Context, _ *export.Written) (export.Check, error) { return check(ctx) })
	}

	recipe := withHead(*common, m, m.Tied)
	if m.Tied && m.Head.Tensor != nil {
		recipe.Untied = withHead(*common, m, false)
	}
	return recipe, nil
}

func entryOf(t model.Tensor) export.Entry {
	named := tensor.Named{Name: t.Name, Tensor: t.Source}
	if t.Transform == (tensor.Transpose{}) { // Programs that read a plan's entries know a transpose by this field.
		return export.Entry{Named: named, Transpose: true}
	}
	return export.Entry{Named: named, Transform: t.Transform}
}

// withHead completes a copy of the recipe for a head that is tied, or is not.
func withHead(r export.Recipe, m *model.Model, tied bool) *export.Recipe {
	config := tree.Copy(m.Config)
	config.Put("tie_word_embeddings", tied)
	r.Entries, r.Changes, r.Config = slices.Clone(r.Entries), slices.Clone(r.Changes), tree.Of(config)
	head := []tensor.Named{m.Head}
	switch {
	case m.Head.Tensor == nil:
	case tied:
		embedding := &r.Entries[slices.IndexFunc(r.Entries, func(e export.Entry) bool { return e.Name == m.EmbeddingName() })]
		embedding.Twin = m.Head
		left := export.NewChange(export.LeftOut, "the tied head",
			"The head looks like a copy of the embedding, so it is written once. The conversion confirms that byte for byte.", head)
		if m.Head.Identity() == embedding.Identity() {
			left.Text, left.Bytes = "The head is the embedding's own storage, so it is written once.", 0
		}
		r.Changes = append(r.Changes, left)
	default:
		r.Entries = append(r.Entries, export.Entry{Named: tensor.Named{Name: hf.Head, Tensor: m.Head.Tensor}})
		change(&r, export.Kept, "the head",
			"The head is not tied to the embedding, so it is written, with tie_word_embeddings set to false.", head)
	}
	return &r
}

func (j *job) modelName(m *model.Model) string {
	if main := j.checkpoint.Main; main != nil && len(main.Files) == 1 {
		if stem := strings.TrimSuffix(main.Name, path.Ext(main.Name)); stem != "" {
			return strings.ToValidUTF8(stem, "\uFFFD")
		}
	}
	return m.Family.ModelType
}
