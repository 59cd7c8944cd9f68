package tokenizer

import (
	"cmp"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// Hints are what the model and the user say about the tokenizer.
type Hints struct {
	Rows   int64     // of the embedding
	GPT2   bool      // the trainer uses GPT-2's vocabulary, unless its files say otherwise
	Choice string    // the value of option.Tokenizer, or empty
	Config tree.Node // the model's, which may be absent
	// Converted says that the files lay beside a trainer's own checkpoint, where transformers never loaded them.
	Converted bool
}

// isQwen goes by the tokenizer's class, or else by the model.
func (h Hints) isQwen(class string) bool {
	return strings.HasPrefix(strings.ToLower(cmp.Or(class, textAt(h.Config, "model_type"))), "qwen")
}

// Info is what is known of a tokenizer, whether or not it runs.
type Info struct {
	Source   string // in words: "meta.pkl"
	Findings []diag.Diagnostic
	Template *Template // nil if there is none
	BOS, Pad int       // -1 if there is none
	EOS      []int     // each of them ends a text
}

// Found is a tokenizer that has been read, though not made ready to run.
type Found struct {
	Info
	*definition
	file     source.File // none for the built-in vocabulary
	kind     *kind
	settings tree.Node // the tokenizer_config.json that came along
}

// A kind is a format that holds a tokenizer in one file.
type kind struct {
	// matches judges by the name and the start of the text.
	matches func(name string, head []byte) bool
	// read returns nil if the file turns out to be something else.
	read func(source.File, Hints) (*definition, error)
}

var (
	tokenizerJSON = &kind{isTokenizerJSON, readTokenizerJSON}
	sentencePiece = &kind{isSentencePiece, readSentencePiece}
	rankFile      = &kind{isRankFile, readRankFile}
	characters    = &kind{isPickle, readCharacters}

	kinds = []*kind{tokenizerJSON, sentencePiece, rankFile, characters}
)

// kindOf returns nil for a file that holds no tokenizer.
func kindOf(file source.File) *kind {
	head := make([]byte, 512)
	size, _ := io.ReadFull(source.TextReader(io.NewSectionReader(file, 0, file.Size)), head) // A short file is judged by what it has.
	for _, k := range kinds {
		if k.matches(path.Base(file.Name), head[:size]) {
			return k
		}
	}
	return nil
}

// CheckChoice refuses a value that option.Tokenizer does not have.
func CheckChoice(choice string) error {
	if choice == "" || choice == option.TokenizerGPT2 || choice == option.TokenizerNone {
		return nil
	}
	return diag.Asking(diag.Errorf("bad-option", "Choose gpt2 or none. To use another tokenizer, add its file.",
		"there is no built-in tokenizer called %q", human.Clip(choice, 60)), question())
}

func question() *diag.Question {
	return diag.Ask(option.Tokenizer, option.TokenizerGPT2, option.TokenizerNone)
}

// Locate reads the tokenizer that Find would return. There has to be a checkpoint.
func Locate(hints Hints, from ...*checkpoint.Checkpoint) (*Found, error) {
	switch hints.Choice {
	case "":
	case option.TokenizerNone:
		return nil, diag.Asking(none("To have one, leave that choice out (--tokenizer).", "no tokenizer was wanted"), question())
	case option.TokenizerGPT2:
		if hints.Rows < gpt2Size {
			err := diag.Errorf("tokenizer-too-large", "Leave that choice out (--tokenizer), and add the model's own tokenizer.",
				"GPT-2's vocabulary has %s tokens, and the embedding has only %s", human.Int(gpt2Size), human.Count(hints.Rows, "row"))
			return nil, diag.Asking(err, question())
		}
		return withBuiltIn(&checkpoint.Checkpoint{}, hints)
	default:
		return nil, CheckChoice(hints.Choice)
	}
	for _, c := range from {
		found, err := locateIn(c, hints)
		if err != nil {
			return nil, err
		}
		if found != nil {
			if err := found.complete(c, hints, from); err != nil {
				return nil, err
			}
			return found, nil
		}
	}
	return assume(hints, from)
}

// withBuiltIn returns GPT-2's tokenizer, with the settings that a checkpoint has for it.
func withBuiltIn(c *checkpoint.Checkpoint, hints Hints) (*Found, error) {
	found := &Found{Info: Info{Source: "GPT-2's built-in vocabulary"}, definition: new(builtIn())}
	return found, found.complete(c, hints, nil)
}

// assume stands in for a tokenizer that no file holds.
func assume(hints Hints, from []*checkpoint.Checkpoint) (*Found, error) {
	if name := otherVocabulary(from); name != "" {
		return nil, none("Add the rest of that tokenizer's files, or its tokenizer.json.", "%s cannot be read by itself", name)
	}
	if hints.GPT2 && isPadded(gpt2Size, hints.Rows) {
		found, err := withBuiltIn(from[len(from)-1], hints)
		if err != nil {
			return nil, err
		}
		assumed := diag.Infof("assumed-tokenizer",
			"If the model was trained with another, add that tokenizer's file, or do without one (--tokenizer none).",
			"No tokenizer came with the checkpoint. GPT-2's is assumed, because it is the usual one and fits the embedding's %s rows.",
			human.Int(hints.Rows)).By(diag.Heuristic)
		assumed.Question = question()
		found.Findings = append(found.Findings, assumed)
		return found, nil
	}
	other := "the tokenizer.model of SentencePiece or Llama 3"
	if hints.GPT2 {
		other = "for a character model nanoGPT's " + tablePath(from)
	}
	fix := "Add the file of the tokenizer that it was trained with: tokenizer.json, or " + other + "."
	const cause = "no tokenizer came with the checkpoint"
	if hints.Rows < gpt2Size || hints.Rows > gpt2Size+mostPadding {
		return nil, none(fix, cause)
	}
	return nil, diag.Asking(none(fix+" If that is GPT-2's, it is built in (--tokenizer gpt2).", cause), question())
}

// tablePath says where nanoGPT keeps the meta.pkl of a run.
func tablePath(from []*checkpoint.Checkpoint) string {
	dataset := "DATASET"
	for _, c := range from {
		if c.Main != nil {
			dataset = cmp.Or(textAt(c.Main.Root, "config", "dataset"), dataset)
		}
	}
	return "data/" + human.Clip(dataset, 80) + "/meta.pkl"
}

// otherVocabulary names a file that rules out GPT-2's vocabulary, although it is not read here.
func otherVocabulary(from []*checkpoint.Checkpoint) string {
	for _, c := range from {
		for _, name := range []string{vocabName, mergesName, "vocab.txt", "tekken.json", "tokenizer.model", "spiece.model"} {
			if has(c, name) {
				return name
			}
		}
	}
	return ""
}

func has(c *checkpoint.Checkpoint, name string) bool {
	_, ok := c.File(name)
	return ok
}

// locateIn returns nil if the checkpoint has no tokenizer. It prefers the files that transformers would.
func locateIn(c *checkpoint.Checkpoint, hints Hints) (*Found, error) {
	if file, ok := c.File(JSONName); ok {
		return read(file, tokenizerJSON, hints)
	}
	class, _ := classOf(c)
	if classFiles[class] == nil {
		return nil, unsupported("a tokenizer that is loaded by %s and has no tokenizer.json", human.Clip(class, 60))
	}
	vocab, hasVocab := c.File(vocabName)
	merges, hasMerges := c.File(mergesName)
	if hasVocab && hasMerges {
		d, err := readVocabAndMerges(vocab, merges, hints.isQwen(class))
		if err != nil {
			return nil, err
		}
		return &Found{Info: Info{Source: vocabName}, definition: d, file: vocab}, nil
	}
	var candidates []*Found
	var firstErr error
	for _, file := range c.Files {
		k := kindOf(file)
		if k == nil {
			continue
		}
		found, err := read(file, k, hints)
		firstErr = cmp.Or(firstErr, err)
		if found != nil && !slices.ContainsFunc(candidates, found.equals) {
			candidates = append(candidates, found)
		}
	}
	return choose(candidates, firstErr, hints.Rows)
}

func read(file source.File, k *kind, hints Hints) (*Found, error) {
	d, err := k.read(file, hints)
	if err != nil {
		return nil, &UnreadError{file, err}
	}
	if d == nil {
		return nil, nil
	}
	return &Found{Info: Info{Source: human.Clip(path.Base(file.Name), 200)}, definition: d, file: file, kind: k}, nil
}

func (f *Found) equals(other *Found) bool {
	return f.kind == other.kind && slices.Equal(f.tokens, other.tokens) && slices.Equal(f.merges, other.merges)
}

// choose takes the one candidate, or of several the one whose size is the embedding's. A file
// that could not be read may be the right one, so it gives way only to one of the right size.
func choose(candidates []*Found, unread error, rows int64) (*Found, error) {
	fitting := slices.DeleteFunc(slices.Clone(candidates), func(f *Found) bool { return !isPadded(f.Size(), rows) })
	switch {
	case len(fitting) == 1:
		return fitting[0], nil
	case unread != nil || len(candidates) == 0:
		return nil, unread
	case len(candidates) == 1:
		return candidates[0], nil
	}
	names := make([]string, len(candidates))
	for i, f := range candidates {
		names[i] = fmt.Sprintf("%s (%s)", f.Source, human.Count(f.Size(), "token"))
	}
	return nil, none("Give the checkpoint with only the tokenizer that it was trained with.",
		"the embedding's %s do not tell which tokenizer is the model's: %s", human.Count(rows, "row"), human.List(names, 6))
}

// complete adds what the files around the tokenizer say.
func (f *Found) complete(c *checkpoint.Checkpoint, hints Hints, all []*checkpoint.Checkpoint) error {
	settings, settingsErr := c.JSON(ConfigName)
	specials, specialsErr := c.JSON("special_tokens_map.json")
	added, addedErr := c.JSON("added_tokens.json")
	if err := cmp.Or(settingsErr, specialsErr, addedErr); err != nil {
		return err
	}
	f.settings = settings
	class, _ := classOf(c)
	if err := f.applySettings(class, specials, added); err != nil {
		return inFile(ConfigName, err)
	}
	configs := []tree.Node{hints.Config}
	for _, other := range all {
		generation, _ := other.JSON(GenerationName) // The tokenizer does without it.
		configs = append(configs, generation)
	}
	f.nameSpecialTokens(configs...)
	if f.Template = findTemplate(append(slices.Clip(all), c)); f.Template != nil {
		f.nameTokens(class, specials)
	}
	if f.kind == rankFile && f.Size() != gpt2Size {
		f.Findings = append(f.Findings, diag.Infof("assumed-tokenizer", "If the model was trained with others, add its tokenizer.json.",
			"A rank file records neither how a text is cut into words nor any special token. Llama 3's are assumed.").At(f.Source).By(diag.Heuristic))
	}
	f.checkSize(hints.Rows)
	return nil
}

func textAt(n tree.Node, keys ...string) string {
	text, _ := n.Get(keys...).Text()
	return text
}

// Trainers pad an embedding to a multiple of a power of two, from 8 to this.
const mostPadding = 1024

// isPadded reports whether an embedding has one row for each token, and otherwise only padding.
func isPadded(tokens int, rows int64) bool {
	for multiple := int64(8); multiple <= mostPadding; multiple *= 2 {
		if rows == (int64(tokens)+multiple-1)/multiple*multiple {
			return true
		}
	}
	return rows == int64(tokens)
}

// checkSize doubts a tokenizer that does not match the embedding. Those in transformers' own files
// often have spare rows, which are kept for tokens to come.
func (f *Found) checkSize(rows int64) {
	isNative := f.kind == tokenizerJSON || f.Source == vocabName
	switch size := f.Size(); {
	case rows <= 0:
	case int64(size) > rows:
		f.Findings = append(f.Findings, tooManyTokens(f.Source, size, rows))
	case !isNative && !isPadded(size, rows):
		f.Findings = append(f.Findings, diag.Warnf("tokenizer-too-small",
			"Check that this is the tokenizer that the model was trained with: with another, it loads and writes nonsense.",
			"The tokenizer has %s tokens and the embedding has %s rows, which padding does not explain.",
			human.Int(size), human.Int(rows)).At(f.Source).By(diag.Heuristic))
	}
}

func tooManyTokens(file string, tokens int, rows int64) diag.Diagnostic {
	return diag.Warnf("tokenizer-too-large",
		"Check that this is the model's own tokenizer. If tokens were added to it, use the weights that were resized for them.",
		"The tokenizer has %s tokens, but the embedding has only %s rows. A text with one of the higher ids makes the model fail.",
		human.Int(tokens), human.Int(rows)).At(file)
}
