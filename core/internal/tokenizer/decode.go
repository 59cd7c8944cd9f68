package tokenizer

import (
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"

	"depickle/internal/human"
)

// A decoder turns each token into bytes.
type decoder struct {
	tokens   []string  // by id, the added ones included
	rewrites []rewrite // of each token
	lead     string    // what encoding put before the text, and decoding takes off
}

func compileDecoder(d *definition) (decoder, error) {
	out := decoder{tokens: make([]string, d.Size())}
	copy(out.tokens, d.tokens)
	for _, token := range d.Added {
		out.tokens[token.ID] = token.Content
	}
	if d.Decoder == nil { // Without a decoder, tokenizers puts a space between tokens.
		out.rewrites, out.lead = []rewrite{func(token string) string { return " " + token }}, " "
		return out, nil
	}
	fused := false
	var err error
	out.rewrites, err = compileEach(d.Decoder, func(s *step) (rewrite, error) {
		same := func(token string) string { return token }
		switch {
		case s.Type == "Fuse":
			fused = true
			return same, nil
		case s.Type == "Strip" && fused && valueOr(s.Start, 0) == 1 && valueOr(s.Stop, 0) == 0:
			out.lead = valueOr(s.Content, "")
			return same, nil
		case s.Type == "ByteLevel":
			return unspellBytes, nil
		case s.Type == "ByteFallback":
			return byteOfToken, nil
		case s.Type == "Replace" && !fused:
			return compileReplace(s)
		case s.Type == "Metaspace":
			if s.prependScheme() != "never" {
				out.lead = " "
			}
			return compileReplace(replace(pattern{String: s.Replacement}, " "))
		}
		return nil, unsupported("this use of the decoder %s", human.Clip(s.Type, 40))
	})
	return out, err
}

// byteOfToken turns "<0x0A>" into that byte.
func byteOfToken(token string) string {
	if len(token) != len("<0x00>") || !strings.HasPrefix(token, "<0x") || !strings.HasSuffix(token, ">") {
		return token
	}
	value, err := strconv.ParseUint(token[3:5], 16, 8)
	if err != nil {
		return token
	}
	return string([]byte{byte(value)})
}

// Decode returns the text of ids. Special tokens are spelled out, and an id that has no token gives nothing.
func (t *Tokenizer) Decode(ids []int) string { return strings.Join(t.Pieces(ids), "") }

// Pieces returns the text of each id. A character that is spread over several goes to the last of them.
func (t *Tokenizer) Pieces(ids []int) []string {
	stream := t.Stream(nil)
	pieces := make([]string, len(ids))
	for i, id := range ids {
		pieces[i] = stream.Next(id)
	}
	if len(ids) > 0 {
		pieces[len(ids)-1] += stream.Flush()
	}
	return pieces
}

// A Stream decodes a text token by token.
type Stream struct {
	decoder *decoder
	started bool
	pending string         // the bytes so far of a character
	bytes   map[int]string // of the tokens so far, most of which come again
}

// Stream starts decoding what follows a prompt.
func (t *Tokenizer) Stream(prompt []int) *Stream {
	s := &Stream{decoder: &t.decoder, bytes: map[int]string{}}
	for _, id := range prompt {
		s.Next(id)
	}
	return s
}

// Next returns the text that an id adds, which is none while a character is incomplete.
func (s *Stream) Next(id int) string {
	if id < 0 || id >= len(s.decoder.tokens) || s.decoder.tokens[id] == "" {
		return ""
	}
	if _, known := s.bytes[id]; !known {
		s.bytes[id] = apply(s.decoder.rewrites, s.decoder.tokens[id])
	}
	text := s.pending + s.bytes[id]
	if !s.started {
		text, s.started = strings.TrimPrefix(text, s.decoder.lead), true
	}
	whole := len(text)
	for start := max(len(text)-utf8.UTFMax+1, 0); start < len(text); start++ {
		if !utf8.FullRuneInString(text[start:]) {
			whole = start
			break
		}
	}
	s.pending = text[whole:]
	return valid(text[:whole])
}

// Flush returns what is left at the end: a replacement character, if the last one was incomplete.
func (s *Stream) Flush() string {
	rest := valid(s.pending)
	s.pending = ""
	return rest
}

// valid replaces broken characters one by one, as Python does.
func valid(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	replaced, _ := unicode.UTF8.NewDecoder().String(text) // It replaces what it cannot read.
	return replaced
}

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
	spelled.Grow(2 * len(raw))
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
