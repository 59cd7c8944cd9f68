package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/ardanlabs/jinja"

	"depickle/core/internal/tree"
	"depickle/internal/human"
)

// libraryFilters are left to the library.
var libraryFilters = strings.Fields(`abs batch capitalize count d default dictsort e escape first float from_json fromjson int items last
	length lower max min reject rejectattr reverse round safe select selectattr sort sum title trim unique upper wordcount`)

// filters and textMethods stand in for those of the library that can multiply a size, or differ from Python's.
var (
	filters = map[string]function{
		"indent": indent, "join": join, "list": listFilter, "map": mapFilter, "replace": replaceText, "string": change(strings.Clone),
		"tojson": toJSON,
	}
	textMethods = map[string]function{
		"replace": replaceText, "format": formatText, "split": splitText, "find": findText,
		"startswith": hasAffix(strings.HasPrefix), "endswith": hasAffix(strings.HasSuffix),
		"strip": strip(strings.TrimFunc), "lstrip": strip(strings.TrimLeftFunc), "rstrip": strip(strings.TrimRightFunc),
	}
	// mapped are the filters that map can apply.
	mapped = map[string]function{
		"lower": change(strings.ToLower), "upper": change(strings.ToUpper), "string": change(strings.Clone),
		"trim": strip(strings.TrimFunc), "tojson": toJSON,
	}
)

func change(f func(string) string) function {
	return func(_ *sandbox, a arguments) (jinja.Value, error) { return jinja.NewString(f(a.text(0, ""))), nil }
}

// listFilter returns what a loop over a value goes through.
func listFilter(s *sandbox, a arguments) (list jinja.Value, err error) {
	switch value := a.get(0, ""); {
	case value.IsList():
		return value, nil
	case value.IsDict():
		list, err = listOf(value.AsDict().Keys, jinja.NewString)
	case value.IsString():
		list, err = listOf([]rune(value.AsString()), func(r rune) jinja.Value { return jinja.NewString(string(r)) })
	default:
		list = jinja.NewList(nil)
	}
	if err != nil {
		return list, err
	}
	return list, s.spend(itemSize * list.AsList().Len())
}

func mapFilter(s *sandbox, a arguments) (jinja.Value, error) {
	list, err := listFilter(s, a)
	if err != nil {
		return list, err
	}
	items := slices.Clone(list.AsList().Items)
	attribute, byAttribute := a.named["attribute"]
	for i := 0; i < len(items) && err == nil; i++ {
		switch filter := mapped[a.text(1, "")]; {
		case byAttribute:
			items[i] = cmp.Or(attributeOf(items[i], printed(attribute)), a.named["default"])
		case filter == nil:
			err = fmt.Errorf("mapping the filter %s is not implemented", human.Clip(a.text(1, ""), 40))
		default:
			items[i], err = filter(s, arguments{positional: items[i : i+1]})
		}
	}
	return jinja.NewList(items), err
}

func attributeOf(value jinja.Value, path string) jinja.Value {
	for name := range strings.SplitSeq(path, ".") {
		if !value.IsDict() {
			return jinja.Undefined()
		}
		value = value.AsDict().Data[name]
	}
	return value
}

func join(s *sandbox, a arguments) (jinja.Value, error) {
	list, err := listFilter(s, a)
	if err != nil {
		return list, err
	}
	var parts []string
	for _, item := range list.AsList().Items {
		if attribute := a.text(2, "attribute"); attribute != "" {
			item = attributeOf(item, attribute)
		}
		parts = append(parts, printed(item))
	}
	return joined(parts, a.text(1, "d"))
}

func indent(_ *sandbox, a arguments) (jinja.Value, error) {
	lines, margin := strings.Split(a.text(0, ""), "\n"), strings.Repeat(" ", max(a.number(1, "width", 4), 0))
	if width := a.get(1, "width"); width.IsString() {
		margin = width.AsString()
	}
	if int64(len(lines))*int64(len(margin)) > maxValueSize {
		return jinja.Value{}, errValueSize
	}
	for i, line := range lines {
		if i == 0 && a.get(2, "first").IsTruthy() || i > 0 && (line != "" || a.get(3, "blank").IsTruthy()) {
			lines[i] = margin + line
		}
	}
	return joined(lines, "\n")
}

func replaceText(_ *sandbox, a arguments) (jinja.Value, error) {
	text, old, replacement := a.text(0, ""), a.text(1, "old"), a.text(2, "new")
	if int64(strings.Count(text, old))*int64(len(replacement)) > maxValueSize {
		return jinja.Value{}, errValueSize
	}
	return jinja.NewString(strings.Replace(text, old, replacement, a.number(3, "count", -1))), nil
}

func formatText(_ *sandbox, a arguments) (jinja.Value, error) {
	parts := strings.Split(a.text(0, ""), "{}")
	for i := range parts {
		if strings.ContainsAny(parts[i], "{}") {
			return jinja.Value{}, errors.New("format is implemented only for plain {}")
		}
		if i > 0 {
			parts[i] = a.text(i, "") + parts[i]
		}
	}
	return joined(parts, "")
}

