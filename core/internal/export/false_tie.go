package export

import (
	"context"

	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

var falseTie = diag.Diagnostic{
	Severity: diag.Warning, Code: "false-tie", Path: hf.Head,
	Message: "config.json ties the head to the embedding, but the two differ. transformers 4 then uses one for both, without a word.",
	Fix:     "Set tie_word_embeddings to false in config.json, if they were trained apart.",
}

// tiedPair names the head and the embedding, if the config ties them and the tensors hold them apart.
func tiedPair(config tree.Node, tensors []tensor.Named) (head, embedding string, ok bool) {
	known, isKnown := hf.FamilyOf(config)
	if !isKnown || !known.Bool("tie_word_embeddings") {
		return "", "", false
	}
	head, embedding = hf.Head, known.Family.Prefix+known.Family.Embedding
	storages := map[any]bool{}
	for _, t := range tensors {
		if t.Name == head || t.Name == embedding {
			storages[t.Identity()] = true
		}
	}
	return head, embedding, len(storages) == 2
}

// checkTie warns if two stored tensors differ. Their headers cannot tell.
func checkTie(head, embedding string) func(context.Context, *Written) (Check, error) {
	return func(ctx context.Context, written *Written) (Check, error) {
		equal, err := written.Tensors[head].Equal(ctx, written.Tensors[embedding])
		if err == nil && !equal {
			return Check{Findings: []diag.Diagnostic{falseTie}}, nil
		}
		return Check{}, err
	}
}
