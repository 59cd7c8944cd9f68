package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"iter"
	"strconv"
	"strings"
	"unicode/utf8"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

func readAll(file source.File) ([]byte, error) {
	if file.Size > maxFileSize {
		return nil, tree.TooLarge("it is a tokenizer of more than %d MiB", maxFileSize>>20)
	}
	return file.Head(file.Size)
}

func readText(file source.File) ([]byte, error) {
	data, err := readAll(file)
	if err != nil {
		return nil, err
	}
	return source.Bytes(file.Name, data).Text()
}

func unmarshalFile(file source.File, value any) error {
	file, err := tree.NormalizeJSON(file)
	if err != nil {
		return err
	}
	data, err := readAll(file)
	if err != nil {
		return err
	}
	if err := tree.CheckJSONSize("it", data); err != nil {
		return err
	}
	if !utf8.Valid(data) {
		return damaged("it is not text in UTF-8")
	}
	err = json.Unmarshal(data, value)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(data[:min(syntax.Offset, file.Size)], []byte("\n"))
		return damaged("line %d is not valid JSON: %s", line, human.Printable(syntax.Error()))
	}
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		key := strings.NewReplacer("pipeline.", "", "bpeSettings.", "").Replace(mistyped.Field) // The path also names embedded structs.
		return damaged("%s is of the wrong type (%s)", human.Clip(cmp.Or(key, "its content"), 80), human.Clip(mistyped.Value, 40))
	}
	return err
}

// rawJSON is a value without its indentation, which is most of a large file. Tokens are cut from it, and so keep it in memory.
type rawJSON string

func (r *rawJSON) UnmarshalJSON(data []byte) error {
	var size int
	for line := range bytes.Lines(data) { // No string spans two lines.
		size += len(bytes.TrimSpace(line))
	}
	var text strings.Builder
	text.Grow(size)
	for line := range bytes.Lines(data) {
		text.Write(bytes.TrimSpace(line))
	}
	*r = rawJSON(text.String())
	return nil
}

// A vocabulary is the tokens by id. Unigram models list theirs, and the others map them to ids.
type vocabulary []string

func readVocabulary(raw rawJSON) (v vocabulary, err error) {
	for token, id := range entries(raw) {
		if id < 0 {
			return nil, badID(token)
		}
		if err := v.put(id, token); err != nil {
			return nil, err
		}
	}
	return v, nil
}

func badID(token string) error {
	return damaged("the id of %q is a string or another value that is no whole number from 0 on", human.Clip(token, 40))
}

// entries yields each token of a vocabulary with its id, which is negative if it is none.
func entries(raw rawJSON) iter.Seq2[string, int] {
	return func(yield func(string, int) bool) {
		s := scalars(raw)
		for place := 0; s.more(); place++ {
			token, _ := s.next()
			value, isString := s.next()
			id, err := strconv.Atoi(value)
			switch {
			case raw[0] == '[':
				id = place
			case isString || err != nil:
				id = -1
			}
			if !yield(token, id) {
				return
			}
		}
	}
}

// mergesOf yields the ranks and merges of a list of ["left", "right"], or of the older "left right".
func mergesOf(raw rawJSON) iter.Seq2[int, merge] {
	return func(yield func(int, merge) bool) {
		inner, isList := strings.CutPrefix(string(raw), "[")
		arePairs := strings.HasPrefix(strings.TrimSpace(inner), "[")
		s := scalars(inner)
		for rank := 0; isList && s.more(); rank++ {
			var m merge
			if m[0], _ = s.next(); arePairs {
				m[1], _ = s.next()
			} else {
				m[0], m[1], _ = strings.Cut(m[0], " ")
			}
			if !yield(rank, m) {
				return
			}
		}
	}
}

// scalars are the strings and numbers of JSON that is known to be valid. Package json takes five times
// as long over the half million of a large vocabulary, and allocates for each.
type scalars string

func (s *scalars) more() bool {
	*s = scalars(strings.TrimLeft(string(*s), " \t\r\n[]{}:,"))
	return *s != ""
}

