package tokenizer

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode"

	"github.com/ardanlabs/jinja"
)

// The Jinja library has no limits, and no place to add any. So it is never given a model's template, but a rewritten
// one, in which every value and every call goes through a function of [sandbox]:
//
//	{{ greet(m.name) + '!' }}   becomes   {{ __print(__size(__size(__call(greet, __size(m.name))) + __size(__0))) }}
//
// Texts become numbered constants on the way. That also settles white space and escapes as Python's Jinja does with
// trim_blocks and lstrip_blocks, from which the library differs.
type rewriter struct {
	out       []string
	variables map[string]jinja.Value
	blocks    []block // that are open

	tokens  []string          // what is left of the tag in hand
	aliases map[string]string // of a loop's variables, within its filter
	err     error
}

// A block is a statement that has an end tag.
type block struct {
	keyword string
	at      int      // its place in the output
	names   []string // that a loop has bound so far
}

var (
	tagStart   = regexp.MustCompile(`\{[{%#][-+]?`)
	commentEnd = regexp.MustCompile(`[-+]?#\}`)
	rawEnd     = regexp.MustCompile(`\{%[-+]?\s*endraw\s*[-+]?%\}`)
	tagEnd     = regexp.MustCompile(`^[-+]?[%}]\}`)
	jinjaToken = regexp.MustCompile(`^(?s:\w+|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\*\*|//|[=!<>]=|[-+*/%~<>=|.,:()\[\]{}])`)
	fraction   = regexp.MustCompile(`^\d+\.\d+(?:[eE][-+]?\d+)?`)
	escape     = regexp.MustCompile(`(?s)\\(?:x[[:xdigit:]]{2}|u[[:xdigit:]]{4}|U[[:xdigit:]]{8}|.)`)
)

// compileTemplate gives the library the rewritten source, and adds the constants that it names to the variables.
func compileTemplate(source string, variables map[string]jinja.Value) (*jinja.Template, error) {
	if len(source) > maxTemplateSize {
		return nil, fmt.Errorf("it is longer than %d KiB", maxTemplateSize>>10)
	}
	w := &rewriter{variables: variables}
	source = strings.TrimSuffix(lineEnds.Replace(source), "\n")
	for rest := source; rest != ""; {
		before := source[:len(source)-len(rest)]
		tag, after := w.textAndTag(rest, before == "" || strings.HasSuffix(before, "\n"))
		if w.err != nil {
			return nil, fmt.Errorf("line %d: %w", 1+strings.Count(source[:len(source)-len(tag)], "\n"), w.err)
		}
		rest = after
	}
	if len(w.blocks) > 0 {
		return nil, fmt.Errorf("its last %s has no end", w.blocks[len(w.blocks)-1].keyword)
	}
	return jinja.Compile(strings.Join(w.out, ""))
}

func (w *rewriter) failf(format string, args ...any) {
	w.err, w.tokens = cmp.Or(w.err, fmt.Errorf(format, args...)), nil
}

// textAndTag rewrites up to the end of the next tag. It returns the source from that tag on, and the source after it.
func (w *rewriter) textAndTag(source string, startsLine bool) (tag, rest string) {
	at := tagStart.FindStringIndex(source)
	if at == nil {
		w.text(source)
		return "", ""
	}
	tag, opener, rest := source[at[0]:], source[at[0]:at[1]], source[at[1]:]
	w.text(trimBefore(source[:at[0]], opener, startsLine))
	var closer string
	if opener[1] == '#' {
		_, closer, rest = w.cutAt(commentEnd, rest)
	} else {
		closer, rest = w.scan(rest)
	}
	switch {
	case opener[1] == '{':
		w.out = append(w.out, "{{ __print("+w.tuple("")+") }}")
	case opener[1] == '%' && w.accept("raw"):
		var text string
		if strings.HasPrefix(closer, "-") {
			rest = trimAfter(rest, closer)
		}
		text, closer, rest = w.cutAt(rawEnd, rest)
		w.text(trimBefore(text, closer, false))
	case opener[1] == '%':
		w.statement()
	}
	if len(w.tokens) > 0 {
		w.failf("%.20q is out of place", w.tokens[0])
	}
	return tag, trimAfter(rest, closer)
}

