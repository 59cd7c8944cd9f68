package tokenizer

import (
	"bufio"
	"encoding/json"
	"io"
	"path"
	"strconv"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Trainers pad an embedding to a multiple of a power of two, from 8 to this.
const mostPadding = 1024

// isPadded reports whether an embedding has one row for each token, and otherwise only padding.
func isPadded(tokens int, rows int64) bool {
	for multiple := int64(8); multiple <= mostPadding; multiple *= 2 {
		if rows == (int64(tokens)+multiple-1)/multiple*multiple {
			return true
		}
	}
	return rows == int64(tokens)
}

// checkSize doubts a tokenizer that does not match the embedding. Those in transformers' own files
// often have spare rows, which are kept for tokens to come.
func (f *Found) checkSize(rows int64) {
	isNative := f.kind == tokenizerJSON || f.Source == vocabName
	switch size := f.size(); {
	case rows <= 0:
	case int64(size) > rows:
		f.Findings = append(f.Findings, tooManyTokens.At(f.Source, human.Int(size), human.Int(rows)))
	case !isNative && !isPadded(size, rows):
		f.Findings = append(f.Findings, tooFewTokens.At(f.Source, human.Int(size), human.Int(rows)))
	}
}

// Excess warns if the files of a tokenizer of any kind have more tokens than an embedding has rows.
func Excess(files []source.File, rows int64) []diag.Diagnostic {
	most, where := 0, ""
	for _, file := range files {
		name := path.Base(file.Name)
		count := counters[name]
		if count == nil || file.Size > maxFileSize {
			continue
		}
		if size := count(file); size > most {
			most, where = size, name
		}
	}
	if int64(most) <= rows {
		return nil
	}
	return []diag.Diagnostic{tooManyTokens.At(where, human.Int(most), human.Int(rows))}
}

// counters return one more than the highest id in a file. Of a damaged file they count what they can read.
var counters = map[string]func(source.File) int{
	JSONName:            countJSON,
	ConfigName:          countSettings,
	vocabName:           countIDs,
	"added_tokens.json": countIDs,
	"vocab.txt":         countLines,
	"tokenizer.model":   countPieces,
	"spiece.model":      countPieces,
}

// streamJSON reads in large blocks, because each read is slow in a browser.
func streamJSON(file source.File) *json.Decoder {
	return json.NewDecoder(asText(bufio.NewReaderSize(io.NewSectionReader(file, 0, file.Size), 256<<10)))
}

// countJSON streams, and stops before the merges, which are most of the file.
func countJSON(file source.File) (size int) {
	decoder := streamJSON(file)
	var added []addedToken
	var skipped json.RawMessage
	_, _ = decoder.Token() // the opening brace
	for decoder.More() {
		key, err := decoder.Token()
		switch {
		case err != nil:
			return size
		case key == "model":
			_, err = decoder.Token()
		case key == "vocab":
			return max(size, countVocabulary(decoder))
		case key == "added_tokens":
			err = decoder.Decode(&added)
			size = (&definition{pipeline: pipeline{Added: added}}).size()
		default:
			err = decoder.Decode(&skipped)
		}
		if err != nil {
			break
		}
	}
	return size
}

// countVocabulary reads a map from tokens to ids, or a list of tokens with their scores.
func countVocabulary(decoder *json.Decoder) (size int) {
	opening, _ := decoder.Token()
	var value json.RawMessage
	for decoder.More() {
		if opening == json.Delim('{') {
			_, _ = decoder.Token() // After a fault, Decode fails too.
		}
		if decoder.Decode(&value) != nil {
			break
		}
		if opening == json.Delim('[') {
			size++
		} else if id, err := strconv.Atoi(string(value)); err == nil {
			size = max(size, id+1)
		}
	}
	return size
}

func countIDs(file source.File) int {
	return countVocabulary(streamJSON(file))
}

func countSettings(file source.File) (size int) {
	settings, _ := tree.ReadJSON(file)
	for key := range settings.Get("added_tokens_decoder").Children() {
		if id, err := strconv.Atoi(key.String()); err == nil {
			size = max(size, id+1)
		}
	}
	return size
}

func countLines(file source.File) (size int) {
	text, _ := readText(file)
	for number := range fieldsOfLines(text) {
		size = number
	}
	return size
}

func countPieces(file source.File) int {
	if kindOf(file) == rankFile {
		return countLines(file)
	}
	data, _ := readAll(file)
	model, _ := parseMessage(data)
	return len(model[modelPieces])
}
