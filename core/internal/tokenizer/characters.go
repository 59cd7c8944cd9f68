package tokenizer

import (
	"bytes"
	"path"
	"strings"
	"unicode/utf8"

	"depickle/core/internal/format/torch"
	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

// isPickle takes a meta.pkl however it starts, so that a damaged one is reported. Other pickles have to show a table.
func isPickle(name string, head []byte) bool {
	hasTable := bytes.Contains(head, []byte("stoi")) || bytes.Contains(head, []byte("itos"))
	return strings.HasPrefix(name, "meta") && path.Ext(name) == ".pkl" || bytes.HasPrefix(head, []byte{0x80}) && hasTable
}

// readCharacters reads nanoGPT's meta.pkl, in which stoi maps characters to ids and itos maps them back.
// It returns nil for a pickle that has neither.
func readCharacters(file source.File) (*definition, error) {
	pickled, err := torch.ReadPickle(file)
	if err != nil {
		return nil, err
	}
	stoi, itos := pickled.Root.Get("stoi"), pickled.Root.Get("itos")
	if stoi.Len() == 0 && itos.Len() == 0 {
		return nil, nil
	}
	var tokens vocabulary
	for character, id := range stoi.Children() {
		if err := tokens.putCharacter(id, character); err != nil {
			return nil, err
		}
	}
	for id, character := range itos.Children() {
		if err := tokens.putCharacter(id, character); err != nil {
			return nil, err
		}
	}
	// BPE without merges takes a text character by character, and Fuse puts no spaces between them.
	d := &definition{bpe: bpeSettings{Type: "BPE"}, tokens: tokens}
	d.Decoder = &step{Type: "Fuse"}
	return d, checkDistinct(tokens)
}

func (v *vocabulary) putCharacter(key, value tree.Node) error {
	id, isInt := key.Int()
	character, isText := value.Text()
	switch {
	case !isInt || id != int64(int32(id)):
		return damaged("it has the id %s", human.Clip(key.String(), 40))
	case !isText || !utf8.ValidString(character) || utf8.RuneCountInString(character) != 1:
		return unsupported("a table of tokens other than single characters, such as %s", tree.Repr(value, 40))
	case id >= 0 && id < int64(len(*v)) && (*v)[id] == character:
		return nil
	}
	return v.put(int(id), character)
}
