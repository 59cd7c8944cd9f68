package pyjson

import (
	"fmt"
	"math"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// Write returns strict JSON, indented by four spaces. NaN becomes null, and
// infinity 1e999, which Python reads back as such. An object becomes its
// attributes, and whatever else JSON lacks becomes its description.
func Write(n tree.Node) ([]byte, error) {
	w := writer{}
	if err := w.node(n, 0); err != nil {
		return nil, err
	}
	return append(w.out, '\n'), nil
}

// AppendString appends text as a JSON string, escaping only the quote, the
// backslash and control bytes. Invalid UTF-8 is replaced.
func AppendString(out []byte, text string) []byte {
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
	above []*tree.Container
}

func (w *writer) node(n tree.Node, depth int) error {
	if len(w.out) > maxSize/2 || depth > tree.MaxDepth {
		return tree.TooLarge("its settings would make JSON of more than %d MiB or %d levels", maxSize/2>>20, tree.MaxDepth)
	}
	switch n.Kind() {
	case tree.Absent, tree.None:
		w.out = append(w.out, "null"...)
	case tree.Bool:
		w.out = append(w.out, strings.ToLower(n.String())...)
	case tree.Int:
		w.out = append(w.out, tree.Repr(n, math.MaxInt16)...)
	case tree.Float:
		w.out = append(w.out, nonFinite.Replace(n.String())...)
	case tree.List, tree.Tuple, tree.Set:
		return w.container(n, "[]", depth)
	case tree.Dict:
		return w.container(n, "{}", depth)
	case tree.Object:
		if c := tree.Unwrap(n); tree.IsMapping(n) || len(c.Args) == 0 && c.State.Kind() == tree.Dict {
			return w.container(n, "{}", depth)
		}
		w.out = AppendString(w.out, describe(n))
	default:
		w.out = AppendString(w.out, n.String())
	}
	return nil
}

// describe spells a pathlib path as its text, and any other object as a call.
func describe(object tree.Node) string {
	args := tree.Unwrap(object).Args
	if !strings.HasPrefix(object.Class(), "pathlib.") || len(args) > 100 {
		return object.String()
	}
	parts := make([]string, len(args))
	for i, part := range args {
		parts[i] = human.Clip(part.String(), 4096)
	}
	return path.Join(parts...)
}

func (w *writer) container(n tree.Node, brackets string, depth int) error {
	if slices.Contains(w.above[:depth], tree.Unwrap(n)) {
		w.out = append(w.out, "null"...) // It contains itself.
		return nil
	}
	w.above = append(w.above[:depth], tree.Unwrap(n))
	w.out = append(w.out, brackets[0])
	separator := ""
	for key, value := range n.Children() {
		w.out = append(w.out, separator+"\n"+strings.Repeat("    ", depth+1)...)
		if brackets == "{}" {
			w.out = append(AppendString(w.out, key.String()), ": "...)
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
