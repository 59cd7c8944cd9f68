package tokenizer

import (
	"bytes"
	"encoding/json"
	"path"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

// This file gives a tokenizer to other programs: as the files of transformers, or as a vocabulary.

// The files that transformers reads.
const (
	JSONName       = "tokenizer.json"
	ConfigName     = "tokenizer_config.json"
	GenerationName = "generation_config.json"

	vocabName, mergesName = "vocab.json", "merges.txt"
)

// plainClass runs tokenizer.json as it is. The classes of GPT-2 and Llama, which transformers 5 falls
// back on, keep only its vocabulary and merges, and so lose a character model's spaces.
const plainClass = "PreTrainedTokenizerFast"

// FileName returns the base name of the file that the tokenizer was read from, or "." for the built-in one.
func (f *Found) FileName() string { return path.Base(f.file.Name) }

// Spells reports whether every character of a text has a token.
func (f *Found) Spells(text string) bool {
	lacks := func(character rune) bool { return f.id(string(character)) < 0 }
	return f.bpe.ByteFallback || !strings.ContainsFunc(text, lacks)
}

// IsCharacters reports whether each token is one character, and no other character has an id.
func (f *Found) IsCharacters() bool { return f.kind == characters }

// Files returns tokenizer_config.json, for a model that takes so many tokens at once, and tokenizer.json unless that was the source.
func (f *Found) Files(context int64) ([]source.File, error) {
	config, err := tree.WriteJSON(f.config(context))
	if err != nil || f.FileName() == JSONName {
		return []source.File{source.Bytes(ConfigName, config)}, err
	}
	vocabulary, err := f.jsonFile()
	return []source.File{vocabulary, source.Bytes(ConfigName, config)}, err
}

func (f *Found) jsonFile() (source.File, error) {
	if f.kind == tokenizerJSON {
		renamed := f.file
		renamed.Name = JSONName
		return tree.NormalizeJSON(renamed)
	}
	data, err := f.tokenizerJSON()
	return source.Bytes(JSONName, data), err
}

// config keeps what an earlier tokenizer_config.json had, such as a chat template.
func (f *Found) config(context int64) tree.Node {
	config := tree.Copy(f.settings)
	config.Put("tokenizer_class", plainClass)
	for _, role := range f.roles() {
		if *role.token != "" {
			config.Put(role.key, *role.token)
		}
	}
	if !f.settings.Get("model_max_length").IsSet() {
		config.Put("model_max_length", context)
	}
	config.Put("clean_up_tokenization_spaces", false)
	// transformers 4 would add token_type_ids, which GPT-2 adds to its embeddings and Llama refuses.
	config.Put("model_input_names", tree.Sequence(tree.List, tree.Of("input_ids"), tree.Of("attention_mask")))
	return tree.Of(config)
}

// tokenizerJSON writes the definition, with one token or merge on each line.
func (d *definition) tokenizerJSON() ([]byte, error) {
	around := d.pipeline
	around.Added = append([]addedToken{}, d.Added...) // The library does not take null.
	var head bytes.Buffer
	encoder := json.NewEncoder(&head)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(struct {
		Version    string `json:"version"`
		Truncation any    `json:"truncation"`
		Padding    any    `json:"padding"`
		pipeline
		Model bpeSettings `json:"model"`
	}{Version: "1.0", pipeline: around, Model: d.bpe})
	if err != nil {
		return nil, err
	}
	const bytesPerToken = 44
	out := make([]byte, 0, head.Len()+bytesPerToken*len(d.tokens))
	out = append(out, bytes.TrimSuffix(head.Bytes(), []byte("\n  }\n}\n"))...)

	out = append(out, ",\n    \"vocab\": {"...)
	for id, token := range d.tokens {
		if token != "" {
			out = append(tree.AppendJSONString(append(out, '\n'), token), ": "...)
			out = append(strconv.AppendInt(out, int64(id), 10), ',')
		}
	}
	out = append(bytes.TrimSuffix(out, []byte(",")), "\n    },\n    \"merges\": ["...)
	for _, m := range d.merges {
		out = append(tree.AppendJSONString(append(out, "\n["...), m[0]), ", "...)
		out = append(tree.AppendJSONString(out, m[1]), "],"...)
	}
	return append(bytes.TrimSuffix(out, []byte(",")), "\n    ]\n  }\n}\n"...), nil
}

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
		Tokens: make([]Token, f.Size()), merges: f.merges, MergedAt: slices.Repeat([]int32{-1}, f.Size()),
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
