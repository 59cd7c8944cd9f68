package export

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/nn"
	"depickle/core/internal/tokenizer"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

var tokenizerFile = regexp.MustCompile(`^(tokenizer|vocab|merges|tekken|special_tokens_map|added_tokens|chat_template)|\.(model|tiktoken)$`)

// A textPlan says how a language model's folder turns text into ids. It is zero unless we would read the tokenizer.
type textPlan struct {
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
	f.text.class = "AutoTokenizer"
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
	f.text.written, err = found.Files(f.Config.Context())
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
	name := path.Base(file.Name)
	return f.text.isMade && (name == tokenizer.ConfigName || f.options.Tokenizer == option.TokenizerGPT2 && tokenizerFile.MatchString(name))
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

// generationConfig returns the generation_config.json that came along, or an absent node.
func generationConfig(m *model.Model) (tree.Node, error) {
	for _, c := range m.Sources {
		if _, has := c.File(tokenizer.GenerationName); has {
			return c.JSON(tokenizer.GenerationName)
		}
	}
	return tree.Node{}, nil
}

// planGeneration settles the special ids, and writes a generation_config.json if none came along.
// A folder that was transformers' own, and gets no tokenizer here, is left as it is.
func (f *folder) planGeneration() error {
	if !f.Converted && !f.text.isMade {
		return nil
	}
	carried, err := generationConfig(f.Model)
	if err != nil { // It has a finding of its own.
		carried = tree.Of(tree.NewDict())
	}
	f.settleSpecialIDs(carried)
	if carried.Exists() || !f.generates() {
		return nil
	}
	generation := tree.NewDict()
	for _, key := range hf.SpecialIDKeys {
		if id := f.Config.Node.Get(key); id.IsSet() {
			generation.Put(key, id)
		}
	}
	text := "generation_config.json has the special ids of config.json"
	// transformers reads these from config.json only as long as there is no generation_config.json.
	for _, key := range hf.GenerationKeys {
		if setting := f.Config.Node.Get(key); setting.IsSet() {
			generation.Put(key, setting)
			text = "generation_config.json has the special ids and the generation settings of config.json"
		}
	}
	if !f.Config.Node.Get("max_length").IsSet() && !f.Config.Node.Get("max_new_tokens").IsSet() {
		key, length := defaultLength(f.Config.Context())
		generation.Put(key, length)
		text += fmt.Sprintf(", and a %s of %d, which fits the model's context", key, length)
	}
	file, err := jsonFile(tokenizer.GenerationName, tree.Of(generation))
	f.text.written = append(f.text.written, file)
	f.Describe(model.Added, "generation settings", text+".")
	return err
}

// defaultLength keeps a pipeline, which would add 256 tokens to any prompt, inside a short context.
func defaultLength(context int64) (key string, tokens int64) {
	const short, unset = 1024, 20 // transformers takes a max_length of 20 for its own default, and overrides it.
	switch {
	case context > short:
		return "max_new_tokens", 256
	case context == unset:
		return "max_length", unset - 1
	}
	return "max_length", context
}

// settleSpecialIDs takes them from the tokenizer, or else from a generation config. What neither
// names is null, unless a config.json states it: left out, it would be the default of the class.
func (f *folder) settleSpecialIDs(generation tree.Node) {
	given, _ := f.Base().JSON(hf.ConfigName)
	var named []tree.Node
	switch found := f.text.found; {
	case found != nil:
		named = []tree.Node{f.idsNode(found.BOS), f.idsNode(found.EOS...), f.idsNode(found.Pad)}
	case generation.Exists() && !given.Exists():
		for _, key := range hf.SpecialIDKeys {
			named = append(named, generation.Get(key))
		}
	}
	var changed []string
	for i, id := range named {
		key, stated := hf.SpecialIDKeys[i], f.Config.Node.Get(hf.SpecialIDKeys[i])
		if !id.IsSet() && (given.Get(key).Exists() || key == "pad_token_id") {
			continue
		}
		if id = cmp.Or(id, tree.Of(nil)); !stated.Exists() || stated.String() != id.String() {
			f.Config = f.Config.With(key, id)
		}
		if given.Get(key).IsSet() && stated.String() != id.String() {
			changed = append(changed, fmt.Sprintf("%s becomes %s", key, id))
		}
	}
	if len(changed) > 0 {
		f.Describe(model.Changed, "special ids", "To agree with the tokenizer, "+strings.Join(changed, " and ")+".")
	}
}

// idsNode spells ids as a config does: one by itself and several as a list. Without any it is absent.
// An id without a row in the embedding is left out: transformers builds no model with it.
func (f *folder) idsNode(ids ...int) tree.Node {
	switch ids = lists.Where(ids, func(id int) bool { return id >= 0 && int64(id) < f.Config.VocabSize() }); len(ids) {
	case 0:
		return tree.Node{}
	case 1:
		return tree.Of(ids[0])
	}
	return hf.List(ids...)
}
