package tokenizer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"depickle/internal/human"
)

// A symbol is a token in a word whose tokens are being merged. It keeps the place of its first character.
type symbol struct {
	id             int32 // -1 once it is merged into the one before it
	previous, next int32 // just outside the word at its ends
}

// A mergeRule says what two symbols become. Lower ranks are merged first.
type mergeRule struct{ rank, id int32 }

// A merger applies byte-pair encoding to one word after another. It keeps a queue, because a word may be a whole text.
type merger struct {
	join    func(left, right int32) (mergeRule, bool) // takes their places
	symbols []symbol
	queue   queue
}

// start begins a word of at most so many symbols.
func (m *merger) start(most int) { m.symbols = slices.Grow(m.symbols[:0], most) }

func (m *merger) append(id int32) {
	at := int32(len(m.symbols))
	m.symbols = append(m.symbols, symbol{id: id, previous: at - 1, next: at + 1})
}

// run merges the symbols as far as they go. Those that are left are linked from the first on.
func (m *merger) run(ctx context.Context) error {
	m.queue = m.queue[:0]
	for left := range m.symbols {
		m.propose(int32(left))
	}
	for round := 1; len(m.queue) > 0; round++ {
		if round%cancelCheckInterval == 0 && ctx.Err() != nil {
			return ctx.Err()
		}
		rank, at := m.queue.take()
		joined, ok := m.joinAt(at)
		if !ok || joined.rank != rank {
			continue // One of the two has changed since.
		}
		left := &m.symbols[at]
		right := &m.symbols[left.next]
		left.id, left.next, right.id = joined.id, right.next, -1
		if int(left.next) < len(m.symbols) {
			m.symbols[left.next].previous = at
		}
		m.propose(left.previous)
		m.propose(at)
	}
	return nil
}

// cancelCheckInterval is how much work is done between two looks at whether it was cancelled.
const cancelCheckInterval = 1 << 14

func (m *merger) joinAt(left int32) (mergeRule, bool) {
	if left < 0 || m.symbols[left].id < 0 || int(m.symbols[left].next) == len(m.symbols) {
		return mergeRule{}, false
	}
	return m.join(left, m.symbols[left].next)
}

func (m *merger) propose(left int32) {
	if joined, ok := m.joinAt(left); ok {
		if len(m.queue) == 0 { // Room for all at once, since a merge takes one and adds two at most.
			m.queue = slices.Grow(m.queue, len(m.symbols)+len(m.symbols)/2)
		}
		m.queue.add(joined.rank, left)
	}
}

// A queue is a heap that gives the lowest rank first, and of those the leftmost place. Each pair is one number,
// which makes it several times as fast as container/heap.
type queue []uint64

func (q *queue) add(rank, place int32) {
	*q = append(*q, uint64(rank)<<32|uint64(place))
	for h, i := *q, len(*q)-1; i > 0 && h[i] < h[(i-1)/2]; i = (i - 1) / 2 {
		h[i], h[(i-1)/2] = h[(i-1)/2], h[i]
	}
}

func (q *queue) take() (rank, place int32) {
	h, last := *q, len(*q)-1
	first := h[0]
	h[0], *q = h[last], h[:last]
	for i, child := 0, 1; child < last; i, child = child, 2*child+1 {
		if child+1 < last && h[child+1] < h[child] {
			child++
		}
		if h[i] <= h[child] {
			break
		}
		h[i], h[child] = h[child], h[i]
	}
	return int32(first >> 32), int32(first)
}

// A bpe turns words into ids.
type bpe struct {
	bpeSettings
	ids   map[string]int32
	rules map[[2]int32]mergeRule
	// beforeMark holds the characters that some merge joins to a following space mark.
	beforeMark map[rune]bool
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
	b := &bpe{bpeSettings: d.bpe, ids: indexOf(d.tokens), rules: make(map[[2]int32]mergeRule, len(d.merges)), beforeMark: map[rune]bool{}}
	for rank, m := range d.merges {
		ids, err := m.ids(rank, b.ids, "")
		if err != nil {
			return nil, err
		}
		b.rules[[2]int32{ids[0], ids[1]}] = mergeRule{int32(rank), ids[2]}
		if strings.HasPrefix(m[1], spaceMark) {
			last, _ := utf8.DecodeLastRuneInString(m[0])
			b.beforeMark[last] = true
		}
	}
	return b, nil
}

// ids returns those of the two tokens and of what they become, for which the second loses a prefix.
func (m merge) ids(rank int, vocabulary map[string]int32, prefix string) (ids [3]int32, err error) {
	for i, token := range [...]string{m[0], m[1], m[0] + strings.TrimPrefix(m[1], prefix)} {
		id, known := vocabulary[token]
		if !known {
			return ids, damaged("merge %d needs the token %q, which the vocabulary lacks", rank+1, human.Clip(strings.Clone(token), 40))
		}
		ids[i] = id
	}
	return ids, nil
}

// firstPart returns a word up to the first space mark that no merge reaches across. A SentencePiece
// model takes a whole text as one word, and the parts give the same ids in far less time.
func (b *bpe) firstPart(word string) string {
	if _, hasMark := b.ids[spaceMark]; !hasMark {
		return word
	}
	for at := 1; ; at++ {
		next := strings.Index(word[at:], spaceMark)
		if next < 0 {
			return word
		}
		at += next
		last, size := utf8.DecodeLastRuneInString(word[:at])
		if _, known := b.ids[word[at-size:at]]; known && !b.beforeMark[last] {
			return word[:at]
		}
	}
}

