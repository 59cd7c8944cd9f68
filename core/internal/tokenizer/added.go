package tokenizer

import (
	"iter"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"
)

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
		done := 0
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
				done = len(text) - len(strings.TrimLeftFunc(text[end:], unicode.IsSpace))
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
