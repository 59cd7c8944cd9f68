package export

import (
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"

	"depickle/core/internal/model"
	"depickle/core/internal/nn"
	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

var tokenizerFile = regexp.MustCompile(`^(tokenizer|vocab|merges|tekken|special_tokens_map|added_tokens|chat_template)|\.(model|tiktoken)$`)

// A textPlan says how a language model's folder turns text into ids.
type textPlan struct {
	context int64
	class   string           // that loads it
	found   *tokenizer.Found // nil if there is none, or if the one that came along was not read
	usable  bool             // transformers will load a tokenizer
	isMade  bool             // its files are made here
	written []source.File    // in the place of any that came along under their names
	unread  string           // the name of a tokenizer that is carried over although it cannot be converted
}

// planText gives a model of a known family what it needs to take a text and continue it.
func (f *folder) planText() error {
	if err := tokenizer.CheckChoice(f.options.Tokenizer); err != nil {
		return err
	}
	if nn.FamilyOf(f.Config.Node) == nil || f.loader != transformers || f.options.Plain || f.fit.Verdict == diag.DoesNotFit {
		if f.options.Tokenizer != "" {
			f.NoteUnused("The choice of tokenizer is not used, because this output is no whole GPT-2 or Llama for transformers.")
		}
		return nil
	}
	f.text = &textPlan{context: f.Config.Context(), class: "AutoTokenizer"}
	if err := f.planTokenizer(); err != nil {
		return err
	}
	return f.planGeneration()
}

// planTokenizer writes the tokenizer's files, unless transformers loads those that came along.
func (f *folder) planTokenizer() error {
	hints := f.TokenizerHints(f.options.Tokenizer)
	if f.options.Tokenizer != option.TokenizerGPT2 && tokenizer.Loads(hints, f.Sources...) {
		f.text.usable = true
		if carried, err := generationConfig(f.Model); f.Converted && err == nil && !carried.Exists() {
			f.text.found, _ = tokenizer.Locate(hints, f.Sources...) // It is wanted only for its special ids.
		}
		return nil
	}
	found, err := tokenizer.Locate(hints, f.Sources...)
	if err != nil && f.options.Tokenizer == option.TokenizerGPT2 {
		return err
	}
	if err != nil {
		f.noteNoTokenizer(err)
		return nil
	}
	f.text.written, err = found.Files(f.text.context)
	if err != nil {
		return err
	}
	f.text.found, f.text.usable, f.text.isMade = found, true, true
	f.Note(found.Findings...)
	f.noteOverriddenClass(found)
	text := fmt.Sprintf("tokenizer.json and tokenizer_config.json are made from %s, with its %s.",
		found.Source, human.Count(found.Size(), "token"))
	if found.FileName() == tokenizer.JSONName {
		text = "tokenizer_config.json has transformers run tokenizer.json as it is."
	}
	if found.IsCharacters() {
		text += " Each is one character, and transformers skips any other character in a text."
	}
	f.Describe(model.Added, "the tokenizer", text)
	return nil
}

// noteOverriddenClass warns of the one model type for which no file can keep transformers 5 from a class of its own choice.
func (f *folder) noteOverriddenClass(found *tokenizer.Found) {
	if f.Config.ModelType() != "qwen2" {
		return
	}
	if vocab, err := found.Vocabulary(); err != nil || !vocab.ByteLevel {
		f.text.class = "PreTrainedTokenizerFast"
		f.Note(diag.Warnf("tokenizer-overridden", "Load the tokenizer with PreTrainedTokenizerFast.from_pretrained, as the loading lines do.",
			"For a Qwen2, AutoTokenizer of transformers 5 takes Qwen2Tokenizer whatever the files say, and gives other ids than this model's tokenizer."))
	}
}

func (f *folder) noteNoTokenizer(err error) {
	note := diag.FromError(diag.Warning, "", err)
	note.Message = "The folder cannot turn text into ids yet. " + note.Message
	if unread, ok := errors.AsType[*tokenizer.UnreadError](err); ok && tokenizer.IsUnsupported(err) {
		f.text.unread = path.Base(unread.File.Name)
		note.Message += " The file is carried over as it is."
		note.Fix = "Use it with the library that made it, or add a tokenizer.json made from it."
	}
	f.Note(note)
}

// replaces reports whether a file that came along gives way to the tokenizer that is written.
func (f *folder) replaces(file source.File) bool {
	if f.text == nil || !f.text.isMade {
		return false
	}
	name := path.Base(file.Name)
	return name == tokenizer.ConfigName || f.options.Tokenizer == option.TokenizerGPT2 && tokenizerFile.MatchString(name)
}

// respellTokenizer replaces two spellings of transformers 5, on which 4 fails, by those that both
// read alike. A plain copy stays a copy.
func (f *folder) respellTokenizer() (err error) {
	at := slices.IndexFunc(f.extras, func(file source.File) bool { return file.Name == tokenizer.ConfigName })
	if at < 0 || f.options.Plain {
		return nil
	}
	settings, _ := tree.ReadJSON(f.extras[at]) // One that is unreadable is carried over as it is.
	respelled, changed := tree.NewDict(), false
	for item := range tree.Items(settings) {
		switch key := item.Key.String(); {
		case key == "tokenizer_class" && item.Value.String() == "TokenizersBackend":
			item.Value, changed = tree.Of("PreTrainedTokenizerFast"), true
		case key == "extra_special_tokens" && item.Value.Kind() == tree.List && !settings.Get("additional_special_tokens").Exists():
			item.Key, changed = tree.Of("additional_special_tokens"), true
		}
		respelled.PutItem(item)
	}
	if !changed {
		return nil
	}
	f.extras[at], err = jsonFile(tokenizer.ConfigName, tree.Of(respelled))
	f.Describe(model.Renamed, "the tokenizer's settings", "tokenizer_config.json is respelled so that transformers 4 reads it as 5 does.")
	return err
}
