package tree_test

import (
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"depickle/core/internal/tree"
	"depickle/core/source"
)

const sample = `{"z": 1.0, "a": [1, 1e-05, NaN, -Infinity],
 "text": "NaN \" Infinity é", "big": 100000000000000000000, "none": null, "on": true, "empty": {}}`

func TestEveryEncodingReadsAlike(t *testing.T) {
	const want = `{'z': 1.0, 'a': [1, 1e-05, nan, -inf], 'text': 'NaN " Infinity é', 'big': 100000000000000000000, 'none': None, 'on': True, 'empty': {}}`
	texts := []string{sample, "\uFEFF" + sample, strings.ReplaceAll(sample, "\n", "\r\n")}
	for _, order := range []unicode.Endianness{unicode.LittleEndian, unicode.BigEndian} {
		text, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(sample)
		texts = append(texts, text)
	}
	for _, text := range texts {
		file := source.Bytes("config.json", []byte(text))
		if got, err := tree.ReadJSON(file); err != nil || tree.Repr(got, 500) != want {
			t.Errorf("%q gives %s, %v", text[:8], tree.Repr(got, 500), err)
		}
		plain, err := tree.NormalizeJSON(file)
		head := make([]byte, 4)
		if err != nil || plain.Fill(head, 0) != nil || string(head) != `{"z"` {
			t.Errorf("%q is normalised to %q, %v", text[:8], head, err)
		}
	}
}

func TestErrorsGiveFileAndLine(t *testing.T) {
	for text, want := range map[string]string{
		"{\n\"a\": 1,\n}":               "line 3",
		"{\n\"a\": NaN,\n\"b\": 'x'\n}": "line 3",
		"{\n\"a\": \"caf\xe9\"}":        "line 2",
		"":                              "line 1",
		"{\x00}\x00":                    "line 1",
		"{}\n{}":                        "line 2",
		strings.Repeat("[", 5000) + strings.Repeat("]", 5000): "line 1",
	} {
		if _, err := tree.ReadJSON(source.Bytes("run/config.json", []byte(text))); err == nil || !strings.HasPrefix(err.Error(), "run/config.json, "+want) {
			t.Errorf("%.20q gives %v, want %s", text, err, want)
		}
	}
}

func TestWriteIsStrictJSONWithPythonsNumbers(t *testing.T) {
	const want = `{
    "z": 1.0,
    "a": [
        1,
        1e-05,
        null,
        -1e999
    ],
    "text": "NaN \" Infinity é",
    "big": 100000000000000000000,
    "none": null,
    "on": true,
    "empty": {}
}
`
	node, _ := tree.ReadJSON(source.Bytes("config.json", []byte(sample)))
	if got, err := tree.WriteJSON(node); err != nil || string(got) != want {
		t.Errorf("got %s, %v", got, err)
	}
}
