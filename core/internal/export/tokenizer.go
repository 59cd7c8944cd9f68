package export

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tokenizer"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

var (
	unusedTokenizer = diag.Diagnostic{
		Severity: diag.Info, Code: "unused-option",
		Message: "The choice of tokenizer is not used, because this output is no whole GPT-2 or Llama for transformers.",
	}
	tokenizerFile = regexp.MustCompile(`^(tokenizer|vocab|merges|tekken|special_tokens_map|added_tokens|chat_template)|\.(model|tiktoken)$`)
)

// A textPlan says how a language model's folder turns text into ids.
type textPlan struct {
	config  hf.Config
	found   *tokenizer.Found // nil if there is none, or if the one that came along was not read
	usable  bool             // transformers will load a tokenizer
	isMade  bool             // its files are made here
	written []source.File    // in the place of any that came along under their names
	unread  string           // the name of a tokenizer that is carried over although it cannot be converted
}

// planText gives a model of a known family what it needs to take a text and continue it.
func (f *finishing) planText(l loader, verdict *hf.FitResult) error {
	if err := tokenizer.CheckChoice(f.Tokenizer); err != nil {
		return err
	}
	config, isKnown := hf.FamilyOf(f.config)
	if !isKnown || l != transformers || f.Plain || verdict.Verdict == diag.DoesNotFit {
		if f.Tokenizer != "" {
			f.note(unusedTokenizer)
		}
		return nil
	}
	f.text = &textPlan{config: config}
	if err := f.planTokenizer(); err != nil {
		return err
	}
	return f.planGeneration(verdict.Class == config.Family.Causal)
}

// planTokenizer writes the tokenizer's files, unless transformers loads those that came along.
func (f *finishing) planTokenizer() error {
	config := f.text.config
	hints := tokenizer.Hints{
		Rows: config.Int("vocab_size"), GPT2: config.Family == hf.GPT2, Choice: f.Tokenizer, Config: f.config, Converted: f.Converted,
	}
	if f.Tokenizer != option.TokenizerGPT2 && tokenizer.Loads(hints, f.sources()...) {
		f.text.usable = true
		if f.Converted && !f.generationConfig().Exists() {
			f.text.found, _ = tokenizer.Locate(hints, f.sources()...) // It is wanted only for its special ids.
		}
		return nil
	}
	found, err := tokenizer.Locate(hints, f.sources()...)
	if err != nil && f.Tokenizer == option.TokenizerGPT2 {
		return err
	}
	if err != nil {
		f.noteNoTokenizer(err)
		return nil
	}
	f.text.written, err = found.Files(f.text.context())
	if err != nil {
		return err
	}
	f.text.found, f.text.usable, f.text.isMade = found, true, true
	f.findings = append(f.findings, found.Findings...)
	text := fmt.Sprintf("tokenizer.json and tokenizer_config.json are made from %s, with its %s.",
		found.Source, human.Count(found.Size(), "token"))
	if found.FileName() == tokenizer.JSONName {
		text = "tokenizer_config.json has transformers run tokenizer.json as it is."
	}
	if found.IsCharacters() {
		text += " Each is one character, and transformers skips any other character in a text."
	}
	f.added.Changes = append(f.added.Changes, Change{Kind: Added, Subject: "the tokenizer", Text: text})
	return nil
}

func (t *textPlan) context() int64 {
	if t.config.Family == hf.GPT2 {
		return t.config.Int("n_positions")
	}
	return t.config.Int("max_position_embeddings")
}

func (f *finishing) noteNoTokenizer(err error) {
	note := diag.FromError(diag.Warning, "", err)
	note.Message = "The folder cannot turn text into ids yet. " + note.Message
	if questions := diag.Questions(err, nil); len(questions) > 0 {
		note.Question = &questions[0]
	}
	if unread, ok := errors.AsType[*tokenizer.UnreadError](err); ok && tokenizer.IsUnsupported(err) {
		f.text.unread = path.Base(unread.File.Name)
		note.Message += " The file is carried over as it is."
		note.Fix = "Use it with the library that made it, or add a tokenizer.json made from it."
	}
	f.note(note)
}

// sources lists where the accompanying files come from. An adapter's come first, since training may have added tokens.
func (f *finishing) sources() []*checkpoint.Checkpoint {
	if f.Adapter == nil {
		return []*checkpoint.Checkpoint{f.Source}
	}
	return []*checkpoint.Checkpoint{f.Adapter, f.Source}
}

// replaces reports whether a file that came along gives way to the tokenizer that is written.
func (f *finishing) replaces(file source.File) bool {
	if f.text == nil || !f.text.isMade {
		return false
	}
	name := path.Base(file.Name)
	return name == tokenizer.ConfigName || f.Tokenizer == option.TokenizerGPT2 && tokenizerFile.MatchString(name)
}

// noteExcessTokens holds a tokenizer that is carried over against the largest token embedding, in a model of any kind.
func (f *finishing) noteExcessTokens(tensors []tensor.Named) {
	if f.text != nil && f.text.isMade {
		return // It was measured as it was read.
	}
	// The config stands in for an embedding whose name is not known. Where the two differ, the fit says so.
	rows, _ := cmp.Or(f.config.Get("text_config", "vocab_size"), f.config.Get("vocab_size")).Int()
	for _, t := range tensors {
		module, isWeight := strings.CutSuffix(t.Name, ".weight")
		if isWeight && len(t.Shape()) == 2 && hf.NamesEmbedding(module) {
			rows = max(rows, t.Shape()[0])
		}
	}
	if rows > 0 {
		_, excess, _ := tokenizer.Check(f.added.Extras, rows)
		f.findings = append(f.findings, excess...)
	}
}
