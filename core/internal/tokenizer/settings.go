package tokenizer

import (
	"cmp"
	"slices"
	"strconv"

	"depickle/core/internal/tree"
)

// applySettings takes up tokenizer_config.json, and the two files in which transformers used to keep parts of it.
func (f *Found) applySettings(specials, added tree.Node) error {
	var tokens []addedToken
	for key, value := range f.settings.Get("added_tokens_decoder").Children() {
		id, err := strconv.Atoi(key.String())
		if err != nil {
			return damaged("its added_tokens_decoder has a key that is no id")
		}
		is := func(key string) bool {
			set, _ := value.Get(key).Bool()
			return set
		}
		tokens = append(tokens, addedToken{
			ID: id, Content: textAt(value, "content"), SingleWord: is("single_word"), StripLeft: is("lstrip"), StripRight: is("rstrip"),
			Normalized: is("normalized"), Special: is("special"),
		})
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

	for _, role := range f.roles() {
		for _, from := range []tree.Node{specials, f.settings} {
			if name := cmp.Or(textAt(from, role.key), textAt(from, role.key, "content")); f.id(name) >= 0 {
				*role.token = name
			}
		}
	}
	if f.kind != tokenizerJSON {
		f.applyClassSettings()
	}
	return nil
}

// applyClassSettings does what a tokenizer's class does, where no tokenizer.json spells it out.
func (f *Found) applyClassSettings() {
	if addsBOS, stated := f.settings.Get("add_bos_token").Bool(); addsBOS {
		f.startWithBOS()
	} else if stated {
		f.PostProcessor = nil
	}
	if addsSpace, _ := f.settings.Get("add_prefix_space").Bool(); addsSpace && f.PreTokenizer == f.Decoder {
		spell := *f.Decoder // Every user of the built-in vocabulary shares its steps.
		spell.AddPrefixSpace = new(true)
		f.PreTokenizer = &spell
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
		ids, _ := tree.Ints(config.Get(key))
		if id, single := config.Get(key).Int(); single {
			ids = []int64{id}
		}
		for _, token := range d.Added {
			if slices.Contains(ids, int64(token.ID)) {
				tokens = append(tokens, token.Content)
			}
		}
	}
	return tokens
}