func (w *rewriter) cutAt(end *regexp.Regexp, source string) (before, match, after string) {
	at := end.FindStringIndex(source)
	if at == nil {
		w.failf("a tag has no end")
		return "", "", ""
	}
	return source[:at[0]], source[at[0]:at[1]], source[at[1]:]
}

// trimBefore takes off all white space before "{%-", and the indentation of a statement or comment.
func trimBefore(text, opener string, startsLine bool) string {
	if strings.HasPrefix(opener[min(2, len(opener)):], "-") {
		return strings.TrimRightFunc(text, unicode.IsSpace)
	}
	lastLine := strings.LastIndexByte(text, '\n') + 1
	keeps := strings.HasPrefix(opener, "{{") || strings.HasPrefix(opener[min(2, len(opener)):], "+")
	if !keeps && (lastLine > 0 || startsLine) && strings.TrimSpace(text[lastLine:]) == "" {
		return text[:lastLine]
	}
	return text
}

// trimAfter takes off all white space after "-%}", and the line end after a statement or comment.
func trimAfter(text, closer string) string {
	switch mark := closer[max(len(closer)-3, 0):]; {
	case strings.HasPrefix(mark, "-"):
		return strings.TrimLeftFunc(text, unicode.IsSpace)
	case strings.HasPrefix(mark, "+"), mark == "}}":
		return text
	}
	return strings.TrimPrefix(text, "\n")
}

// scan reads the tokens of a tag.
func (w *rewriter) scan(source string) (closer, rest string) {
	for braces := 0; ; {
		source = strings.TrimLeftFunc(source, unicode.IsSpace)
		if closer := tagEnd.FindString(source[:min(len(source), 3)]); closer != "" && braces <= 0 {
			return closer, source[len(closer):]
		}
		token := cmp.Or(fraction.FindString(source), jinjaToken.FindString(source))
		switch {
		case token == "":
			w.failf("a tag has no end before %.20q", source)
		case strings.HasPrefix(token, "__"):
			w.failf("the name %.40s is private", token)
		case len(w.tokens) == maxTagTokens:
			w.failf("a tag has more than %d parts", maxTagTokens)
		case token == "{":
			braces++
		case token == "}":
			braces--
		}
		if w.err != nil {
			return "", ""
		}
		w.tokens, source = append(w.tokens, token), source[len(token):]
	}
}

func (w *rewriter) constant(text string) string {
	name := "__" + strconv.Itoa(len(w.variables))
	w.variables[name] = jinja.NewString(text)
	return name
}

func (w *rewriter) text(text string) {
	if text != "" {
		w.out = append(w.out, "{{ __print("+w.constant(text)+") }}")
	}
}

func (w *rewriter) peek(ahead int) string {
	if ahead >= len(w.tokens) {
		return ""
	}
	return w.tokens[ahead]
}

func (w *rewriter) accept(token string) bool {
	found := w.peek(0) == token
	if found {
		w.tokens = w.tokens[1:]
	}
	return found
}

func (w *rewriter) expect(token string) {
	if !w.accept(token) {
		w.failf("%q is missing before %.20q", token, w.peek(0))
	}
}

// word returns the next token, which has to be a name or a number.
func (w *rewriter) word() string {
	token := w.peek(0)
	if !isWord(token) {
		w.failf("a name is missing before %.20q", token)
		return "_"
	}
	w.accept(token)
	return token
}

func isWord(token string) bool { return token != "" && isWordCharacter(rune(token[0])) }

func isLiteral(token string) bool {
	return strings.HasPrefix(token, "'") || strings.HasPrefix(token, `"`)
}

