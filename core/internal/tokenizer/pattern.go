package tokenizer

import (
	"iter"
	"regexp"
	"strings"
	"unicode"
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
	endsInSpaceRuns bool                               // its last group is such a run
	scan            func(text string) (start, end int) // in the place of next, for a pattern that has code of its own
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
	return &matcher{compiled, endsInSpaceRuns, scanners[p.Regex]}, nil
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
	if m.scan != nil {
		return m.scan(text)
	}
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

// The patterns that cut a text into words before its bytes are merged.
const (
	gpt2Words   = `'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+` + spaceRuns
	llama3Words = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+` + spaceRuns
	qwenWords   = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+` + spaceRuns
)

// scanners match the common patterns several times as fast as package regexp, against which a test holds them.
var scanners = map[string]func(text string) (start, end int){
	gpt2Words:   func(text string) (int, int) { return 0, scanGPT2(text) },
	llama3Words: func(text string) (int, int) { return 0, scanLlama3(text, 3) },
	qwenWords:   func(text string) (int, int) { return 0, scanLlama3(text, 1) },
	`\p{N}`:     func(text string) (int, int) { return scanDigits(text, 1) },
	`\p{N}+`:    func(text string) (int, int) { return scanDigits(text, len(text)) },
}

func scanDigits(text string, most int) (start, end int) {
	if start = strings.IndexFunc(text, unicode.IsNumber); start < 0 {
		return len(text), len(text)
	}
	return start, endOfRun(text, start, numeral, most)
}

// A class is one of the four kinds of character that those patterns tell apart.
type class int

const (
	noCharacter class = iota
	letter
	numeral
	space
	symbolic
)

// classAt returns the class of a text's first character, and its length.
func classAt(text string) (class, int) {
	switch r, size := utf8.DecodeRuneInString(text); {
	case size == 0:
		return noCharacter, 0
	case unicode.IsLetter(r):
		return letter, size
	case unicode.IsSpace(r):
		return space, size
	case unicode.IsNumber(r):
		return numeral, size
	default:
		return symbolic, size
	}
}

// endOfRun returns where at most so many characters of one class end, which start at from.
func endOfRun(text string, from int, of class, most int) int {
	for next, size := classAt(text[from:]); next == of && most > 0; next, size = classAt(text[from:]) {
		from, most = from+size, most-1
	}
	return from
}

// contraction returns the length of an ending such as 've at the start of a text, or 0.
func contraction(text string, equal func(a, b string) bool) int {
	for end := 2; text[0] == '\'' && end <= min(len(text), 3); end++ {
		for _, ending := range [...]string{"s", "t", "re", "ve", "m", "ll", "d"} {
			if equal(text[1:end], ending) {
				return end
			}
		}
	}
	return 0
}

// endOfSpaces does what spaceRuns says.
func endOfSpaces(text string) int {
	end := endOfRun(text, 0, space, len(text))
	if _, last := utf8.DecodeLastRuneInString(text[:end]); end < len(text) && end > last {
		return end - last
	}
	return end
}

func scanGPT2(text string) int {
	if end := contraction(text, func(a, b string) bool { return a == b }); end > 0 {
		return end
	}
	rest := strings.TrimPrefix(text, " ")
	if of, _ := classAt(rest); of != space && of != noCharacter {
		return endOfRun(text, len(text)-len(rest), of, len(text))
	}
	return endOfSpaces(text)
}

func scanLlama3(text string, mostDigits int) int {
	first, size := classAt(text)
	second, _ := classAt(text[size:])
	switch end := contraction(text, strings.EqualFold); {
	case end > 0:
		return end
	case first == numeral:
		return endOfRun(text, 0, numeral, mostDigits)
	case first == letter, second == letter && text[0] != '\r' && text[0] != '\n':
		return endOfRun(text, size, letter, len(text))
	case first == symbolic, second == symbolic && text[0] == ' ':
		return len(text) - len(strings.TrimLeft(text[endOfRun(text, size, symbolic, len(text)):], "\r\n"))
	}
	if lineEnd := strings.LastIndexAny(text[:endOfRun(text, 0, space, len(text))], "\r\n"); lineEnd >= 0 {
		return lineEnd + 1
	}
	return endOfSpaces(text)
}
