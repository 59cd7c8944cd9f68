package tokenizer

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"unicode"
)

// tuple reads one expression, or several with commas, up to a closing token or the end of the tag.
func (w *rewriter) tuple(closer string) string {
	first := w.expression()
	if !w.accept(",") {
		return first
	}
	return "__size([" + strings.Join(append([]string{first}, w.items(closer)...), ",") + "])"
}

// list reads items, and the bracket that closes them.
func (w *rewriter) list(closer string) []string {
	items := w.items(closer)
	w.expect(closer)
	return items
}

// items reads values, arguments or the pairs of a dict.
func (w *rewriter) items(closer string) (items []string) {
	for w.peek(0) != closer && w.err == nil {
		item := ""
		if w.peek(1) == "=" {
			item = w.word() + "="
			w.accept("=")
		}
		item += w.expression()
		if closer == "}" {
			w.expect(":")
			item += ":" + w.expression()
		}
		if items = append(items, item); !w.accept(",") {
			break
		}
	}
	return items
}

var operators = strings.Fields("+ - * / // % ** ~ == != < > <= >= and or not in if else")

// expression leaves the precedence of operators to the library.
func (w *rewriter) expression(until ...string) string {
	var parts []string
	for wantsOperand := true; w.err == nil; {
		switch token := w.peek(0); {
		case token == "*" && !wantsOperand && (len(parts) < 2 || !strings.ContainsAny(parts[len(parts)-2], "/%*")):
			w.accept(token) // Only such a product can have a text on its left, and repeat it.
			parts[len(parts)-1] = "__times(" + parts[len(parts)-1] + "," + w.factor() + ")"
		case slices.Contains(operators, token) && !slices.Contains(until, token):
			w.accept(token)
			parts, wantsOperand = append(parts, token), true
		case wantsOperand:
			parts, wantsOperand = append(parts, w.operand()), false
		case len(parts) == 1:
			return parts[0]
		default:
			return "__size(" + strings.Join(parts, " ") + ")"
		}
	}
	return ""
}

func (w *rewriter) factor() string {
	if w.accept("-") {
		return "-" + w.factor()
	}
	base := w.operand()
	if w.accept("**") {
		return base + " ** " + w.factor()
	}
	return base
}

// operand reads a value with its attributes, subscripts, calls, filters and tests.
func (w *rewriter) operand() string {
	value := w.atom()
	for {
		switch {
		case w.accept("."):
			value = w.attribute(value, w.word())
		case w.accept("["):
			value += w.subscript()
		case w.accept("("):
			value = "__call(" + strings.Join(append([]string{value}, w.list(")")...), ",") + ")"
		case w.accept("|"):
			value = w.filter(value, w.word())
		case w.accept("is"):
			value = w.test(value)
		default:
			return "__size(" + value + ")"
		}
	}
}

func (w *rewriter) atom() string {
	switch {
	case isLiteral(w.peek(0)):
		var text strings.Builder
		for token := w.peek(0); isLiteral(token) && w.accept(token); token = w.peek(0) {
			text.WriteString(escape.ReplaceAllStringFunc(token[1:len(token)-1], unescape))
		}
		return w.constant(text.String())
	case w.accept("["):
		return "[" + strings.Join(w.list("]"), ",") + "]"
	case w.accept("{"):
		return "{ " + strings.Join(w.list("}"), ",") + " }"
	case w.accept("("):
		if w.accept(")") {
			return "[]"
		}
		inner := w.tuple(")")
		w.expect(")")
		return inner
	}
	name := w.word()
	return cmp.Or(w.aliases[name], name)
}

// unescape reads one of Python's escapes. One that Python lacks stands for itself.
func unescape(sequence string) string {
	if sequence == "\\\n" {
		return ""
	}
	character, _, _, err := strconv.UnquoteChar(sequence, sequence[1])
	if err != nil {
		return sequence
	}
	return string(character)
}

func (w *rewriter) attribute(value, name string) string {
	switch {
	case unicode.IsDigit(rune(name[0])):
		return value + "[" + name + "]"
	case textMethods[name] != nil, slices.Contains(mutators, name):
		return "__method(" + value + "," + w.constant(name) + ")"
	}
	return value + "." + name
}

func (w *rewriter) subscript() string {
	var parts []string
	for more := true; more; more = w.accept(":") {
		part := ""
		if w.peek(0) != ":" && w.peek(0) != "]" {
			part = w.expression()
		}
		if part != "" && (len(parts) > 0 || w.peek(0) == ":") {
			part = "__bound(" + part + ")"
		}
		parts = append(parts, part)
	}
	w.expect("]")
	return "[" + strings.Join(parts, ":") + "]"
}

func (w *rewriter) filter(value, name string) string {
	var arguments []string
	if w.accept("(") {
		arguments = w.list(")")
	}
	if name != "length" && name != "count" { // These cost nothing, and loops ask them of all messages.
		value = "__size(" + value + ")"
	}
	switch {
	case filters[name] != nil:
		name = "__" + name
	case !slices.Contains(libraryFilters, name): // The library would call a macro of that name, past the sandbox.
		name, arguments = "__unknown", []string{w.constant(name)}
	}
	return value + "|" + name + "(" + strings.Join(arguments, ",") + ")"
}

func (w *rewriter) test(value string) string {
	negation := ""
	if w.accept("not") {
		negation = "not "
	}
	name := w.word()
	if name == "sequence" { // To Jinja a text and a dict are sequences too.
		name = "iterable"
	}
	switch next := w.peek(0); {
	case w.accept("("):
		value, name = "__size("+value+")", name+"("+strings.Join(w.list(")"), ",")+")"
	case isLiteral(next), next == "[", isWord(next) && next != "is" && !slices.Contains(operators, next):
		value, name = "__size("+value+")", name+"("+w.operand()+")"
	}
	return "(" + value + " is " + negation + name + ")"
}
