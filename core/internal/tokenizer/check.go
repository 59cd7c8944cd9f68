package tokenizer

import (
	"bytes"
	"cmp"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"depickle/core/internal/tree"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// Check reads the files of a tokenizer of any kind as transformers would, and passes over all others. It returns the
// same list, in which a merges.txt that is only spelled wrongly is mended, and a warning if there are more tokens than
// an embedding has rows, unless that is 0. The error names a damaged file, and the list can be written all the same.
func Check(files []source.File, rows int64) (mended []source.File, findings []diag.Diagnostic, err error) {
	mended = slices.Clone(files)
	most, where := 0, ""
	for i, file := range files {
		name := path.Base(file.Name)
		if file.Size > maxFileSize {
			continue
		}
		var size int
		var fault error
		switch name {
		case JSONName:
			size, fault = checkTokenizerJSON(file)
		case mergesName:
			mended[i], fault = checkMerges(file, files)
		case vocabName, "added_tokens.json":
			ids, err := readIDs(file, name == vocabName && beside(file, mergesName, files) >= 0)
			size, fault = sizeOf(ids), err
		case ConfigName:
			size = countSettings(file)
		case "vocab.txt":
			size = countLines(file)
		case "tokenizer.model", "spiece.model":
			size, fault = countPieces(file)
		}
		if err = cmp.Or(err, inFile(name, fault)); size > most {
			most, where = size, name
		}
	}
	if rows > 0 && int64(most) > rows {
		findings = append(findings, tooManyTokens(where, most, rows))
	}
	return mended, findings, err
}

// idsOf reads a vocabulary without the limits of one that has to run here: an id may repeat, or be missing.
// Beside the error about one that is no number, it returns all the tokens.
func idsOf(vocabulary rawJSON) (ids map[string]int32, err error) {
	ids = make(map[string]int32, len(vocabulary)/24)
	for token, id := range entries(vocabulary) {
		if id < 0 && err == nil {
			err = badID(token)
		}
		ids[token] = int32(min(id, maxTokens))
	}
	return ids, err
}

// readIDs is strict only for BPE. Wav2Vec2's vocab.json may hold one vocabulary for each language.
func readIDs(file source.File, isBPE bool) (map[string]int32, error) {
	var raw rawJSON
	err := unmarshalFile(file, &raw)
	ids, notID := idsOf(raw)
	if isBPE {
		return ids, cmp.Or(err, notID)
	}
	return ids, err
}

// beside returns the place of the file of that name in the same folder, or -1.
func beside(file source.File, name string, files []source.File) int {
	return slices.IndexFunc(files, func(f source.File) bool { return f.Name == path.Join(path.Dir(file.Name), name) })
}

func sizeOf(ids map[string]int32) (size int) {
	for _, id := range ids {
		size = max(size, int(id)+1)
	}
	return size
}

func checkTokenizerJSON(file source.File) (size int, err error) {
	var content jsonContent
	if err := unmarshalFile(file, &content); err != nil {
		return 0, err
	}
	model := content.Model
	if len(model.Vocab) == 0 {
		return 0, damaged("it has no model with a vocabulary")
	}
	ids, err := idsOf(model.Vocab)
	if err != nil {
		return 0, err
	}
	for rank, m := range mergesOf(model.Merges) {
		if _, err := m.ids(rank, ids, model.Prefix); err != nil {
			return 0, err
		}
	}
	return max(sizeOf(ids), (&definition{pipeline: content.pipeline}).Size()), nil
}

// checkMerges returns the file as every loader reads it alike: in UTF-8, with a first line to skip, and no blank one.
// Only a byte-level vocabulary says what its merges have to be. Others, such as XLM's, have a format of their own.
func checkMerges(file source.File, files []source.File) (source.File, error) {
	at := beside(file, vocabName, files)
	if at < 0 {
		return file, nil
	}
	ids, _ := readIDs(files[at], true) // Its damage is reported under its own name.
	if _, isByteLevel := ids[spellBytes(" ")]; !isByteLevel {
		return file, nil
	}
	stored, readErr := readAll(file)
	version, merges, err := readMerges(file, ids)
	if err := cmp.Or(readErr, err); err != nil {
		return file, err
	}
	plain := []byte(cmp.Or(version, "#version: 0.2") + "\n")
	for _, m := range merges {
		plain = append(plain, m[0]+" "+m[1]+"\n"...)
	}
	if bytes.Equal(plain, stored) {
		return file, nil
	}
	return source.Bytes(file.Name, plain), nil
}

// readMerges reads merges.txt, and holds it against the vocabulary.
func readMerges(file source.File, ids map[string]int32) (version string, merges []merge, err error) {
	text, err := readText(file)
	if err != nil {
		return "", nil, err
	}
	if !utf8.Valid(text) {
		return "", nil, damaged("it is not text in UTF-8")
	}
	made, last := map[int32]bool{}, int32(-1)
	for number, fields := range fieldsOfLines(text) {
		switch {
		case strings.HasPrefix(fields[0], "#version"):
			version = strings.Join(fields, " ")
		case len(fields) == 2:
			parts, err := merge(fields).ids(len(merges), ids, "")
			if err != nil {
				return "", nil, err
			}
			merges, last, made[parts[2]] = append(merges, merge(fields)), parts[2], true
		default:
			return "", nil, damaged("line %d is not two tokens", number)
		}
	}

	// A file that was cut at the end of a line still parses. Then tokens are left that two others spell, but no merge gives.
	// A few of those may have been added by hand, but not from right after the last merge's token on.
	left, follows := 0, false
	for token, id := range ids {
		if !made[id] && isTwoTokens(token, ids) {
			left, follows = left+1, follows || id == last+1
		}
	}
	if left > 0 && len(merges) == 0 || left > 2 && (follows || left > len(ids)/100) {
		return "", nil, damaged("it is cut short: its %s leave out %s of %s",
			human.Count(len(merges), "merge"), human.Count(left, "token"), vocabName)
	}
	return version, merges, nil
}

func isTwoTokens(token string, ids map[string]int32) bool {
	const longest = 1024 // bytes; no merged token comes near it
	for cut := 1; cut < len(token) && len(token) <= longest; cut++ {
		_, hasLeft := ids[token[:cut]]
		if _, hasRight := ids[token[cut:]]; hasLeft && hasRight && utf8.RuneStart(token[cut]) {
			return true
		}
	}
	return false
}

func countSettings(file source.File) int {
	settings, _ := tree.ReadJSON(file) // It is checked with the other JSON files.
	added, _ := addedTokensIn(settings)
	return (&definition{pipeline: pipeline{Added: added}}).Size()
}

func countLines(file source.File) (size int) {
	text, _ := readText(file)
	for number := range fieldsOfLines(text) {
		size = number
	}
	return size
}

func countPieces(file source.File) (int, error) {
	switch kindOf(file) {
	case rankFile:
		return countLines(file), nil
	case sentencePiece:
		data, err := readAll(file)
		model, parseErr := parseMessage(data)
		return len(model[modelPieces]), cmp.Or(err, parseErr)
	}
	return 0, nil
}
