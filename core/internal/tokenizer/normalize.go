package tokenizer

import (
	"strings"
	"unicode"

	"golang.org/x/text/unicode/norm"

	"depickle/internal/human"
)

// A rewrite is one step of a normalizer, or of a decoder.
type rewrite func(string) string

func apply(rewrites []rewrite, text string) string {
	for _, r := range rewrites {
		text = r(text)
	}
	return text
}

var unicodeForms = map[string]norm.Form{"NFC": norm.NFC, "NFD": norm.NFD, "NFKC": norm.NFKC, "NFKD": norm.NFKD}

func compileNormalizer(s *step) (rewrite, error) {
	if form, ok := unicodeForms[s.Type]; ok {
		return form.String, nil
	}
	switch s.Type {
	case "Replace":
		return compileReplace(s)
	case "Prepend":
		return func(text string) string {
			if text == "" {
				return ""
			}
			return s.Prepend + text
		}, nil
	case "Lowercase":
		// U+0130 is the one capital whose lower case is two characters.
		return func(text string) string { return strings.ToLower(strings.ReplaceAll(text, "\u0130", "i\u0307")) }, nil
	case "Strip":
		return func(text string) string {
			if s.StripLeft {
				text = strings.TrimLeftFunc(text, unicode.IsSpace)
			}
			if s.StripRight {
				text = strings.TrimRightFunc(text, unicode.IsSpace)
			}
			return text
		}, nil
	}
	return nil, unsupported("the normalizer %s", human.Clip(s.Type, 40))
}

func compileReplace(s *step) (rewrite, error) {
	m, err := compilePattern(s.Pattern)
	content := valueOr(s.Content, "")
	switch {
	case err != nil:
		return nil, err
	case m.endsInSpaceRuns:
		return nil, unsupported("replacing the pattern %s", human.Clip(s.Pattern.Regex, 200))
	case s.Pattern.Regex == "":
		return strings.NewReplacer(s.Pattern.String, content).Replace, nil
	}
	return func(text string) string { return m.ReplaceAllLiteralString(text, content) }, nil
}

// compileEach compiles the steps of a sequence.
func compileEach[T any](sequence *step, compile func(*step) (T, error)) ([]T, error) {
	steps := sequence.flatten()
	compiled := make([]T, len(steps))
	growth := 1
	for i, s := range steps {
		if s.Type == "" {
			return nil, damaged("a step has no type")
		}
		growth *= max(2, len(valueOr(s.Content, "")), len(s.Replacement))
		if growth > maxGrowth {
			return nil, unsupported("steps that could make a text more than %s times as long", human.Int(maxGrowth))
		}
		var err error
		compiled[i], err = compile(s)
		if err != nil {
			return nil, err
		}
	}
	return compiled, nil
}
