package tokenizer

import (
	"iter"
	"regexp"
	"strings"
	"unicode/utf8"

	"depickle/internal/human"
)

// spaceRuns ends the patterns of byte-level tokenizers: a run of white space leaves its last character
// to the word that follows. It is their only look-ahead, so it is done by hand, and the rest is left to
// package regexp, which is in the page already and takes linear time on any pattern.
const spaceRuns = `|\s+(?!\S)|\s+`

const whiteSpace = `\t-\r\x{85}\p{Z}`

// A matcher finds a pattern that was written for Oniguruma.
type matcher struct {
	*regexp.Regexp
	endsInSpaceRuns bool // its last group is such a run
}

func compilePattern(p *pattern) (*matcher, error) {
	if p == nil || *p == (pattern{}) {
		return nil, damaged("a step has no pattern")
	}
	source := regexp.QuoteMeta(p.String)
	rest, endsInSpaceRuns := strings.CutSuffix(p.Regex, spaceRuns)
	translated := true
	if p.Regex != "" {
		source, translated = translate(rest)
	}
	if endsInSpaceRuns {
		source += "|([" + whiteSpace + "]+)"
	}
	compiled, err := regexp.Compile(source)
	if err != nil || !translated {
		return nil, unsupported("the pattern %s", human.Clip(p.Regex, 200))
	}
	return &matcher{compiled, endsInSpaceRuns}, nil
}

// translate respells what the two dialects read differently, and reports whether it could.
func translate(regex string) (string, bool) {
	var out strings.Builder
	inClass := false
	for rest := regex; rest != ""; {
		size := 1
		switch {
		case strings.HasPrefix(rest, `\p{^`), strings.HasPrefix(rest, `[^`):
			size = strings.IndexByte(rest, '^') + 1
		case rest[0] == '\\' && len(rest) > 1:
			size = 2
		}
		item := rest[:size]
		rest = rest[size:]
		switch {
		case item == `\s` && inClass:
			item = whiteSpace
		case item == `\s`:
			item = "[" + whiteSpace + "]"
		case item == `\S` && !inClass:
			item = "[^" + whiteSpace + "]"
		case item == `\d`:
			item = `\p{Nd}`
		case item == `\D`:
			item = `\P{Nd}`
		case item == "$" && !inClass:
			item = "(?m:$)"
		case item[0] == '\\' && strings.ContainsAny(item, "SwWbB"):
			return "", false // Package regexp knows these for ASCII only.
		case item == "^" && !inClass, inClass && (item[0] == '[' || item == "&" && strings.HasPrefix(rest, "&")):
			return "", false
		case item[0] == '[' || item == "]":
			inClass = item != "]"
		}
		out.WriteString(item)
	}
	return out.String(), true
}

// parts cuts a text into its matches and what lies between them, and says which is a match.
func (m *matcher) parts(text string) iter.Seq2[string, bool] {
	return func(yield func(string, bool) bool) {
		for rest := text; rest != ""; {
			start, end := m.next(rest)
			if start > 0 && !yield(rest[:start], false) || end > start && !yield(rest[start:end], true) {
				return
			}
			rest = rest[end:]
		}
	}
}

// next finds the first match that is not empty. Without one it returns the text's end.
func (m *matcher) next(text string) (start, end int) {
	for from := 0; from < len(text); {
		found := m.FindStringSubmatchIndex(text[from:])
		if found == nil {
			break
		}
		start, end = from+found[0], from+found[1]
		_, last := utf8.DecodeLastRuneInString(text[start:end])
		isSpaceRun := m.endsInSpaceRuns && found[len(found)-1] >= 0
		if isSpaceRun && end < len(text) && end-start > last {
			end -= last
		}
		if end > start {
			return start, end
		}
		_, size := utf8.DecodeRuneInString(text[start:])
		from = start + size
	}
	return len(text), len(text)
}
