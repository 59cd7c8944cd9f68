package tokenizer

import (
	"container/heap"
	"fmt"
	"unicode/utf8"

	"depickle/internal/diag"
	"depickle/internal/human"
)

// A symbol is a token in a word whose tokens are being merged.
type symbol struct {
	id             int32 // -1 once it is merged into the one before it
	start, end     int32 // in the word
	previous, next int32 // -1 at the ends
}

// A joint says what two symbols become. Lower ranks are merged first.
type joint struct{ rank, id int32 }

// A candidate is a merge of the symbol at left with the next, if that still ends where it did.
type candidate struct {
	joint
	left, end int32
}

// A merger applies byte-pair encoding to one word after another. It keeps a queue, because
// a SentencePiece model takes a whole text as one word.
type merger struct {
	join    func(left, right symbol) (joint, bool)
	symbols []symbol
	queue   queue
}

func (m *merger) append(id int32, start, end int) {
	at := int32(len(m.symbols))
	if at > 0 {
		m.symbols[at-1].next = at
	}
	m.symbols = append(m.symbols, symbol{id: id, start: int32(start), end: int32(end), previous: at - 1, next: -1})
}

// run merges the appended symbols as far as they go. Its result is good until the next append.
func (m *merger) run() []symbol {
	for left := range m.symbols {
		m.propose(int32(left))
	}
	for len(m.queue) > 0 {
		best := m.queue.take()
		left := &m.symbols[best.left]
		if left.id < 0 || left.next < 0 || m.symbols[left.next].end != best.end {
			continue
		}
		right := &m.symbols[left.next]
		left.id, left.end, left.next, right.id = best.id, right.end, right.next, -1
		if left.next >= 0 {
			m.symbols[left.next].previous = best.left
		}
		m.propose(left.previous)
		m.propose(best.left)
	}
	merged := m.symbols[:0]
	for _, s := range m.symbols {
		if s.id >= 0 {
			merged = append(merged, s)
		}
	}
	m.symbols = merged[:0]
	return merged
}

func (m *merger) propose(left int32) {
	if left < 0 || m.symbols[left].next < 0 {
		return
	}
	right := m.symbols[m.symbols[left].next]
	if joined, ok := m.join(m.symbols[left], right); ok {
		m.queue.add(candidate{joined, left, right.end})
	}
}

// A queue gives the lowest rank first, and of those the leftmost. It grows and shrinks
// through heap.Fix, since Push and Pop would allocate for each candidate.
type queue []candidate

func (q *queue) Len() int      { return len(*q) }
func (q *queue) Swap(i, j int) { (*q)[i], (*q)[j] = (*q)[j], (*q)[i] }
func (q *queue) Push(any)      {}
func (q *queue) Pop() any      { return nil }

func (q *queue) Less(i, j int) bool {
	a, b := (*q)[i], (*q)[j]
	return a.rank < b.rank || a.rank == b.rank && a.left < b.left
}

func (q *queue) add(c candidate) {
	*q = append(*q, c)
	heap.Fix(q, len(*q)-1)
}

func (q *queue) take() candidate {
	best, last := (*q)[0], len(*q)-1
	(*q)[0] = (*q)[last]
	*q = (*q)[:last]
	heap.Fix(q, 0)
	return best
}

// A bpe turns words into ids.
type bpe struct {
	bpeSettings
	ids    map[string]int32
	joints map[[2]int32]joint
}

func indexOf(tokens []string) map[string]int32 {
	ids := make(map[string]int32, len(tokens))
	for id, token := range tokens {
		if token != "" {
			ids[token] = int32(id)
		}
	}
	return ids
}

func newBPE(d *definition) (*bpe, error) {
	switch {
	case d.bpe.Type != "BPE":
		return nil, unsupported("the tokenizer model %s", human.Clip(d.bpe.Type, 40))
	case d.bpe.Prefix != "" || d.bpe.Suffix != "":
		return nil, unsupported("BPE with a continuing_subword_prefix or an end_of_word_suffix")
	}
	b := &bpe{bpeSettings: d.bpe, ids: indexOf(d.tokens), joints: make(map[[2]int32]joint, len(d.merges))}
	for rank, m := range d.merges {
		var ids [3]int32
		for i, token := range [...]string{m[0], m[1], m[0] + m[1]} {
			id, known := b.ids[token]
			if !known {
				return nil, damaged("merge %d needs the token %q, which the vocabulary lacks", rank+1, human.Clip(token, 40))
			}
			ids[i] = id
		}
		b.joints[[2]int32{ids[0], ids[1]}] = joint{int32(rank), ids[2]}
	}
	return b, nil
}

func (b *bpe) join(left, right symbol) (joint, bool) {
	joined, ok := b.joints[[2]int32{left.id, right.id}]
	return joined, ok
}

// encode appends the ids of a word.
func (b *bpe) encode(ids []int, word string, m *merger) ([]int, error) {
	if id, whole := b.ids[word]; whole && b.IgnoreMerges {
		return append(ids, int(id)), nil
	}
	afterUnknown := false
	for start, character := range word {
		_, size := utf8.DecodeRuneInString(word[start:])
		end := start + size
		if b.appendKnown(m, word[start:end], start) {
			afterUnknown = false
			continue
		}
		unknown, ok := b.ids[b.Unknown]
		if !ok {
			return nil, diag.Errorf("unknown-character", "Take it out of the text.",
				"the tokenizer has no token for the character %q (%U)", character, character)
		}
		if !afterUnknown || !b.FuseUnknown {
			m.append(unknown, start, end)
		}
		afterUnknown = true
	}
	for _, s := range m.run() {
		ids = append(ids, int(s.id))
	}
	return ids, nil
}

// appendKnown appends the token of a character, or those of its bytes, if the vocabulary has them.
func (b *bpe) appendKnown(m *merger, character string, start int) bool {
	if id, known := b.ids[character]; known {
		m.append(id, start, start+len(character))
		return true
	}
	if !b.ByteFallback {
		return false
	}
	var ids [utf8.UTFMax]int32
	for i := range len(character) {
		id, known := b.ids[fmt.Sprintf("<0x%02X>", character[i])]
		if !known {
			return false
		}
		ids[i] = id
	}
	for i := range len(character) {
		m.append(ids[i], start+i, start+i+1)
	}
	return true
}
