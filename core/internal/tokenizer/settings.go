package tokenizer

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"depickle/core/checkpoint"
	"depickle/core/internal/tree"
	"depickle/core/source"
)

// applySettings takes up tokenizer_config.json, and the two files in which transformers used to keep parts of it.
func (f *Found) applySettings(class string, specials, added tree.Node) error {
	tokens, err := addedTokensIn(f.settings)
	if err != nil {
		return err
	}
	for content, value := range added.Children() {
		id, _ := value.Int()
		tokens = append(tokens, addedToken{ID: int(id), Content: content.String()})
	}
	for _, token := range tokens {
		if err := checkID(token.ID); err != nil {
			return err
		}
	}
	if f.kind == tokenizerJSON { // Its own entries stand.
		tokens = slices.Concat(f.Added, tokens)
	}
	f.add(tokens...)

	if class == "LlamaTokenizer" {
		f.markSpacesAsLlama()
	}
	if err := f.addListed(specials); err != nil {
		return err
	}
	for _, role := range f.roles() {
		for _, from := range []tree.Node{specials, f.settings} {
			*role.token = cmp.Or(contentOf(from.Get(role.key)), *role.token)
		}
	}
	if f.kind != tokenizerJSON { // With that file, transformers 5 goes by its post-processor alone.
		f.surroundAsStated()
	}
	if f.kind != tokenizerJSON || class == "GPT2Tokenizer" || class == "Qwen2Tokenizer" {
		f.addPrefixSpaceAsStated()
	}
	f.splitsSpecials, _ = f.settings.Get("split_special_tokens").Bool()
	return nil
}

// addedTokensIn reads the added_tokens_decoder of tokenizer_config.json. Beside an error it returns the sound entries.
func addedTokensIn(settings tree.Node) (tokens []addedToken, err error) {
	for key, value := range settings.Get("added_tokens_decoder").Children() {
		if id, notID := strconv.Atoi(key.String()); notID == nil {
			tokens = append(tokens, addedTokenOf(id, value))
		} else {
			err = damaged("its added_tokens_decoder has a key that is no id")
		}
	}
	return tokens, err
}

// contentOf reads a token, which is its text or an object that has it.
func contentOf(token tree.Node) string { return cmp.Or(textAt(token), textAt(token, "content")) }

func addedTokenOf(id int, stated tree.Node) addedToken {
	is := func(key string) bool {
		set, _ := stated.Get(key).Bool()
		return set
	}
	return addedToken{
		ID: id, Content: contentOf(stated), SingleWord: is("single_word"), StripLeft: is("lstrip"), StripRight: is("rstrip"),
		Normalized: is("normalized"), Special: is("special"),
	}
}

// addListed makes each special token that the settings name one id: that of the vocabulary, or else the next free one.
// The order is that of transformers.
func (f *Found) addListed(specials tree.Node) error {
	var listed []tree.Node
	for key := range strings.FieldsSeq(`bos_token eos_token unk_token sep_token pad_token cls_token mask_token
		additional_special_tokens extra_special_tokens`) {
		for _, from := range []tree.Node{f.settings, specials} {
			if stated := from.Get(key); contentOf(stated) != "" {
				listed = append(listed, stated)
			} else if strings.HasSuffix(key, "s") {
				for _, token := range stated.Children() {
					listed = append(listed, token)
				}
			}
		}
	}
	isAdded := map[string]bool{"": true}
	for _, token := range f.Added {
		isAdded[token.Content] = true
	}
	ids, free := sync.OnceValue(func() map[string]int32 { return indexOf(f.tokens) }), f.Size()
	var tokens []addedToken
	for _, stated := range listed {
		token := addedTokenOf(free, stated)
		if isAdded[token.Content] {
			continue
		}
		if id, known := ids()[token.Content]; known {
			token.ID = int(id)
		} else {
			free++
		}
		token.Special, isAdded[token.Content] = true, true
		tokens = append(tokens, token)
	}
	f.add(tokens...)
	return checkID(max(free-1, 0))
}

