// Package tokenizer turns text into a model's ids and back, and writes the files from which transformers does the same.
//
// It reads tokenizer.json, vocab.json with merges.txt, SentencePiece's BPE models, tiktoken's rank files and
// nanoGPT's meta.pkl, and has GPT-2's vocabulary built in. All of them become one kind of definition.
package tokenizer

import (
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Tokenizer encodes and decodes. It may be used concurrently.
type Tokenizer struct {
	Source       string // in words: "meta.pkl"
	Findings     []diag.Diagnostic
	ChatTemplate bool  // the files hold one, which is not applied
	BOS          int   // -1 if there is none
	EOS          []int // each of them ends a text

	added, addedNormalized addedSet
	normalizers            []rewrite
	splitters              []splitter
	model                  *bpe
	before, after          []int // what the post-processor puts around a text
	decoder
}

// Find returns the tokenizer that came with a model, or the one that its trainer uses. Of several
// checkpoints, the first that has a tokenizer supplies it.
func Find(hints Hints, from ...*checkpoint.Checkpoint) (*Tokenizer, error) {
	found, err := Locate(hints, from...)
	if err != nil {
		return nil, err
	}
	t, err := compile(found.definition)
	if err != nil {
		return nil, inFile(found.Source, err)
	}
	t.Source, t.Findings, t.ChatTemplate, t.BOS, t.EOS = found.Source, found.Findings, found.ChatTemplate, found.BOS, found.EOS
	return t, nil
}

func compile(d *definition) (t *Tokenizer, err error) {
	t = &Tokenizer{}
	if t.model, err = newBPE(d); err != nil {
		return nil, err
	}
	if t.normalizers, err = compileEach(d.Normalizer, compileNormalizer); err != nil {
		return nil, err
	}
	if t.splitters, err = compileEach(d.PreTokenizer, compileSplitter); err != nil {
		return nil, err
	}
	if t.decoder, err = compileDecoder(d); err != nil {
		return nil, err
	}
	for _, token := range d.Added {
		if token.Normalized {
			t.tokens[token.ID] = apply(t.normalizers, token.Content)
			t.addedNormalized.put(t.tokens[token.ID], &token)
		} else {
			t.added.put(token.Content, &token)
		}
	}
	for _, s := range d.PostProcessor.flatten() {
		if err := t.surround(s); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// surround notes the ids that a step of the post-processor adds.
func (t *Tokenizer) surround(s *step) error {
	if s.Type != "TemplateProcessing" && s.Type != "ByteLevel" { // The second changes offsets only.
		return unsupported("the post-processor %s", human.Clip(s.Type, 40))
	}
	var before, after []int
	side := &before
	for _, part := range s.Single {
		if part.SpecialToken == nil {
			side = &after
			continue
		}
		for _, id := range s.SpecialTokens[part.SpecialToken.ID].IDs {
			if id < 0 || id >= t.Size() {
				return damaged("its post-processor adds the id %d, which the vocabulary lacks", id)
			}
			*side = append(*side, id)
		}
	}
	t.before, t.after = append(before, t.before...), append(t.after, after...)
	return nil
}

// Size returns one more than the highest id.
func (t *Tokenizer) Size() int { return len(t.tokens) }

// Prompt returns the ids of a text between the special tokens that the tokenizer puts around it.
func (t *Tokenizer) Prompt(text string) ([]int, error) {
	ids, err := t.Encode(text)
	if err != nil {
		return nil, err
	}
	return slices.Concat(t.before, ids, t.after), nil
}

// Encode returns the ids of a text, and adds none. A character that has no token is an error.
func (t *Tokenizer) Encode(text string) ([]int, error) {
	ids := []int{}
	m := &merger{join: t.model.join}
	for raw, added := range t.added.cut(strings.ToValidUTF8(text, "\uFFFD")) {
		for normalized, added := range t.addedNormalized.cut(apply(t.normalizers, raw)) {
			for _, word := range t.words(normalized, len(ids) == 0) {
				var err error
				ids, err = t.model.encode(ids, word, m)
				if err != nil {
					return nil, err
				}
			}
			ids = appendAdded(ids, added)
		}
		ids = appendAdded(ids, added)
	}
	return ids, nil
}

func appendAdded(ids []int, token *addedToken) []int {
	if token == nil {
		return ids
	}
	return append(ids, token.ID)
}

// words runs the pre-tokenizer on a part of a text.
func (t *Tokenizer) words(part string, startsText bool) []string {
	words := []string{part}
	for _, split := range t.splitters {
		var finer []string
		for i, word := range words {
			if word != "" {
				finer = append(finer, split(word, startsText && i == 0)...)
			}
		}
		words = finer
	}
	return words
}
