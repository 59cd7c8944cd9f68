package hf

import (
	"slices"
	"strings"

	"depickle/core/internal/tensor"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

// Prefixes lists the starts of names below which the config's model lies, as far as the fit can tell.
func Prefixes(config tree.Node, tensors []tensor.Named) (prefixes []string) {
	known, isKnown := FamilyOf(config)
	if !isKnown {
		wrapper := outerWrapper(config, tensors)
		if inside, _ := Below(wrapper, tensors); wrapper != "" && check(config, inside).Verdict != diag.DoesNotFit {
			return []string{wrapper}
		}
		return nil
	}
	const most = 8 // Each costs a pass over all names.
	models := 0
	for _, t := range tensors {
		body, isEmbedding := strings.CutSuffix(t.Name, "."+known.Family.Embedding)
		if !isEmbedding || models == most {
			continue
		}
		models++
		// The body alone fits a class whose head is tied. It counts only if no head lies beside it.
		body += "."
		parent := strings.TrimSuffix(body, known.Family.Prefix)
		if parent != "" && fitsBelow(parent, config, tensors) {
			prefixes = append(prefixes, parent)
		} else if parent != "" && !hasPrefix(tensors, parent+Head) && fitsBelow(body, config, tensors) {
			prefixes = append(prefixes, body)
		}
	}
	return slices.Compact(prefixes)
}

func fitsBelow(prefix string, config tree.Node, tensors []tensor.Named) bool {
	inside, _ := Below(prefix, tensors)
	return check(config, inside).IsWhole()
}

// Below returns the tensors whose names start with a prefix, without it, and the others as they are.
func Below(prefix string, tensors []tensor.Named) (inside, outside []tensor.Named) {
	for _, t := range tensors {
		if name, found := strings.CutPrefix(t.Name, prefix); found {
			inside = append(inside, tensor.Named{Name: name, Tensor: t.Tensor})
		} else {
			outside = append(outside, t)
		}
	}
	return inside, outside
}