// markSpacesAsLlama does what LlamaTokenizer does with legacy and add_prefix_space, which override the files.
// transformers 4 keeps a tokenizer.json unless the second is stated.
func (f *Found) markSpacesAsLlama() {
	legacy, legacyStated := f.settings.Get("legacy").Bool()
	addsSpace, spaceStated := f.settings.Get("add_prefix_space").Bool()
	isLegacy := legacy || !legacyStated
	if !f.bpe.ByteFallback && f.kind != sentencePiece || !spaceStated && (isLegacy || f.kind == tokenizerJSON) {
		return
	}
	addsSpace = addsSpace || !spaceStated
	f.markSpaces(addsSpace, false)
	f.PreTokenizer, f.bpe.IgnoreMerges = nil, false
	f.add(f.userDefined...)
	if !isLegacy && addsSpace { // Then only the start of a text gets a mark, and not what follows a special token.
		f.Normalizer, f.PreTokenizer = nil, &step{Type: "Metaspace", Replacement: spaceMark, PrependScheme: "first", Split: new(false)}
	}
}

func (f *Found) surroundAsStated() {
	addsBOS, bosStated := f.settings.Get("add_bos_token").Bool()
	addsEOS, _ := f.settings.Get("add_eos_token").Bool()
	start, end := "", ""
	if addsBOS || !bosStated && f.PostProcessor != nil {
		start = f.bos
	}
	if addsEOS {
		end = f.eos
	}
	f.surround(start, end)
}

func (f *Found) addPrefixSpaceAsStated() {
	addsSpace, stated := f.settings.Get("add_prefix_space").Bool()
	steps := f.PreTokenizer.flatten()
	at := slices.IndexFunc(steps, func(s *step) bool { return s.Type == "ByteLevel" })
	if !stated || at < 0 || valueOr(steps[at].AddPrefixSpace, true) == addsSpace {
		return
	}
	steps[at] = new(*steps[at]) // Every user of the built-in vocabulary shares its steps.
	steps[at].AddPrefixSpace = &addsSpace
	if f.PreTokenizer = steps[0]; len(steps) > 1 {
		f.PreTokenizer = &step{Type: "Sequence", PreTokenizers: steps}
	}
}

// A role is a special token, under its key in tokenizer_config.json.
type role struct {
	key   string
	token *string
}

func (d *definition) roles() []role {
	return []role{{"bos_token", &d.bos}, {"eos_token", &d.eos}, {"unk_token", &d.unknown}, {"pad_token", &d.pad}}
}

// nameSpecialTokens settles the special ids. One from a model's config counts only if it is an
// added token, since a config that was never given one has its class's default.
func (f *Found) nameSpecialTokens(configs ...tree.Node) {
	f.bos = cmp.Or(f.bos, f.firstAdded("<s>", "<|begin_of_text|>"))
	f.eos = cmp.Or(f.eos, f.firstAdded("</s>", "<|end_of_text|>", endOfText))
	starts, ends := f.addedAt("bos_token_id", configs), f.addedAt("eos_token_id", configs)
	f.bos = cmp.Or(append([]string{f.bos}, starts...)...)
	f.eos = cmp.Or(append([]string{f.eos}, ends...)...)
	for _, role := range f.roles() {
		if id := f.id(*role.token); id < 0 {
			*role.token = ""
		} else if f.firstAdded(*role.token) == "" {
			f.add(addedToken{ID: id, Content: *role.token, Special: true})
		}
	}
	f.BOS, f.Pad = f.id(f.bos), f.id(f.pad)
	for _, token := range slices.Concat([]string{f.eos}, f.endsOfTurn, ends) {
		if id := f.id(token); id >= 0 && !slices.Contains(f.EOS, id) {
			f.EOS = append(f.EOS, id)
		}
	}
}

func (d *definition) firstAdded(names ...string) string {
	for _, name := range names {
		if slices.ContainsFunc(d.Added, func(token addedToken) bool { return token.Content == name }) {
			return name
		}
	}
	return ""
}

