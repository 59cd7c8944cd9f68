package tree

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/big"
	"path"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// This file reads and writes JSON as Python's json module means it: keys
// keep their order, 1.0 stays a float, and NaN and Infinity are numbers.

// Limits on one JSON text. docs/formats.md lists them.
const (
	maxSize   = 128 << 20
	maxValues = 6_000_000
)

// CheckJSONSize refuses JSON that holds too many values, before anything is built from it.
func CheckJSONSize(name string, data []byte) error {
	if bytes.Count(data, []byte(","))+bytes.Count(data, []byte("["))+bytes.Count(data, []byte("{")) > maxValues {
		return TooLarge("%s holds more than %s values", name, human.Int(maxValues))
	}
	return nil
}

// notANumber stands in for NaN while encoding/json parses. No writer spells zero so.
const notANumber = "-0E-0999"

// ReadJSON parses a file in UTF-8, or in the encoding that its byte order mark names.
func ReadJSON(file source.File) (Node, error) {
	if file.Size > maxSize {
		return Node{}, TooLarge("%s is JSON of more than %d MiB", file.Name, maxSize>>20)
	}
	data, err := file.Text()
	if err != nil {
		return Node{}, err
	}
	if err := CheckJSONSize(file.Name, data); err != nil {
		return Node{}, err
	}
	data = spellNonFinite(data)
	invalid := func(offset int, cause string) error {
		line := 1 + bytes.Count(data[:min(max(offset, 0), len(data))], []byte("\n"))
		return diag.Errorf("bad-json", "Correct that line and save the file as UTF-8, or get it again.",
			"%s, line %d, is not valid JSON: %s", file.Name, line, cause)
	}
	start := 0
	for line := range bytes.Lines(data) {
		if !utf8.Valid(line) {
			return Node{}, invalid(start, "the text is not UTF-8")
		}
		start += len(line)
	}
	// Unmarshal places a syntax error more exactly than a token stream does.
	if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(data, new(json.RawMessage))); ok {
		return Node{}, invalid(int(syntax.Offset)-1, human.Printable(syntax.Error()))
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.UseNumber()
	node, err := parse(decoder, 0)
	if err != nil {
		return Node{}, invalid(int(decoder.InputOffset()), err.Error())
	}
	return node, nil
}

// NormalizeJSON returns a JSON file as plain UTF-8, which is all that Python's loaders
// take. Any other file comes back as it is.
func NormalizeJSON(file source.File) (source.File, error) {
	if !strings.HasSuffix(file.Name, ".json") || file.Size < 2 || file.Size > maxSize {
		return file, nil
	}
	var first [1]byte
	if err := file.Fill(first[:], 0); err != nil || first[0] < utf8.RuneSelf {
		return file, err // Without a byte order mark, a large tokenizer need not be held in memory.
	}
	data, err := file.Text()
	return source.Bytes(file.Name, data), err
}

// spellNonFinite replaces NaN and Infinity outside strings with JSON numbers.
func spellNonFinite(data []byte) []byte {
	var out []byte
	copied, inString := 0, false
	replace := func(at int, word, number string) {
		if !inString && bytes.HasPrefix(data[at:], []byte(word)) {
			out, copied = append(append(out, data[copied:at]...), number...), at+len(word)
		}
	}
	for i := 0; i < len(data); i++ {
		switch data[i] {
		case '\\':
			i++
		case '"':
			inString = !inString
		case 'N':
			replace(i, "NaN", notANumber)
		case 'I':
			replace(i, "Infinity", "1e999")
		}
	}
	if out == nil {
		return data
	}
	return append(out, data[copied:]...)
}

func parse(decoder *json.Decoder, depth int) (Node, error) {
	token, err := decoder.Token()
	if text, isNumber := token.(json.Number); isNumber {
		return number(string(text)), nil
	}
	if _, opens := token.(json.Delim); !opens {
		return Of(token), err
	}
	if depth == MaxDepth {
		return Node{}, errors.New("it nests too deeply")
	}
	c := &Container{Kind: List}
	if token == json.Delim('{') {
		c.Kind = Dict
	}
	for decoder.More() {
		var item Item
		if c.Kind == Dict {
			item.Key, _ = parse(decoder, depth+1) // The syntax is known to be sound.
		}
		if item.Value, err = parse(decoder, depth+1); err != nil {
			return Node{}, err
		}
		c.PutItem(item)
	}
	_, err = decoder.Token() // the closing bracket
	return Of(c), err
}

func number(text string) Node {
	if text == notANumber {
		return Of(math.NaN())
	}
	if value, err := strconv.ParseInt(text, 10, 64); err == nil {
		return Of(value)
	}
	const maxDigits = 4300 // Python's own limit
	if len(text) <= maxDigits && !strings.ContainsAny(text, ".eE") {
		if value, ok := new(big.Int).SetString(text, 10); ok {
			return Of(value)
		}
	}
	value, _ := strconv.ParseFloat(text, 64) // Out of range is infinite, as in Python.
	return Of(value)
}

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
