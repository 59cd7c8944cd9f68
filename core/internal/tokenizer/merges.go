package tokenizer

import (
	"cmp"
	"slices"
	"unicode/utf8"
)

// deriveMerges lists the merges of a vocabulary that only ranks its tokens, as those of tiktoken and
// SentencePiece do: they join any two neighbours that spell a token, the best ranked first. The tokens
// are valid UTF-8, and one that is empty takes no part.
//
// One merge for each token is enough. Wherever a token arises, no merge has crossed its ends, so its
// characters were merged as they are when it stands alone, and the last two parts are the same.
func deriveMerges(tokens []string, rank func(id int) int32) []merge {
	ids := indexOf(tokens)
	var token string
	m := merger{join: func(left, right symbol) (joint, bool) {
		part := token[left.start:right.end]
		id, known := ids[part]
		if !known || len(part) == len(token) {
			return joint{}, false
		}
		return joint{rank(int(id)), id}, true
	}}
	type derived struct{ id, cut int32 }
	found := make([]derived, 0, len(tokens))
	for id := range tokens {
		token = tokens[id]
		for start, character := range token {
			m.append(0, start, start+utf8.RuneLen(character))
		}
		parts := m.run()
		if len(parts) != 2 {
			continue
		}
		cut := parts[0].end
		_, hasLeft := ids[token[:cut]]
		_, hasRight := ids[token[cut:]]
		if hasLeft && hasRight {
			found = append(found, derived{int32(id), cut})
		}
	}
	// Llama's runs of spaces all have one rank, and the leftmost grows first. So do merges, with the longest first.
	slices.SortStableFunc(found, func(a, b derived) int {
		return cmp.Or(cmp.Compare(rank(int(a.id)), rank(int(b.id))), cmp.Compare(b.cut, a.cut))
	})
	merges := make([]merge, len(found))
	for i, f := range found {
		merges[i] = merge{tokens[f.id][:f.cut], tokens[f.id][f.cut:]}
	}
	return merges
}
