package tokenizer

import (
	"cmp"
	"slices"
	"strconv"
	"sync"

	"depickle/core/checkpoint"
	"depickle/core/source"
)

// NamedIDs returns the ids of the end and the padding token that a tokenizer's settings name, each -1 if there is none.
// It looks them up among the added tokens, which every kind of tokenizer lists alike, and only then in the vocabulary.
func NamedIDs(c *checkpoint.Checkpoint) (end, pad int64) {
	settings, _ := c.JSON(ConfigName) // Whoever carries or runs a damaged file reports it.
	specials, _ := c.JSON("special_tokens_map.json")
	var added []addedToken
	for id, token := range settings.Get("added_tokens_decoder").Children() {
		if number, err := strconv.Atoi(id.String()); err == nil {
			added = append(added, addedToken{ID: number, Content: textAt(token, "content")})
		}
	}
	found := sync.OnceValue(func() *Found {
		found, _ := locateIn(c, Hints{})
		if found == nil || found.complete(c, Hints{}, nil) != nil {
			return nil
		}
		return found
	})
	id := func(key string) int64 {
		token := cmp.Or(textAt(settings, key), textAt(settings, key, "content"), textAt(specials, key), textAt(specials, key, "content"))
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
