package tokenizer

import (
	"strings"

	"depickle/internal/human"
)

// A splitter is one step of a pre-tokenizer: it cuts a part of a text into words.
type splitter func(part string, startsText bool) []string

func compileSplitter(s *step) (splitter, error) {
	switch s.Type {
	case "Split":
		return splitAt(s.Pattern, s.Behavior, valueOr(s.Invert, false))
	case "Digits":
		if s.IndividualDigits {
			return splitAt(&pattern{Regex: `\p{N}`}, "Isolated", false)
		}
		return splitAt(&pattern{Regex: `\p{N}+`}, "Isolated", false)
	case "ByteLevel":
		return compileByteLevel(s)
	case "Metaspace":
		return compileMetaspace(s)
	}
	return nil, unsupported("the pre-tokenizer %s", human.Clip(s.Type, 40))
}

func splitAt(p *pattern, behavior string, invert bool) (splitter, error) {
	m, err := compilePattern(p)
	switch {
	case err != nil:
		return nil, err
	case behavior != "Isolated" && behavior != "Removed":
		return nil, unsupported("a Split with the behavior %s", human.Clip(behavior, 40))
	case strings.Contains(p.Regex, `\A`): // Each search starts where the last ended.
		return nil, unsupported("a Split at the pattern %s", human.Clip(p.Regex, 200))
	}
	return func(text string, _ bool) (words []string) {
		for part, matched := range m.parts(text) {
			if behavior == "Isolated" || matched == invert {
				words = append(words, part)
			}
		}
		return words
	}, nil
}

func compileByteLevel(s *step) (splitter, error) {
	split, err := splitAt(&pattern{Regex: gpt2Words}, "Isolated", false)
	return func(text string, _ bool) []string {
		if valueOr(s.AddPrefixSpace, true) && !strings.HasPrefix(text, " ") {
			text = " " + text
		}
		words := []string{text}
		if valueOr(s.UseRegex, true) {
			words = split(text, false)
		}
		for i, word := range words {
			words[i] = spellBytes(word)
		}
		return words
	}, err
}

// prependScheme says when Metaspace puts its mark before a part: "always", "first" or "never".
func (s *step) prependScheme() string {
	switch {
	case !valueOr(s.AddPrefixSpace, true):
		return "never"
	case s.PrependScheme == "":
		return "always"
	}
	return s.PrependScheme
}

func compileMetaspace(s *step) (splitter, error) {
	mark, scheme := s.Replacement, s.prependScheme()
	if mark == "" {
		return nil, damaged("its Metaspace has no replacement")
	}
	return func(text string, startsText bool) []string {
		text = strings.ReplaceAll(text, " ", mark)
		prepends := scheme == "always" || scheme == "first" && startsText
		if prepends && !strings.HasPrefix(text, mark) {
			text = mark + text
		}
		if !valueOr(s.Split, true) {
			return []string{text}
		}
		words := strings.Split(text, mark)
		for i := 1; i < len(words); i++ {
			words[i] = mark + words[i]
		}
		return words
	}, nil
}