func (s *scalars) next() (value string, isString bool) {
	if !s.more() {
		return "", false
	}
	rest := string(*s)
	if rest[0] != '"' {
		end := strings.IndexAny(rest, " \t\r\n]},")
		if end < 0 {
			end = len(rest)
		}
		*s = (*s)[end:]
		return rest[:end], false
	}
	end, escaped := 1, false
	for ; rest[end] != '"'; end++ {
		if rest[end] == '\\' {
			end, escaped = end+1, true
		}
	}
	if *s = (*s)[end+1:]; !escaped {
		return rest[1:end], true
	}
	var unescaped string
	_ = json.Unmarshal([]byte(rest[:end+1]), &unescaped) // It is valid.
	return unescaped, true
}

func checkID(id int) error {
	if id < 0 || id >= maxTokens {
		return damaged("it has the id %d, and ids go from 0 to %s", id, human.Int(maxTokens-1))
	}
	return nil
}

func (v *vocabulary) put(id int, token string) error {
	if err := checkID(id); err != nil {
		return err
	}
	if id >= len(*v) {
		*v = append(*v, make([]string, id+1-len(*v))...)
	}
	if (*v)[id] != "" {
		return damaged("two tokens have the id %d", id)
	}
	(*v)[id] = token
	return nil
}

// isTokenizerJSON knows the file under any name, such as the one that a browser gives a second download.
func isTokenizerJSON(name string, head []byte) bool {
	hasItsKeys := bytes.Contains(head, []byte(`"added_tokens"`)) && bytes.Contains(head, []byte(`"truncation"`))
	return strings.HasSuffix(name, ".json") && hasItsKeys
}

// jsonContent is what tokenizer.json holds.
type jsonContent struct {
	pipeline
	Model struct {
		bpeSettings
		Vocab  rawJSON `json:"vocab"`
		Merges rawJSON `json:"merges"`
	} `json:"model"`
}

// readTokenizerJSON reads the file of the tokenizers library. It leaves to compile what cannot be run.
func readTokenizerJSON(file source.File, _ Hints) (*definition, error) {
	var content jsonContent
	if err := unmarshalFile(file, &content); err != nil {
		return nil, err
	}
	model := content.Model
	tokens, err := readVocabulary(model.Vocab)
	if err != nil {
		return nil, err
	}
	d := &definition{pipeline: content.pipeline, bpe: model.bpeSettings, tokens: tokens}
	count := 0 // Growing the list would leave several times its size as garbage.
	for range mergesOf(model.Merges) {
		count++
	}
	d.merges = make([]merge, count)
	for rank, m := range mergesOf(model.Merges) {
		d.merges[rank] = m
	}
	if d.bpe.Type == "" && model.Merges != "" { // The library's first releases did not write the type.
		d.bpe.Type = "BPE"
	}
	d.bpe.Type, d.unknown = cmp.Or(d.bpe.Type, "without a type"), d.bpe.Unknown
	for _, token := range d.Added {
		if err := checkID(token.ID); err != nil {
			return nil, err
		}
	}
	if d.Size() == 0 {
		return nil, damaged("it has no tokens")
	}
	return d, nil
}

// readVocabAndMerges reads the older pair of files, which leave the rest to the tokenizer's class.
func readVocabAndMerges(vocab, merges source.File, isQwen bool) (*definition, error) {
	d := byteLevel(gpt2Words)
	d.bos = endOfText
	if isQwen {
		d = byteLevel(qwenWords)
		d.Normalizer = &step{Type: "NFC"}
	}
	d.eos = endOfText
	var raw rawJSON
	err := unmarshalFile(vocab, &raw)
	if err == nil {
		d.tokens, err = readVocabulary(raw)
	}
	if err != nil {
		return nil, inFile(vocabName, err)
	}
	if _, d.merges, err = readMerges(merges, indexOf(d.tokens)); err != nil {
		return nil, inFile(mergesName, err)
	}
	return d, nil
}
