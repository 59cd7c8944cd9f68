package finish

import (
	"context"

	"depickle/core/export"
	"depickle/core/finding"
	"depickle/core/internal/model/family"
	"depickle/core/internal/report/collector"
	"depickle/core/internal/tree"
	"depickle/core/tensor"
)

var falseTie = finding.Finding{
	Severity: finding.Warning, Code: "false-tie", Path: family.Head,
	Message: "config.json ties the head to the embedding, but the two differ. transformers 4 then uses one for both, without a word.",
	Fix:     "Set tie_word_embeddings to false in config.json, if they were trained apart.",
}

// tiedPair names the head and the embedding, if the config ties them and the tensors hold them apart.
func tiedPair(config tree.Node, tensors []tensor.Named) (head, embedding string, ok bool) {
	known, isKnown := family.Of(config)
	if !isKnown || !known.Bool("tie_word_embeddings") {
		return "", "", false
	}
	head, embedding = family.Head, known.Family.Prefix+known.Family.Embedding
	storages := map[any]bool{}
	for _, t := range tensors {
		if t.Name == head || t.Name == embedding {
			storages[t.Identity()] = true
		}
	}
	return head, embedding, len(storages) == 2
}

// checkTie warns if two stored tensors differ. Their headers cannot tell.
func checkTie(head, embedding string) func(context.Context, *export.Written) (export.Check, error) {
	return func(ctx context.Context, written *export.Written) (export.Check, error) {
		equal, err := written.Tensors[head].Equal(ctx, written.Tensors[embedding])
		if err == nil && !equal {
			collector.Add(ctx, falseTie)
		}
		return export.Check{}, err
	}
}