func (w *rewriter) statement() {
	tag := func(parts ...string) { w.out = append(w.out, "{% "+strings.Join(parts, " ")+" %}") }
	switch keyword := w.word(); keyword {
	case "if":
		w.open(keyword)
		tag(keyword, w.tuple(""))
	case "elif":
		tag(keyword, w.tuple(""))
	case "else", "break", "continue":
		tag(keyword)
	case "generation":
		w.open(keyword)
		tag(keyword)
	case "macro":
		w.open(keyword)
		tag(keyword, w.word()+"("+strings.Join(w.parameters(), ",")+")")
	case "for":
		w.loop()
	case "set":
		w.assignment()
	case "endif", "endfor", "endmacro", "endset", "endgeneration":
		if len(w.blocks) == 0 || "end"+w.blocks[len(w.blocks)-1].keyword != keyword {
			w.failf("%s is out of place", keyword)
			return
		}
		w.blocks = w.blocks[:len(w.blocks)-1]
		tag(keyword)
	default:
		w.failf("the statement %.40s is not implemented", keyword)
	}
}

func (w *rewriter) open(keyword string, names ...string) {
	if len(w.blocks) == maxDepth {
		w.failf("statements are nested more than %d deep", maxDepth)
	}
	w.blocks = append(w.blocks, block{keyword, len(w.out), names})
}

func (w *rewriter) parameters() (all []string) {
	w.expect("(")
	for w.err == nil && !w.accept(")") {
		parameter := w.word()
		if w.accept("=") {
			parameter += "=" + w.expression()
		}
		all = append(all, parameter)
		w.accept(",")
	}
	return all
}

// targets reads the names that a loop or an assignment binds. It returns each with its part of a value.
func (w *rewriter) targets(value string) (names []string, parts map[string]string) {
	parenthesized := w.accept("(")
	for names = []string{w.word()}; w.accept(","); {
		names = append(names, w.word())
	}
	if parenthesized {
		w.expect(")")
	}
	parts = map[string]string{names[0]: value}
	if len(names) > 1 {
		for i, name := range names {
			parts[name] = fmt.Sprintf("%s[%d]", value, i)
		}
	}
	return names, parts
}

func set(name, value string) string { return "{% set " + name + " = " + value + " %}" }

func (w *rewriter) loop() {
	names, parts := w.targets("__item")
	w.expect("in")
	tag := "{% for __item in __items(" + w.expression("if") + ")"
	if w.accept("if") {
		w.aliases = parts
		tag += " if " + w.expression()
		w.aliases = nil
	}
	tag += " %}{{ __print(__size()) }}" // Even an empty round costs something.
	w.open("for", names...)
	w.out = append(w.out, "", tag) // resetEachRound adds to both.
	for _, name := range names {
		w.out = append(w.out, set(name, parts[name]))
	}
}

func (w *rewriter) assignment() {
	if w.peek(1) == "." {
		namespace, _, name := w.word(), w.accept("."), w.word()
		w.expect("=")
		w.out = append(w.out, set("__value", "__store("+namespace+","+w.constant(name)+","+w.tuple("")+")"))
		return
	}
	names, parts := w.targets("__value")
	for _, name := range names {
		w.resetEachRound(name)
	}
	if !w.accept("=") {
		w.open("set")
		w.out = append(w.out, "{% set "+names[0]+" %}")
		return
	}
	w.out = append(w.out, set("__value", w.tuple("")))
	for _, name := range names {
		w.out = append(w.out, set(name, parts[name]))
	}
}

// resetEachRound keeps what one round of a loop assigns from the next, where the library would carry it over.
func (w *rewriter) resetEachRound(name string) {
	for i, b := range slices.Backward(w.blocks) {
		if b.keyword == "for" && !slices.Contains(b.names, name) {
			w.blocks[i].names = append(w.blocks[i].names, name)
			w.out[b.at] += set("__outer_"+name, name)
			w.out[b.at+1] += set(name, "__outer_"+name)
		}
		if b.keyword == "for" || b.keyword == "macro" {
			return
		}
	}
}
