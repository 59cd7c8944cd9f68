package tokenizer

import "strings"

// The patterns that cut a text into words before its bytes are merged.
const (
	gpt2Words   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+` + spaceRuns
	llama3Words = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+` + spaceRuns
	qwenWords   = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+` + spaceRuns
)

// A byte-level vocabulary spells each byte as a character: a visible one of Latin-1 as itself,
// and the others as U+0100 and on.
var characterOfByte, byteOfCharacter = func() (characters [256]rune, bytes map[rune]byte) {
	bytes = make(map[rune]byte, 256)
	spare := rune(0x100)
	for b := range rune(256) {
		characters[b] = b
		if b <= ' ' || 0x7F <= b && b <= 0xA0 || b == 0xAD {
			characters[b] = spare
			spare++
		}
		bytes[characters[b]] = byte(b)
	}
	return characters, bytes
}()

func spellBytes(raw string) string {
	var spelled strings.Builder
	spelled.Grow(len(raw) + 1)
	for i := range len(raw) {
		spelled.WriteRune(characterOfByte[raw[i]])
	}
	return spelled.String()
}

// unspellBytes undoes spellBytes. A token with any other character stands for itself.
func unspellBytes(token string) string {
	raw := make([]byte, 0, len(token))
	for _, character := range token {
		b, ok := byteOfCharacter[character]
		if !ok {
			return token
		}
		raw = append(raw, b)
	}
	return string(raw)
}

// byteLevel returns a definition that lacks only its tokens and merges.
func byteLevel(words string) *definition {
	spell := &step{Type: "ByteLevel", AddPrefixSpace: new(false), TrimOffsets: new(false), UseRegex: new(words == gpt2Words)}
	d := &definition{bpe: bpeSettings{Type: "BPE"}}
	d.PreTokenizer, d.Decoder = spell, spell
	if words != gpt2Words {
		d.PreTokenizer = &step{Type: "Sequence", PreTokenizers: []*step{isolate(words), spell}}
	}
	return d
}
