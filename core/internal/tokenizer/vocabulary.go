package tokenizer

import (
	"slices"
	"strings"

	"depickle/internal/human"
)

// A Vocabulary is a BPE tokenizer in the terms that other programs have for one.
type Vocabulary struct {
	Tokens []Token // by id
	merges []merge
	// MergedAt has, for each token, the index of the first merge that makes it, or -1.
	MergedAt []int32

	// Patterns cut a text into words, one after another. ByteLevel then spells each byte as a character.
	Patterns  []string
	ByteLevel bool

	MarksSpaces  bool // a space becomes "▁"
	PrefixSpace  bool // a text gets a space before it
	PrefixIfNone bool // unless it starts with one
	PrefixOnce   bool // but not what follows an added token
	ByteFallback bool
	IgnoreMerges bool // a word that is a token is taken whole
	ComposesText bool // by Unicode's NFC
	TrimsSpaces  bool // a run of them becomes one, and none at either end

	// OtherSteps name what else happens to a text: "the normalizer Lowercase".
	OtherSteps []string

	Before, After []int // the ids that are put around a text
	Unknown       int   // -1 if there is none
}

// A Token is one entry of a vocabulary. An id that has none has an empty text.
type Token struct {
	Text    string
	Added   bool // it is found in a text before anything is merged
	Special bool

	StripLeft, StripRight, SingleWord, Normalized bool
}

// Vocabulary describes the tokenizer, or refuses one that cannot run here.
func (f *Found) Vocabulary() (*Vocabulary, error) {
	unmerged := *f.definition // The table of merges is large, and only needed to encode.
	unmerged.merges = nil
	t, err := compile(&unmerged)
	if err != nil {
		return nil, inFile(f.Source, err)
	}
	v := &Vocabulary{
		Tokens: make([]Token, f.size()), merges: f.merges, MergedAt: slices.Repeat([]int32{-1}, f.size()),
		ByteFallback: f.bpe.ByteFallback, IgnoreMerges: f.bpe.IgnoreMerges, Before: t.before, After: t.after, Unknown: f.id(f.unknown),
	}
	for id, token := range f.tokens {
		v.Tokens[id].Text = token
	}
	for _, a := range slices.Concat(f.userDefined, f.Added) {
		v.Tokens[a.ID] = Token{
			Text: a.Content, Added: true, Special: a.Special,
			StripLeft: a.StripLeft, StripRight: a.StripRight, SingleWord: a.SingleWord, Normalized: a.Normalized,
		}
	}
	for rank, m := range slices.Backward(f.merges) {
		ids, err := m.ids(rank, t.model.ids, "")
		if err != nil {
			return nil, inFile(f.Source, err)
		}
		v.MergedAt[ids[2]] = int32(rank)
	}
	for _, s := range f.Normalizer.flatten() {
		v.describeNormalizer(s)
	}
	if len(f.userDefined) == 0 || !f.bpe.IgnoreMerges { // Or else its one step finds those tokens.
		for _, s := range f.PreTokenizer.flatten() {
			v.describePreTokenizer(s)
		}
	}
	return v, nil
}

// Merges returns each as two tokens with a space between them. The first is applied first.
func (v *Vocabulary) Merges() []string {
	merges := make([]string, len(v.merges))
	for rank, m := range v.merges {
		merges[rank] = m[0] + " " + m[1]
	}
	return merges
}

func (v *Vocabulary) describeNormalizer(s *step) {
	switch replaced := valueOr(s.Pattern, pattern{}); {
	case s.Type == "NFC":
		v.ComposesText = true
	case s.Type == "Prepend" && s.Prepend == spaceMark:
		v.PrefixSpace = true
	case s.Type == "Replace" && replaced.String == " " && valueOr(s.Content, "") == spaceMark:
		v.MarksSpaces = true
	case s.Type == "Strip", slices.Contains([]string{`\A +`, ` {2,}`, spaceMark + `+\z`}, replaced.Regex):
		v.TrimsSpaces = true
	default:
		v.OtherSteps = append(v.OtherSteps, "the normalizer "+s.Type)
	}
}

func (v *Vocabulary) describePreTokenizer(s *step) {
	switch p := valueOr(s.splitPattern(), pattern{}); {
	case s.Type == "Split" && p.String == " " && v.MarksSpaces: // No space is left to find.
	case s.Type == "Digits", s.Type == "Split" && p.Regex != "" && s.keepsMatches():
		v.Patterns = append(v.Patterns, p.Regex)
	case s.Type == "Metaspace" && s.Replacement == spaceMark:
		v.PrefixIfNone, v.PrefixOnce = s.prependScheme() != "never", s.prependScheme() == "first"
		v.MarksSpaces, v.PrefixSpace = true, v.PrefixSpace || v.PrefixIfNone
	case s.Type == "ByteLevel":
		v.ByteLevel, v.PrefixSpace = true, valueOr(s.AddPrefixSpace, true)
		if valueOr(s.UseRegex, true) {
			v.Patterns = append(v.Patterns, gpt2Words)
		}
	default:
		v.OtherSteps = append(v.OtherSteps, strings.TrimSpace("the pre-tokenizer "+s.Type+" "+human.Clip(p.String+p.Regex, 200)))
	}
}

// keepsMatches reports whether each match of a Split is a word. The second spelling is for patterns that match all of a text.
func (s *step) keepsMatches() bool {
	return s.Behavior == "Isolated" || s.Behavior == "Removed" && valueOr(s.Invert, false)
}
