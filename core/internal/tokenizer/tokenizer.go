// Package tokenizer turns text into a model's ids and back, and writes the files from which transformers does the same.
//
// It reads tokenizer.json, vocab.json with merges.txt, SentencePiece's BPE models, tiktoken's rank files and
// nanoGPT's meta.pkl, and has GPT-2's vocabulary built in. All of them become one kind of definition.
package tokenizer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"path"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// A Tokenizer encodes and decodes. It may be used concurrently.
type Tokenizer struct {
	Info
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
	t.Info = found.Info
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
		switch {
		case token.Special && d.splitsSpecials:
		case token.Normalized:
			t.tokens[token.ID] = apply(t.normalizers, token.Content)
			t.addedNormalized.put(t.tokens[token.ID], &token)
		default:
			t.added.put(token.Content, &token)
		}
	}
	for _, s := range d.PostProcessor.flatten() {
		if err := t.postProcess(s); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// postProcess notes the ids that a step of the post-processor adds.
func (t *Tokenizer) postProcess(s *step) error {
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
func (t *Tokenizer) Prompt(ctx context.Context, text string) ([]int, error) {
	ids, err := t.encode(ctx, t.before, text)
	return append(ids, t.after...), err
}

// Encode returns the ids of a text, and adds none. A character that has no token is an error.
func (t *Tokenizer) Encode(ctx context.Context, text string) ([]int, error) {
	return t.encode(ctx, nil, text)
}

func (t *Tokenizer) encode(ctx context.Context, before []int, text string) ([]int, error) {
	e := t.model.newEncoder(ctx)
	e.out = append(e.out, before...)
	err := t.encodeWith(e, strings.ToValidUTF8(text, "\uFFFD"))
	if errors.Is(err, errLacking) {
		err = t.lacking(ctx, text)
	}
	return e.out, cmp.Or(err, ctx.Err())
}

func (t *Tokenizer) encodeWith(e *encoder, text string) error {
	start, word := len(e.out), e.word
	for raw, added := range t.added.cut(text) {
		for normalized, added := range t.addedNormalized.cut(apply(t.normalizers, raw)) {
			if err := cmp.Or(splitWords(t.splitters, normalized, len(e.out) == start, word), e.addedToken(added)); err != nil {
				return err
			}
		}
		if err := e.addedToken(added); err != nil {
			return err
		}
	}
	return nil
}

func (e *encoder) addedToken(token *addedToken) error {
	if token != nil {
		e.makeRoom(1)
		e.out = append(e.out, token.ID)
	}
	return e.checkCancelled()
}

// Spells reports whether a character has a token.
func (t *Tokenizer) Spells(ctx context.Context, character rune) bool {
	return t.encodeWith(t.model.newEncoder(ctx), string(character)) == nil
}

// lacking names the characters of a text that have no token, each with the place where it first stands.
func (t *Tokenizer) lacking(ctx context.Context, text string) error {
	var places []string
	seen, line, column := map[rune]bool{}, 1, 0
	for _, character := range text {
		if column++; !seen[character] && !t.Spells(ctx, character) {
			places = append(places, fmt.Sprintf("%q (line %d, column %d)", character, line, column))
		}
		if seen[character] = true; character == '\n' {
			line, column = line+1, 0
		}
	}
	if len(places) == 0 { // It is one that the normalizer makes of several.
		places = []string{"a character of the normalized text"}
	}
	fix := "Take it out of the text."
	if len(places) > 1 {
		fix = "Take them out of the text."
	}
	return diag.Errorf("unknown-character", fix, "the tokenizer has no token for %s", human.List(places, 12))
}

// An addedSet finds added tokens in a text: the leftmost, and of those the longest.
type addedSet struct {
	tokens  map[string]*addedToken
	lengths [256][]int // of the tokens that start with each byte, ascending
}

func (a *addedSet) put(spelling string, token *addedToken) {
	if spelling == "" {
		return
	}
	if a.tokens == nil {
		a.tokens = map[string]*addedToken{}
	}
	a.tokens[spelling] = token
	lengths := &a.lengths[spelling[0]]
	if at, found := slices.BinarySearch(*lengths, len(spelling)); !found {
		*lengths = slices.Insert(*lengths, at, len(spelling))
	}
}

// prefixOf returns the longest token that a text starts with, or nil.
func (a *addedSet) prefixOf(text string) (token *addedToken, length int) {
	for _, length := range slices.Backward(a.lengths[text[0]]) {
		if length <= len(text) && a.tokens[text[:length]] != nil {
			return a.tokens[text[:length]], length
		}
	}
	return nil, 0
}

// cut yields each added token with the text before it, and at last the rest with nil.
func (a *addedSet) cut(text string) iter.Seq2[string, *addedToken] {
	return func(yield func(string, *addedToken) bool) {
		done, spacesEnd := 0, 0
		for at := 0; at < len(text); {
			token, length := a.prefixOf(text[at:])
			start, end := at, at+length
			at = max(end, at+1)
			if token == nil || token.SingleWord && isInsideWord(text, start, end) {
				continue
			}
			before := text[min(done, start):start]
			if token.StripLeft {
				before = strings.TrimRightFunc(before, unicode.IsSpace)
			}
			if !yield(before, token) {
				return
			}
			done = end
			if token.StripRight {
				if end > spacesEnd { // A token that is white space itself is found again all along the run.
					spacesEnd = len(text) - len(strings.TrimLeftFunc(text[end:], unicode.IsSpace))
				}
				done = spacesEnd
			}
		}
		yield(text[done:], nil)
	}
}

func isInsideWord(text string, start, end int) bool {
	before, _ := utf8.DecodeLastRuneInString(text[:start])
	after, _ := utf8.DecodeRuneInString(text[end:])
	return isWordCharacter(before) || isWordCharacter(after)
}

func isWordCharacter(r rune) bool {
	return unicode.In(r, unicode.L, unicode.M, unicode.Nd, unicode.Nl, unicode.Pc, unicode.Join_Control, unicode.Other_Alphabetic)
}

// Limits on a tokenizer. docs/tokenizers.md lists them.
const (
	maxFileSize = 128 << 20
	maxTokens   = 1 << 21
	maxGrowth   = 1 << 12 // of a text, by one sequence of steps that each count as at least doubling it
)

// The codes of this package's errors.
const (
	codeNone        = "no-tokenizer"
	codeUnsupported = "unsupported-tokenizer"
	codeDamaged     = "damaged-tokenizer"
)

func none(fix, format string, args ...any) error {
	return diag.Errorf(codeNone, fix, format, args...)
}

// unsupported names a feature that is not implemented.
func unsupported(format string, args ...any) error {
	return diag.Errorf(codeUnsupported, "Use the tokenizer with the library that made it.",
		"depickle does not implement %s", fmt.Sprintf(format, args...))
}

func damaged(format string, args ...any) error {
	return diag.Errorf(codeDamaged, "Get the file again from its source.", format, args...)
}

// inFile puts a file's name before an error, if there is one.
func inFile(name string, err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("%s: %w", name, err)
}

// An UnreadError is about a file that holds a tokenizer which cannot be used.
type UnreadError struct {
	File source.File
	Err  error
}

func (e *UnreadError) Error() string { return path.Base(e.File.Name) + ": " + e.Err.Error() }
func (e *UnreadError) Unwrap() error { return e.Err }

// IsUnsupported reports whether an error is about a sound tokenizer of a kind that is not implemented.
func IsUnsupported(err error) bool {
	return diag.CodeOf(err) == codeUnsupported
}

// IsNone reports whether an error says that no tokenizer was found.
func IsNone(err error) bool { return diag.CodeOf(err) == codeNone }
