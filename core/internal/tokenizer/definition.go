package tokenizer

import (
	"cmp"
	"slices"
)

// A definition is a tokenizer in the terms of tokenizer.json. Every reader makes one,
// so that the code which encodes a text and the file that is written cannot disagree.
type definition struct {
	pipeline
	bpe    bpeSettings
	tokens []string // by id, and empty where no token has that id
	merges []merge  // the first is applied first

	// The special tokens that the source itself names.
	bos, eos, unknown, pad string
	endsOfTurn             []string     // end a text as eos does
	userDefined            []addedToken // SentencePiece's symbols, which transformers takes as added tokens

	splitsSpecials bool // a special token that a text spells out is plain text
}

// A pipeline is what happens around the BPE model.
type pipeline struct {
	Added         []addedToken `json:"added_tokens"`
	Normalizer    *step        `json:"normalizer"`
	PreTokenizer  *step        `json:"pre_tokenizer"`
	PostProcessor *step        `json:"post_processor"`
	Decoder       *step        `json:"decoder"`
}

type bpeSettings struct {
	Type         string `json:"type"`
	Unknown      string `json:"unk_token,omitempty"`
	Prefix       string `json:"continuing_subword_prefix,omitempty"`
	Suffix       string `json:"end_of_word_suffix,omitempty"`
	FuseUnknown  bool   `json:"fuse_unk"`
	ByteFallback bool   `json:"byte_fallback"`
	IgnoreMerges bool   `json:"ignore_merges"` // a word that is a token is taken whole
}

// A merge is the two tokens that are joined.
type merge [2]string

// An addedToken is found in a text before anything else is done to it.
type addedToken struct {
	ID         int    `json:"id"`
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"`
	StripLeft  bool   `json:"lstrip"`
	StripRight bool   `json:"rstrip"`
	Normalized bool   `json:"normalized"`
	Special    bool   `json:"special"`
}

// A step is a normalizer, pre-tokenizer, post-processor or decoder. Its type says which fields it has.
type step struct {
	Type string `json:"type"`

	Normalizers   []*step `json:"normalizers,omitempty"`
	PreTokenizers []*step `json:"pretokenizers,omitempty"`
	Processors    []*step `json:"processors,omitempty"`
	Decoders      []*step `json:"decoders,omitempty"`

	Pattern          *pattern `json:"pattern,omitempty"`
	Content          *string  `json:"content,omitempty"`
	Prepend          string   `json:"prepend,omitempty"`
	StripLeft        bool     `json:"strip_left,omitempty"`
	StripRight       bool     `json:"strip_right,omitempty"`
	Behavior         string   `json:"behavior,omitempty"`
	Invert           *bool    `json:"invert,omitempty"`
	AddPrefixSpace   *bool    `json:"add_prefix_space,omitempty"`
	TrimOffsets      *bool    `json:"trim_offsets,omitempty"`
	UseRegex         *bool    `json:"use_regex,omitempty"`
	Replacement      string   `json:"replacement,omitempty"`
	PrependScheme    string   `json:"prepend_scheme,omitempty"`
	Split            *bool    `json:"split,omitempty"`
	IndividualDigits bool     `json:"individual_digits,omitempty"`
	Start            *int     `json:"start,omitempty"`
	Stop             *int     `json:"stop,omitempty"`

	Single        []templatePart           `json:"single,omitempty"`
	Pair          []templatePart           `json:"pair,omitempty"`
	SpecialTokens map[string]templateToken `json:"special_tokens,omitempty"`
}

type pattern struct {
	String string `json:"String,omitempty"`
	Regex  string `json:"Regex,omitempty"`
}

// A templatePart is a special token, or the place of the text.
type templatePart struct {
	SpecialToken *templateRef `json:"SpecialToken,omitempty"`
	Sequence     *templateRef `json:"Sequence,omitempty"`
}

type templateRef struct {
	ID     string `json:"id"`
	TypeID int    `json:"type_id"`
}

type templateToken struct {
	ID     string   `json:"id"`
	IDs    []int    `json:"ids"`
	Tokens []string `json:"tokens"`
}

// flatten lists the steps of a sequence in order. A step that is absent has none.
func (s *step) flatten() (steps []*step) {
	if s == nil {
		return nil
	}
	if s.Type != "Sequence" {
		return []*step{s}
	}
	for _, inner := range slices.Concat(s.Normalizers, s.PreTokenizers, s.Processors, s.Decoders) {
		steps = append(steps, inner.flatten()...)
	}
	return steps
}

// valueOr returns a field that the file may leave out.
func valueOr[T any](field *T, fallback T) T {
	if field == nil {
		return fallback
	}
	return *field
}

func replace(what pattern, with string) *step {
	return &step{Type: "Replace", Pattern: &what, Content: &with}
}

func isolate(regex string) *step {
	return &step{Type: "Split", Pattern: &pattern{Regex: regex}, Behavior: "Isolated", Invert: new(false)}
}

// Size returns one more than the highest id.
func (d *definition) Size() int {
	size := len(d.tokens)
	for _, token := range d.Added {
		size = max(size, token.ID+1)
	}
	return size
}

// id returns -1 for a text that is no token.
func (d *definition) id(token string) int {
	if token == "" {
		return -1
	}
	for _, added := range d.Added {
		if added.Content == token {
			return added.ID
		}
	}
	return slices.Index(d.tokens, token)
}

// add puts tokens in the place of those that had their ids.
func (d *definition) add(tokens ...addedToken) {
	all := slices.Concat(tokens, d.Added)
	slices.SortStableFunc(all, func(a, b addedToken) int { return cmp.Compare(a.ID, b.ID) })
	d.Added = slices.CompactFunc(all, func(a, b addedToken) bool { return a.ID == b.ID })
}

// surround has every text begin with one token and end with another. Either may be empty.
func (d *definition) surround(start, end string) {
	specials := map[string]templateToken{}
	text := func(name string, typeID int) (parts []templatePart) {
		for i, token := range []string{start, "", end} {
			if id := d.id(token); id >= 0 {
				specials[token] = templateToken{ID: token, IDs: []int{id}, Tokens: []string{token}}
				parts = append(parts, templatePart{SpecialToken: &templateRef{token, typeID}})
			} else if i == 1 {
				parts = append(parts, templatePart{Sequence: &templateRef{name, typeID}})
			}
		}
		return parts
	}
	d.PostProcessor = &step{
		Type: "TemplateProcessing", Single: text("A", 0), Pair: slices.Concat(text("A", 0), text("B", 1)), SpecialTokens: specials,
	}
	if len(specials) == 0 {
		d.PostProcessor = nil
	}
}
