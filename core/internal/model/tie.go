package model

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
)

// A Tie says that the head is the embedding. The head need not be among the parameters.
// If it is, and has bytes of its own, this is a prediction until [Model.TieHolds] has read them.
type Tie struct{ Head, Embedding string }

const embeddingRenamed = "The tied embedding was saved as " + hf.Head + " alone, and gets its own name back."

// findTie settles the tie of a model that has the names of transformers.
func (m *Model) findTie(ctx context.Context) error {
	tie := m.configuredTie()
	if tie == nil {
		return nil
	}
	head, hasHead := m.Param(tie.Head)
	embedding, hasEmbedding := m.Param(tie.Embedding)
	switch {
	case !hasHead && !hasEmbedding:
		return nil
	case !hasEmbedding: // Of two tied names safetensors keeps only one, and transformers 4 looks for the other.
		m.Params[slices.IndexFunc(m.Params, func(p Param) bool { return p.Name == tie.Head })].Name = tie.Embedding
		m.Change(Renamed, "embedding", embeddingRenamed, []tensor.Named{head.Named()})
	case hasHead:
		if tied, err := expectTie(ctx, head.Named(), embedding.Named()); !tied {
			*m = *m.Untied()
			return err
		}
	}
	m.Tie = tie
	return nil
}

// configuredTie returns that of a plain language model, under the stored names. In an encoder-decoder
// or a multimodal model the switch means more than that, and is left alone.
func (m *Model) configuredTie() *Tie {
	if !m.Config.Bool(hf.TieKey) || m.Config.Bool("is_encoder_decoder") || m.Config.IsMultimodal() {
		return nil
	}
	tensors := m.Tensors()
	class, known := hf.ClassOf(m.Config.Node, tensors)
	if !known {
		return nil
	}
	head, _ := class.Parameter(hf.Head)
	if head.TiedTo == "" {
		return nil
	}
	if stored := class.Locate(tensors)[head.TiedTo]; len(stored) > 0 {
		return &Tie{Head: hf.Head, Embedding: stored[0].Name}
	}
	return &Tie{Head: hf.Head, Embedding: head.TiedTo}
}

// TieHolds compares a head that has bytes of its own with the embedding. It reads nothing if there is no such head.
func (m *Model) TieHolds(ctx context.Context) (bool, error) {
	if !m.HasSeparateHead() {
		return true, nil
	}
	head, _ := m.Param(m.Tie.Head)
	embedding, _ := m.Param(m.Tie.Embedding)
	equal, err := head.Value().Equal(ctx, embedding.Value())
	if err != nil {
		return false, fmt.Errorf("tensors %s and %s: %w", head.Name, embedding.Name, err)
	}
	return equal, nil
}

// HasSeparateHead reports whether the tie is still a prediction.
func (m *Model) HasSeparateHead() bool {
	if m.Tie == nil {
		return false
	}
	head, stored := m.Param(m.Tie.Head)
	embedding, _ := m.Param(m.Tie.Embedding)
	return stored && head.Value().Identity() != embedding.Value().Identity()
}

// Untied returns the model for a head that differs from the embedding. With the tie left in
// its config, transformers 4 would use one of them for both, without a word.
func (m *Model) Untied() *Model {
	m = m.Clone()
	m.Tie, m.Config = nil, m.Config.With(hf.TieKey, false)
	m.Describe(Changed, "the head", "The head differs from the embedding, so "+hf.TieKey+" is set to false.")
	return m
}

// predictTie says whether a head, which may be nil, is the embedding, as far as the headers know.
func predictTie(head, embedding *tensor.Tensor) (tied, known bool) {
	switch {
	case head == nil || head.Identity() == embedding.Identity():
		return true, true
	case head.DType() != embedding.DType() || !slices.Equal(head.Shape(), embedding.Shape()) || head.Err() != nil:
		return false, true
	}
	return head.Checksum() == embedding.Checksum(), head.Checksum() != 0 && embedding.Checksum() != 0
}

// expectTie goes by the first bytes where there are no checksums.
func expectTie(ctx context.Context, head, embedding tensor.Named) (bool, error) {
	if tied, known := predictTie(head.Tensor, embedding.Tensor); known {
		return tied, nil
	}
	var starts [2][]byte
	for i, t := range []tensor.Named{head, embedding} {
		var err error
		if starts[i], err = t.Head(ctx, 4096); err != nil {
			return false, fmt.Errorf("tensor %s: %w", t.Name, err)
		}
	}
	return bytes.Equal(starts[0], starts[1]), nil
}
