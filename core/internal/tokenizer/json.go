package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/human"
)

func readAll(file source.File) ([]byte, error) {
	if file.Size > maxFileSize {
		return nil, tree.TooLarge("it is a tokenizer of more than %d MiB", maxFileSize>>20)
	}
	data := make([]byte, file.Size)
	return data, file.Fill(data, 0)
}

// asText reads UTF-8, or what a byte order mark says.
func asText(r io.Reader) io.Reader { return transform.NewReader(r, unicode.BOMOverride(transform.Nop)) }

func readText(file source.File) ([]byte, error) {
	data, err := readAll(file)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(asText(bytes.NewReader(data)))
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
	err = json.Unmarshal(data, value)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line := 1 + bytes.Count(data[:min(syntax.Offset, file.Size)], []byte("\n"))
		return damaged("line %d is not valid JSON: %s", line, human.Printable(syntax.Error()))
	}
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return damaged("%s cannot be the %s", human.Clip(cmp.Or(mistyped.Field, "its content"), 80), human.Clip(mistyped.Value, 40))
	}
	return err
}

// A vocabulary is the tokens by id. Unigram models list theirs, and the others map them to ids.
type vocabulary []string

func (v *vocabulary) UnmarshalJSON(data []byte) error {
	if data[0] == '[' {
		var scored [][2]any
		err := json.Unmarshal(data, &scored)
		for _, pair := range scored {
			token, _ := pair[0].(string)
			*v = append(*v, token)
		}
		return err
	}
	var ids map[string]int
	if err := json.Unmarshal(data, &ids); err != nil {
		return err
	}
	for token, id := range ids {
		if err := v.put(id, token); err != nil {
			return err
		}
	}
	return nil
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

// UnmarshalJSON reads ["left", "right"], or the older "left right".
func (m *merge) UnmarshalJSON(data []byte) error {
	if data[0] == '[' {
		return json.Unmarshal(data, (*[2]string)(m))
	}
	var both string
	err := json.Unmarshal(data, &both)
	m[0], m[1], _ = strings.Cut(both, " ")
	return err
}

// isTokenizerJSON knows the file under any name, such as the one that a browser gives a second download.
func isTokenizerJSON(name string, head []byte) bool {
	hasItsKeys := bytes.Contains(head, []byte(`"added_tokens"`)) && bytes.Contains(head, []byte(`"truncation"`))
	return strings.HasSuffix(name, ".json") && hasItsKeys
}

// readTokenizerJSON reads the file of the tokenizers library. It leaves to compile what cannot be run.
func readTokenizerJSON(file source.File) (*definition, error) {
	var content struct {
		pipeline
		Model struct {
			bpeSettings
			Vocab  vocabulary `json:"vocab"`
			Merges []merge    `json:"merges"`
		} `json:"model"`
	}
	if err := unmarshalFile(file, &content); err != nil {
		return nil, err
	}
	model := content.Model
	d := &definition{pipeline: content.pipeline, bpe: model.bpeSettings, tokens: model.Vocab, merges: model.Merges}
	if d.bpe.Type == "" && d.merges != nil { // The library's first releases did not write the type.
		d.bpe.Type = "BPE"
	}
	d.bpe.Type, d.unknown = cmp.Or(d.bpe.Type, "without a type"), d.bpe.Unknown
	for _, token := range d.Added {
		if err := checkID(token.ID); err != nil {
			return nil, err
		}
	}
	if d.size() == 0 {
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
	if err := unmarshalFile(vocab, (*vocabulary)(&d.tokens)); err != nil {
		return nil, inFile(vocabName, err)
	}
	text, err := readText(merges)
	if err != nil {
		return nil, inFile(mergesName, err)
	}
	for number, fields := range fieldsOfLines(text) {
		switch {
		case strings.HasPrefix(fields[0], "#version"):
		case len(fields) == 2:
			d.merges = append(d.merges, merge(fields))
		default:
			return nil, inFile(mergesName, damaged("line %d is not two tokens", number))
		}
	}
	isMerged := func(token string) bool { return utf8.RuneCountInString(token) == 2 }
	if len(d.merges) == 0 && slices.ContainsFunc(d.tokens, isMerged) {
		return nil, inFile(mergesName, damaged("it has no line with a merge, although %s has merged tokens", vocabName))
	}
	return d, nil
}

// tokenizerJSON writes the definition, with one token or merge on each line.
func (d *definition) tokenizerJSON() ([]byte, error) {
	around := d.pipeline
	around.Added = append([]addedToken{}, d.Added...) // The library does not take null.
	var head bytes.Buffer
	encoder := json.NewEncoder(&head)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", "  ")
	err := encoder.Encode(struct {
		Version    string `json:"version"`
		Truncation any    `json:"truncation"`
		Padding    any    `json:"padding"`
		pipeline
		Model bpeSettings `json:"model"`
	}{Version: "1.0", pipeline: around, Model: d.bpe})
	if err != nil {
		return nil, err
	}
	const bytesPerToken = 44
	out := make([]byte, 0, head.Len()+bytesPerToken*len(d.tokens))
	out = append(out, bytes.TrimSuffix(head.Bytes(), []byte("\n  }\n}\n"))...)

	out = append(out, ",\n    \"vocab\": {"...)
	for id, token := range d.tokens {
		if token != "" {
			out = append(tree.AppendJSONString(append(out, '\n'), token), ": "...)
			out = append(strconv.AppendInt(out, int64(id), 10), ',')
		}
	}
	out = append(bytes.TrimSuffix(out, []byte(",")), "\n    },\n    \"merges\": ["...)
	for _, m := range d.merges {
		out = append(tree.AppendJSONString(append(out, "\n["...), m[0]), ", "...)
		out = append(tree.AppendJSONString(out, m[1]), "],"...)
	}
	return append(bytes.TrimSuffix(out, []byte(",")), "\n    ]\n  }\n}\n"...), nil
}