func splitText(_ *sandbox, a arguments) (jinja.Value, error) {
	text, separator, most := a.text(0, ""), a.get(1, "sep"), a.number(2, "maxsplit", -1)
	if most < 0 {
		most = maxValueSize / itemSize
	}
	if separator.IsString() {
		return listOf(strings.SplitN(text, separator.AsString(), most+1), jinja.NewString)
	}
	var words []string
	for text = strings.TrimLeftFunc(text, unicode.IsSpace); text != ""; {
		end := strings.IndexFunc(text, unicode.IsSpace)
		if end < 0 || len(words) == most {
			end = len(text)
		}
		words, text = append(words, text[:end]), strings.TrimLeftFunc(text[end:], unicode.IsSpace)
	}
	return listOf(words, jinja.NewString)
}

// findText counts characters, as slices do.
func findText(_ *sandbox, a arguments) (jinja.Value, error) {
	if len(a.positional) > 2 {
		return jinja.Value{}, errors.New("find is implemented only for a whole text")
	}
	before, _, found := strings.Cut(a.text(0, ""), a.text(1, ""))
	if !found {
		return jinja.NewInt(-1), nil
	}
	return jinja.NewInt(int64(utf8.RuneCountInString(before))), nil
}

func hasAffix(has func(text, affix string) bool) function {
	return func(_ *sandbox, a arguments) (jinja.Value, error) {
		affixes := []jinja.Value{a.get(1, "")}
		if affixes[0].IsList() {
			affixes = affixes[0].AsList().Items
		}
		return jinja.NewBool(slices.ContainsFunc(affixes, func(affix jinja.Value) bool { return has(a.text(0, ""), printed(affix)) })), nil
	}
}

func strip(trim func(string, func(rune) bool) string) function {
	return func(_ *sandbox, a arguments) (jinja.Value, error) {
		unwanted := unicode.IsSpace
		if characters := a.get(1, "chars"); characters.IsString() {
			unwanted = func(r rune) bool { return strings.ContainsRune(characters.AsString(), r) }
		}
		return jinja.NewString(trim(a.text(0, ""), unwanted)), nil
	}
}

// toJSON is the filter of transformers, which is json.dumps.
func toJSON(_ *sandbox, a arguments) (jinja.Value, error) {
	w := jsonWriter{comma: ", ", colon: ": ", ascii: a.get(1, "ensure_ascii").IsTruthy(), sorted: a.get(4, "sort_keys").IsTruthy()}
	if width := a.number(2, "indent", -1); width >= 0 {
		w.comma, w.lineEnd, w.indent = ",", "\n", strings.Repeat(" ", width)
	}
	if separators := a.get(3, "separators"); separators.IsList() && separators.AsList().Len() == 2 {
		w.comma, w.colon = printed(separators.AsList().Get(0)), printed(separators.AsList().Get(1))
	}
	w.write(a.get(0, ""), w.lineEnd)
	if len(w.out) > maxValueSize {
		return jinja.Value{}, errValueSize
	}
	return jinja.NewString(string(w.out)), nil
}

type jsonWriter struct {
	out                           []byte
	comma, colon, lineEnd, indent string
	ascii, sorted                 bool
}

// write adds a value, whose closing bracket follows margin. It stops once there is too much.
func (w *jsonWriter) write(value jinja.Value, margin string) {
	each := func(brackets string, count int, item func(i int) jinja.Value) {
		w.out = append(w.out, brackets[0])
		for i := 0; i < count && len(w.out) <= maxValueSize; i++ {
			if i > 0 {
				w.out = append(w.out, w.comma...)
			}
			w.out = append(w.out, margin+w.indent...)
			w.write(item(i), margin+w.indent)
		}
		if count > 0 {
			w.out = append(w.out, margin...)
		}
		w.out = append(w.out, brackets[1])
	}
	switch {
	case value.IsList():
		each("[]", value.AsList().Len(), value.AsList().Get)
	case value.IsDict():
		keys := value.AsDict().OrderedKeys()
		if w.sorted {
			slices.Sort(keys)
		}
		each("{}", len(keys), func(i int) jinja.Value {
			w.quote(keys[i])
			w.out = append(w.out, w.colon...)
			return value.AsDict().Data[keys[i]]
		})
	case value.IsString():
		w.quote(value.AsString())
	case value.IsNumber(), value.IsBool():
		w.out = append(w.out, strings.ToLower(printed(value))...)
	default:
		w.out = append(w.out, "null"...)
	}
}

func (w *jsonWriter) quote(text string) {
	for _, r := range string(tree.AppendJSONString(nil, text)) {
		if r < utf8.RuneSelf || !w.ascii {
			w.out = utf8.AppendRune(w.out, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			w.out = fmt.Appendf(w.out, `\u%04x`, unit)
		}
	}
}