// errLacking says that a character has no token.
var errLacking = errors.New("a character has no token")

// An encoder collects the ids of one text.
type encoder struct {
	*bpe
	ctx    context.Context
	merger merger
	out    []int
	known  map[string][2]int32 // where in out the ids of a word start and end
	words  int
}

const mostKnownWords = 1 << 16

func (b *bpe) newEncoder(ctx context.Context) *encoder {
	e := &encoder{bpe: b, ctx: ctx, out: []int{}, known: map[string][2]int32{}}
	e.merger.join = func(left, right int32) (mergeRule, bool) {
		joined, ok := b.rules[[2]int32{e.merger.symbols[left].id, e.merger.symbols[right].id}]
		return joined, ok
	}
	return e
}

func (e *encoder) word(word string) error {
	if e.IgnoreMerges {
		if id, whole := e.ids[word]; whole {
			e.out = append(e.out, int(id))
			return e.checkCancelled()
		}
	}
	for word != "" {
		part := e.firstPart(word)
		if err := cmp.Or(e.part(part), e.checkCancelled()); err != nil {
			return err
		}
		word = word[len(part):]
	}
	return nil
}

// makeRoom doubles the list of ids, where append would copy a long one five times over.
func (e *encoder) makeRoom(ids int) {
	if len(e.out)+ids > cap(e.out) {
		e.out = slices.Grow(e.out, max(ids, len(e.out)))
	}
}

// checkCancelled counts a word, and now and then finds out whether the work was cancelled.
func (e *encoder) checkCancelled() error {
	if e.words++; e.words%cancelCheckInterval != 0 {
		return nil
	}
	return e.ctx.Err()
}

func (e *encoder) part(word string) error {
	if at, seen := e.known[word]; seen {
		e.makeRoom(int(at[1] - at[0]))
		e.out = append(e.out, e.out[at[0]:at[1]]...)
		return nil
	}
	if err := e.spell(word); err != nil {
		return err
	}
	if err := e.merger.run(e.ctx); err != nil {
		return err
	}
	start, left := len(e.out), slices.DeleteFunc(e.merger.symbols, func(s symbol) bool { return s.id < 0 })
	e.makeRoom(len(left))
	for _, s := range left {
		e.out = append(e.out, int(s.id))
	}
	if len(e.known) < mostKnownWords {
		e.known[word] = [2]int32{int32(start), int32(len(e.out))}
	}
	return nil
}

// spell gives the merger a symbol for each character of a word.
func (e *encoder) spell(word string) error {
	e.merger.start(utf8.RuneCountInString(word))
	afterUnknown := false
	for start, r := range word {
		if e.appendKnown(word[start : start+utf8.RuneLen(r)]) {
			afterUnknown = false
			continue
		}
		unknown, ok := e.ids[e.Unknown]
		if !ok {
			return errLacking
		}
		if !afterUnknown || !e.FuseUnknown {
			e.merger.append(unknown)
		}
		afterUnknown = true
	}
	return nil
}

// appendKnown appends the token of a character, or those of its bytes, if the vocabulary has them.
func (e *encoder) appendKnown(character string) bool {
	if id, known := e.ids[character]; known {
		e.merger.append(id)
		return true
	}
	if !e.ByteFallback {
		return false
	}
	var ids [utf8.UTFMax]int32
	for i := range len(character) {
		id, known := e.ids[fmt.Sprintf("<0x%02X>", character[i])]
		if !known {
			return false
		}
		ids[i] = id
	}
	for _, id := range ids[:len(character)] {
		e.merger.append(id)
	}
	return true
}

// deriveMerges lists the merges of a vocabulary that only ranks its tokens, as those of tiktoken and
// SentencePiece do: they join any two neighbours that spell a token, the best ranked first. The tokens
// are valid UTF-8, and one that is empty takes no part.
//
// One merge for each token is enough. Wherever a token arises, no merge has crossed its ends, so its
// characters were merged as they are when it stands alone, and the last two parts are the same.
func deriveMerges(tokens []string, rank func(id int) int32) []merge {
	ids := indexOf(tokens)
	var token string
	var starts []int // of its characters, and then its end
	var m merger
	m.join = func(left, right int32) (mergeRule, bool) {
		part := token[starts[left]:starts[m.symbols[right].next]]
		id, known := ids[part]
		if !known || len(part) == len(token) {
			return mergeRule{}, false
		}
		return mergeRule{rank(int(id)), id}, true
	}
	type derived struct{ id, cut int32 }
	found := make([]derived, 0, len(tokens))
	for id := range tokens {
		token, starts = tokens[id], starts[:0]
		m.start(len(token))
		for start := range token {
			starts = append(starts, start)
			m.append(0)
		}
		starts = append(starts, len(token))
		_ = m.run(context.Background()) // It fails only if it is cancelled.
		count := int32(len(m.symbols))
		if count == 0 || m.symbols[0].next == count || m.symbols[m.symbols[0].next].next != count {
			continue // It is not left in two parts.
		}
		cut := int32(starts[m.symbols[0].next])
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
