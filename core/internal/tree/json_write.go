package tree

import (
	"fmt"
	"math"
	"path"
	"slices"
	"strings"

	"depickle/internal/human"
)

// WriteJSON returns strict JSON, indented by four spaces. NaN becomes null, and
// infinity 1e999, which Python reads back as such. An object becomes its
// attributes, and whatever else JSON lacks becomes its description.
func WriteJSON(n Node) ([]byte, error) {
	w := writer{}
	if err := w.node(n, 0); err != nil {
		return nil, err
	}
	return append(w.out, '\n'), nil
}

// AppendJSONString appends text as a JSON string, escaping only the quote, the
// backslash and control bytes. Invalid UTF-8 is replaced.
func AppendJSONString(out []byte, text string) []byte {
	out = append(out, '"')
	for _, b := range []byte(strings.ToValidUTF8(text, "\uFFFD")) {
		switch short := strings.IndexByte("\"\\\b\f\n\r\t", b); {
		case short >= 0:
			out = append(out, '\\', `"\bfnrt`[short])
		case b < ' ':
			out = fmt.Appendf(out, `\u%04x`, b)
		default:
			out = append(out, b)
		}
	}
	return append(out, '"')
}

var nonFinite = strings.NewReplacer("nan", "null", "inf", "1e999")

type writer struct {
	out   []byte
	above []*Container
}

func (w *writer) node(n Node, depth int) error {
	if len(w.out) > maxSize/2 || depth > MaxDepth {
		return TooLarge("its settings would make JSON of more than %d MiB or %d levels", maxSize/2>>20, MaxDepth)
	}
	switch n.Kind() {
	case Absent, None:
		w.out = append(w.out, "null"...)
	case Bool:
		w.out = append(w.out, strings.ToLower(n.String())...)
	case Int:
		w.out = append(w.out, Repr(n, math.MaxInt16)...)
	case Float:
		w.out = append(w.out, nonFinite.Replace(n.String())...)
	case List, Tuple, Set:
		return w.container(n, "[]", depth)
	case Dict:
		return w.container(n, "{}", depth)
	case Object:
		if c := Unwrap(n); IsMapping(n) || len(c.Args) == 0 && c.State.Kind() == Dict {
			return w.container(n, "{}", depth)
		}
		w.out = AppendJSONString(w.out, describe(n))
	default:
		w.out = AppendJSONString(w.out, n.String())
	}
	return nil
}

// describe spells a pathlib path as its text, and any other object as a call.
func describe(object Node) string {
	args := Unwrap(object).Args
	if !strings.HasPrefix(object.Class(), "pathlib.") || len(args) > 100 {
		return object.String()
	}
	parts := make([]string, len(args))
	for i, part := range args {
		parts[i] = human.Clip(part.String(), 4096)
	}
	return path.Join(parts...)
}

func (w *writer) container(n Node, brackets string, depth int) error {
	if slices.Contains(w.above[:depth], Unwrap(n)) {
		w.out = append(w.out, "null"...) // It contains itself.
		return nil
	}
	w.above = append(w.above[:depth], Unwrap(n))
	w.out = append(w.out, brackets[0])
	separator := ""
	for key, value := range n.Children() {
		w.out = append(w.out, separator+"\n"+strings.Repeat("    ", depth+1)...)
		if brackets == "{}" {
			w.out = append(AppendJSONString(w.out, key.String()), ": "...)
		}
		if err := w.node(value, depth+1); err != nil {
			return err
		}
		separator = ","
	}
	if separator != "" {
		w.out = append(w.out, "\n"+strings.Repeat("    ", depth)...)
	}
	w.out = append(w.out, brackets[1])
	return nil
}
