package export

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"depickle/core/internal/format/gguf"
	"depickle/core/internal/tokenizer"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// The types of token, as GGUF numbers them.
const (
	normalToken = 1 + iota
	unknownToken
	controlToken
	userToken
	unusedToken
	byteToken
)

// llama.cpp's kinds of tokenizer.
const (
	byteLevelBPE  = "gpt2"
	sentencePiece = "llama"
	longestMatch  = "rwkv"
)

// The pieces of the patterns that cut a text into words.
const (
	spaceRuns    = `\s+(?!\S)|\s+`
	contractions = `(?i:'s|'t|'re|'ve|'m|'ll|'d)`
	lead         = `[^\r\n\p{L}\p{N}]?`
	upper, lower = `[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]`, `[\p{Ll}\p{Lm}\p{Lo}\p{M}]`
	lineEnds     = `|\s*[\r\n]+|` + spaceRuns

	gpt2Words   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|` + spaceRuns
	llama3Words = contractions + `|` + lead + `\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*` + lineEnds
	qwenWords   = contractions + `|` + lead + `\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*` + lineEnds
	qwen35Words = contractions + `|` + lead + `[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*` + lineEnds
	tekkenWords = lead + upper + `*` + lower + `+|` + lead + upper + `+` + lower + `*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*` + lineEnds
	gpt4oWords  = lead + upper + `*` + lower + `+` + contractions + `?|` + lead + upper + `+` + lower + `*` + contractions +
		`?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*` + lineEnds
)

// preTokenizers are llama.cpp's names for the ways to cut a text. Its own converter tells them apart by
// the ids of a sample, and so fails on a tokenizer that was retrained or extended. The patterns stay the same.
var preTokenizers = []struct {
	name         string
	patterns     []string
	ignoreMerges bool
}{
	{"gpt-2", []string{gpt2Words}, false},
	{"smollm", []string{`\p{N}`, gpt2Words}, false},
	{"llama-bpe", []string{llama3Words}, true},
	{"dbrx", []string{llama3Words}, false},
	{"qwen2", []string{qwenWords}, false},
	{"qwen35", []string{qwen35Words}, false},
	{"tekken", []string{tekkenWords}, true},
	{"gpt-4o", []string{gpt4oWords}, false},
}

// A ggufTokenizer is a model's tokenizer as llama.cpp can run it.
type ggufTokenizer struct {
	*tokenizer.Vocabulary
	kind, pre string
	texts     []string // by id, for every row of the embedding
	types     []int32
	ends      []int // the first is the one that the template calls eos_token
	bos, pad  int   // -1 if there is none
	template  *tokenizer.Template
	findings  []diag.Diagnostic
}

func refuseTokenizer(format string, args ...any) error {
	return diag.Errorf("unsupported-tokenizer", fixNoGGUF, "llama.cpp cannot run this tokenizer: it has %s", fmt.Sprintf(format, args...))
}

// differs warns of texts that get other tokens. Files that llama.cpp's own converter makes have the same limits.
func (t *ggufTokenizer) differs(format string, args ...any) {
	t.findings = append(t.findings, diag.Warnf("tokenizer-differs", "Such a text gets other tokens there than in transformers.", format, args...))
}

func newGGUFTokenizer(found *tokenizer.Found, rows int) (*ggufTokenizer, error) {
	v, err := found.Vocabulary()
	if err = cmp.Or(err, found.Template.Damage()); err != nil {
		return nil, err
	}
	t := &ggufTokenizer{Vocabulary: v, ends: slices.Clone(found.EOS), bos: found.BOS, pad: found.Pad, template: found.Template}
	if len(v.Before) > 0 {
		t.bos = v.Before[0]
	}
	switch {
	case len(v.OtherSteps) > 0:
		return nil, refuseTokenizer("%s", human.List(v.OtherSteps, 3))
	case len(v.Before) > 1 || len(v.After) > 1 || len(v.After) == 1 && slices.Index(t.ends, v.After[0]) != 0:
		return nil, refuseTokenizer("a post-processor that adds more than a start token and an end token")
	case len(v.Tokens) > rows:
		return nil, diag.Errorf("tokenizer-too-large", "Add the tokenizer that the model was trained with.",
			"the tokenizer has %s, and the embedding only %s", human.Count(len(v.Tokens), "token"), human.Count(rows, "row"))
	}
	if err := cmp.Or(t.chooseKind(), t.listTokens(rows)); err != nil {
		return nil, err
	}
	t.noteDifferences()
	return t, nil
}

func (t *ggufTokenizer) chooseKind() error {
	if !t.ByteLevel {
		t.kind, t.pre = sentencePiece, "default"
		if len(t.Patterns) > 0 {
			return refuseTokenizer("the pre-tokenizer pattern %s without byte-level BPE", human.Clip(t.Patterns[0], 200))
		}
		return nil
	}
	if t.PrefixSpace || t.MarksSpaces {
		return refuseTokenizer("byte-level BPE with add_prefix_space, or with a mark for spaces")
	}
	t.kind = byteLevelBPE
	sameMerging := false
	for _, known := range preTokenizers {
		if slices.Equal(known.patterns, t.Patterns) && !sameMerging {
			t.pre, sameMerging = known.name, known.ignoreMerges == t.IgnoreMerges
		}
	}
	if t.pre == "" {
		return refuseTokenizer("a pre-tokenizer whose pattern is unknown there: %s", human.Clip(cmp.Or(strings.Join(t.Patterns, " then "), "none"), 400))
	}
	if !sameMerging {
		t.differs("With this pattern llama.cpp does not follow the tokenizer's ignore_merges, which matters for a word that is a token which no merges lead to.")
	}
	return nil
}

var byteText = regexp.MustCompile(`^<0x[0-9A-F]{2}>$`)

func (t *ggufTokenizer) listTokens(rows int) error {
	t.texts, t.types = make([]string, rows), make([]int32, rows)
	for id := range rows {
		if id >= len(t.Tokens) || t.Tokens[id].Text == "" {
			t.texts[id], t.types[id] = fmt.Sprintf("[PAD%d]", id), unusedToken
		} else {
			t.texts[id], t.types[id] = t.spell(id)
		}
	}
	sorted := slices.Sorted(slices.Values(t.texts))
	for i := 1; i < rows; i++ {
		if sorted[i] == sorted[i-1] {
			return refuseTokenizer("two ids for the token %q", human.Clip(sorted[i], 60))
		}
	}
	return nil
}

// spell returns a token's text and type. llama.cpp looks for an added token in the text as it is, and for any other once spaces are marked.
func (t *ggufTokenizer) spell(id int) (string, int32) {
	switch token := t.Tokens[id]; {
	case id == t.Unknown && t.kind == sentencePiece:
		return token.Text, unknownToken
	case t.ByteFallback && byteText.MatchString(token.Text):
		return token.Text, byteToken
	case token.Special:
		return token.Text, controlToken
	case token.Added && t.MarksSpaces && strings.Contains(token.Text, "▁") && t.MergedAt[id] >= 0:
		return token.Text, normalToken
	case token.Added && t.MarksSpaces:
		return strings.ReplaceAll(token.Text, "▁", " "), userToken
	case token.Added:
		return token.Text, userToken
	case t.kind == sentencePiece && !t.MarksSpaces:
		return strings.ReplaceAll(token.Text, " ", "▁"), normalToken
	default:
		return token.Text, normalToken
	}
}

// stripsAsPhi3 reports whether the added tokens swallow the white space after them as Phi-3's do, which llama.cpp does for a model of that name.
func (t *ggufTokenizer) stripsAsPhi3() bool {
	others := []string{"<unk>", "<s>", "<|endoftext|>"}
	lacks := func(text string) bool { return !slices.Contains(t.texts, text) }
	return !slices.ContainsFunc(append(others, "</s>"), lacks) && !slices.ContainsFunc(t.Tokens, func(token tokenizer.Token) bool {
		return token.Added && token.StripRight == slices.Contains(others, token.Text)
	})
}

func (t *ggufTokenizer) noteDifferences() {
	var unusual []string
	phi3 := t.stripsAsPhi3()
	for _, token := range t.Tokens {
		takesSpace := token.Normalized && t.PrefixSpace && !t.PrefixIfNone // The normalizer has put one before the token itself.
		if takesSpace || token.StripLeft || token.StripRight && !phi3 || token.SingleWord {
			unusual = append(unusual, token.Text)
		}
	}
	if len(unusual) > 0 {
		t.differs("llama.cpp ignores an added token's lstrip, rstrip, single_word and normalized, which matters for the spaces around %s.", human.List(unusual, 3))
	}
	if t.TrimsSpaces {
		t.differs("llama.cpp keeps spaces that this tokenizer drops: repeated ones, or those at the ends of a text.")
	}
	if t.PrefixOnce && t.template != nil {
		t.differs("llama.cpp puts a space after each special token of a conversation, and this tokenizer only at the start of a text.")
	}
	if t.PrefixIfNone {
		t.findings = append(t.findings, diag.Infof("tokenizer-differs", "",
			"llama.cpp puts a space before a text even if that starts with one, which this tokenizer does not."))
	}
	if t.ComposesText {
		t.findings = append(t.findings, diag.Infof("tokenizer-differs", "Nearly all text is in that form already.",
			"llama.cpp does not bring a text into Unicode's composed form (NFC), as this tokenizer does."))
	}
	if t.kind == sentencePiece && !t.ByteFallback {
		t.findings = append(t.findings, diag.Infof("unknown-character", "", "llama.cpp fails on a text with a character that has no token."))
	}
}

// settleEnd is for a model without an end token. llama.cpp would take an ordinary token for one, such as "!" or ",", and
// stop there. So it is given one that the model does not produce. Failing that, one kind of tokenizer has no such default.
func (t *ggufTokenizer) settleEnd() {
	if len(t.ends) > 0 {
		return
	}
	never := max(slices.Index(t.types, unusedToken), t.Unknown)
	if never < 0 && (t.ByteLevel || t.ByteFallback) { // No UTF-8 has this byte.
		never = slices.Index(t.texts, map[bool]string{true: "ÿ", false: "<0xFF>"}[t.ByteLevel])
	}
	// That kind hangs on a character of several bytes that has no token, if it knows another that starts alike.
	isASCII := func(token tokenizer.Token) bool {
		return len(token.Text) == 1 && token.Text[0] <= unicode.MaxASCII && !token.Added
	}
	switch {
	case never >= 0:
		t.ends = []int{never}
	case t.kind == sentencePiece && !t.MarksSpaces && !slices.ContainsFunc(t.Tokens, func(token tokenizer.Token) bool { return !isASCII(token) }):
		t.kind = longestMatch
		for id, token := range t.Tokens {
			t.texts[id] = strings.ReplaceAll(token.Text, `\`, `\\`)
		}
	default:
		t.ends = []int{len(t.texts) - 1}
		t.findings = append(t.findings, diag.Warnf("no-end-token", "To go on past it, start llama.cpp with --ignore-eos.",
			"The model has no end token, and llama.cpp needs one. It will stop at the last token, %q.", t.texts[t.ends[0]]))
	}
}

// endsKnownByName stop llama.cpp whatever the file says.
var endsKnownByName = []string{"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>"}

// metadata returns the tokenizer's keys.
func (t *ggufTokenizer) metadata() (all []gguf.KeyValue) {
	set := func(key string, value any) {
		all = append(all, gguf.KeyValue{Key: "tokenizer.ggml." + key, Value: value})
	}
	setID := func(role string, id int) {
		if id >= 0 {
			set(role+"_token_id", uint32(id))
		}
	}
	set("model", t.kind)
	set("pre", t.pre)
	set("tokens", t.texts)
	set("token_type", t.types)
	if t.kind == byteLevelBPE {
		set("merges", t.Merges())
	} else {
		set("scores", t.scores())
		set("add_space_prefix", t.PrefixSpace)
	}
	set("add_bos_token", len(t.Before) > 0)
	set("add_eos_token", len(t.After) > 0)
	setID("unknown", t.Unknown)
	setID("padding", t.pad)
	if len(t.ends) > 0 {
		t.setEnds(set, setID)
	}
	if t.template != nil {
		all = append(all, gguf.KeyValue{Key: "tokenizer.chat_template", Value: t.template.Source})
	}
	return all
}

// setEnds names the end tokens for llama.cpp, which has three keys, and for Ollama, which has a list. Both have
// defaults that are ordinary tokens of another vocabulary, so the start and the end of a turn are always named.
func (t *ggufTokenizer) setEnds(set func(string, any), setID func(string, int)) {
	bos, list := t.bos, make([]int32, len(t.ends))
	if bos < 0 {
		bos = t.ends[0]
	}
	for i, id := range t.ends {
		list[i] = int32(id)
	}
	setID("bos", bos)
	setID("eos", t.ends[0])
	set("eos_token_ids", list)
	others := slices.DeleteFunc(slices.Clone(t.ends[1:]), func(id int) bool { return slices.Contains(endsKnownByName, t.texts[id]) })
	setID("eot", append(others, t.ends[len(t.ends)-1])[0])
	if len(others) > 1 {
		setID("eom", others[1])
	}
	if len(others) > 2 {
		t.findings = append(t.findings, diag.Warnf("too-many-end-tokens", "Give llama.cpp the others as stop words.",
			"llama.cpp takes three end tokens from a file, and will not stop at %q.", human.Clip(t.texts[others[2]], 60)))
	}
}

// scores put the merges in order: llama.cpp joins whichever neighbours make the token of the highest score.
func (t *ggufTokenizer) scores() []float32 {
	scores := slices.Repeat([]float32{-float32(slices.Max(t.MergedAt) + 2)}, len(t.texts))
	for id, rank := range t.MergedAt {
		if rank >= 0 {
			scores[id] = -float32(rank + 1)
		}
	}
	return scores
}