// addedAt lists the added tokens whose ids the configs give under a key.
func (d *definition) addedAt(key string, configs []tree.Node) (tokens []string) {
	for _, config := range configs {
		ids := StatedIDs(config.Get(key))
		for _, token := range d.Added {
			if slices.Contains(ids, token.ID) {
				tokens = append(tokens, token.Content)
			}
		}
	}
	return tokens
}

// StatedIDs reads a setting such as eos_token_id, which is one id or a list of them.
func StatedIDs(setting tree.Node) (ids []int) {
	if id, single := setting.Int(); single {
		return []int{int(id)}
	}
	listed, _ := tree.Ints(setting)
	for _, id := range listed {
		ids = append(ids, int(id))
	}
	return ids
}

// classFiles has the classes whose ids are those of their files, each with the files that it loads without a
// tokenizer.json. Any other class may shift the ids, or prepare the text, in code of its own.
var classFiles = map[string][]string{
	"":                    {vocabName, mergesName}, // that of the model
	"GPT2Tokenizer":       {vocabName, mergesName},
	"Qwen2Tokenizer":      {vocabName, mergesName},
	"LlamaTokenizer":      {"tokenizer.model"},
	"GemmaTokenizer":      {"tokenizer.model"},
	"PreTrainedTokenizer": {JSONName},
	"TokenizersBackend":   {JSONName},
}

// classOf returns the class that a checkpoint's files name, less any "Fast" at its end.
func classOf(c *checkpoint.Checkpoint) (class string, fast bool) {
	settings, _ := c.JSON(ConfigName)
	config, _ := c.JSON("config.json")
	if settings.Get("auto_map").Len() > 0 {
		return "code of its own", false
	}
	return strings.CutSuffix(cmp.Or(textAt(settings, "tokenizer_class"), textAt(config, "tokenizer_class")), "Fast")
}

// Loads reports whether transformers loads a tokenizer from the files as they are. The first checkpoint that has a vocabulary decides.
func Loads(hints Hints, from ...*checkpoint.Checkpoint) bool {
	for _, c := range from {
		if loads(c, hints) {
			return true
		}
		if has(c, JSONName) || has(c, vocabName) || has(c, "tokenizer.model") {
			break
		}
	}
	return false
}

func loads(c *checkpoint.Checkpoint, hints Hints) bool {
	class, fast := classOf(c)
	needed, isKnown := classFiles[class]
	switch {
	case !isKnown:
		return true
	case class == "PreTrainedTokenizer" && !fast: // It is abstract.
		return false
	case class == "" && !hints.GPT2 && !hints.isQwen(class): // A Llama's class does not read vocab.json.
		return false
	case class != "" && has(c, JSONName):
		return true
	case class == "LlamaTokenizer" && hints.Converted: // It needs protobuf for tokenizer.model, and changes the ids of some spaces.
		return false
	}
	return !slices.ContainsFunc(needed, func(name string) bool { return !has(c, name) })
}

// NamedIDs returns the ids of the end and the padding token that a tokenizer's settings name, each -1 if there is none.
// It looks them up among the added tokens, which every kind of tokenizer lists alike, and only then in the vocabulary.
func NamedIDs(c *checkpoint.Checkpoint) (end, pad int64) {
	settings, _ := c.JSON(ConfigName) // Whoever carries or runs a damaged file reports it.
	specials, _ := c.JSON("special_tokens_map.json")
	added, _ := addedTokensIn(settings)
	found := sync.OnceValue(func() *Found {
		found, _ := locateIn(c, Hints{})
		if found == nil || found.complete(c, Hints{}, nil) != nil {
			return nil
		}
		return found
	})
	id := func(key string) int64 {
		token := cmp.Or(contentOf(settings.Get(key)), contentOf(specials.Get(key)))
		if i := slices.IndexFunc(added, func(t addedToken) bool { return t.Content == token }); token != "" && i >= 0 {
			return int64(added[i].ID)
		}
		if token == "" || found() == nil {
			return -1
		}
		return int64(found().id(token))
	}
	return id("eos_token"), id("pad_token")
}

// ReadTemplate returns the text of a template's file.
func ReadTemplate(file source.File) (string, error) {
	text, err := readText(file)
	return string(text), err
}
