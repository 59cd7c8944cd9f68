package tokenizer

import (
	"cmp"
	"slices"
	"sync"

	"depickle/core/checkpoint"
	"depickle/core/source"
)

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
