package tokenizer

import (
	"cmp"
	"slices"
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
		return func(text string) string { return normalize(form, text) }, nil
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

// normalize is form.String, less the joiner that package norm puts into any run of 30 marks or Korean letters.
func normalize(form norm.Form, text string) string {
	normalized := form.String(text)
	if strings.Count(normalized, norm.GraphemeJoiner) == strings.Count(text, norm.GraphemeJoiner) {
		return normalized
	}
	decompose := map[norm.Form]norm.Form{norm.NFC: norm.NFD, norm.NFD: norm.NFD, norm.NFKC: norm.NFKD, norm.NFKD: norm.NFKD}[form]
	order := func(r rune) uint8 { return norm.NFD.PropertiesString(string(r)).CCC() }
	var runes []rune
	for _, r := range text {
		runes = append(runes, []rune(decompose.String(string(r)))...)
	}
	for start := 0; start < len(runes); {
		end := start
		for end < len(runes) && order(runes[end]) != 0 {
			end++
		}
		slices.SortStableFunc(runes[start:end], func(a, b rune) int { return cmp.Compare(order(a), order(b)) })
		start = end + 1
	}
	if form == decompose {
		return string(runes)
	}
	out, base := runes[:0], -1
	for _, r := range runes {
		last := len(out) - 1
		if base >= 0 && (base == last || order(out[last]) < order(r)) {
			if pair := []rune(norm.NFC.String(string(out[base]) + string(r))); len(pair) == 1 {
				out[base] = pair[0]
				continue
			}
		}
		if out = append(out, r); order(r) == 0 {
			base = last + 1
		}
	}
	return string(out)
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

// A splitter is one step of a pre-tokenizer: it cuts a part of a text into words, and hands each on until that fails.
type splitter func(part string, startsText bool, use func(word string) error) error

// splitWords runs a part of a text through all steps.
func splitWords(steps []splitter, part string, startsText bool, use func(word string) error) error {
	switch {
	case part == "":
		return nil
	case len(steps) == 0:
		return use(part)
	}
	return steps[0](part, startsText, func(word string) error {
		first := startsText
		startsText = false
		return splitWords(steps[1:], word, first, use)
	})
}

func compileSplitter(s *step) (splitter, error) {
	switch s.Type {
	case "Split":
		return splitAt(s.Pattern, s.Behavior, valueOr(s.Invert, false))
	case "Digits":
		return splitAt(s.splitPattern(), "Isolated", false)
	case "ByteLevel":
		return compileByteLevel(s)
	case "Metaspace":
		return compileMetaspace(s)
	}
	return nil, unsupported("the pre-tokenizer %s", human.Clip(s.Type, 40))
}

// splitPattern returns that of a Split, or what Digits amounts to.
func (s *step) splitPattern() *pattern {
	switch {
	case s.Type != "Digits":
		return s.Pattern
	case s.IndividualDigits:
		return &pattern{Regex: `\p{N}`}
	}
	return &pattern{Regex: `\p{N}+`}
}

func splitAt(p *pattern, behavior string, invert bool) (splitter, error) {
	m, err := compilePattern(p)
	switch {
	case err != nil:
		return nil, err
	case !slices.Contains([]string{"Isolated", "Removed", "MergedWithPrevious", "MergedWithNext"}, behavior):
		return nil, unsupported("a Split with the behavior %s", human.Clip(behavior, 40))
	case strings.Contains(p.Regex, `\A`): // Each search starts where the last ended.
		return nil, unsupported("a Split at the pattern %s", human.Clip(p.Regex, 200))
	}
	return func(text string, _ bool, use func(string) error) error {
		start, end, afterDelimiter := 0, 0, false // of the word in hand
		for part, matched := range m.parts(text) {
			isDelimiter := matched != invert
			joins := behavior == "MergedWithPrevious" && isDelimiter && !afterDelimiter ||
				behavior == "MergedWithNext" && afterDelimiter && !isDelimiter
			if !joins && end > 0 {
				if err := use(text[start:end]); err != nil {
					return err
				}
				start = end
			}
			if end, afterDelimiter = end+len(part), isDelimiter; isDelimiter && behavior == "Removed" {
				start = end
			}
		}
		return use(text[start:end])
	}, nil
}

func compileByteLevel(s *step) (splitter, error) {
	split, err := splitAt(&pattern{Regex: gpt2Words}, "Isolated", false)
	return func(text string, _ bool, use func(string) error) error {
		if valueOr(s.AddPrefixSpace, true) && !strings.HasPrefix(text, " ") {
			text = " " + text
		}
		if !valueOr(s.UseRegex, true) {
			return use(spellBytes(text))
		}
		return split(text, false, func(word string) error { return use(spellBytes(word)) })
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
	split, err := splitAt(&pattern{String: mark}, "MergedWithNext", false)
	return func(text string, startsText bool, use func(string) error) error {
		text = strings.ReplaceAll(text, " ", mark)
		prepends := scheme == "always" || scheme == "first" && startsText
		if prepends && !strings.HasPrefix(text, mark) {
			text = mark + text
		}
		if !valueOr(s.Split, true) {
			return use(text)
		}
		return split(text, false, use)
	}, err
}
