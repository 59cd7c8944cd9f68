package tree

import (
	"strings"
	"testing"

	"depickle/core/source"
)

func TestRead(t *testing.T) {
	for text, want := range map[string]string{
		"eps: 1.0e-05\nbase: 10000\nbias: false\nscalar: null\nname: '7'": "{'eps': 1e-05, 'base': 10000, 'bias': False, 'scalar': None, 'name': '7'}",
		"\xef\xbb\xbfa: 1\r\nb: [x, 2]\r\n":                               "{'a': 1, 'b': ['x', 2]}",
		"\xff\xfea\x00:\x00 \x001\x00":                                    "{'a': 1}",
		"a: &x {k: 1}\nb: *x":                                             "{'a': {'k': 1}, 'b': {'k': 1}}",
		"a: !!python/name:os.system ''":                                   "{'a': ''}",
		"":                                                                "None",
	} {
		got, err := ReadYAML(source.Bytes("x.yaml", []byte(text)))
		if spelled := Repr(got, 200); err != nil || spelled != want {
			t.Errorf("%q gives %s, %v; want %s", text, spelled, err, want)
		}
	}
}

func TestFaults(t *testing.T) {
	for text, want := range map[string]string{"a: 1\nb: [": "x.yaml is not valid yaml: line 2",
		strings.Repeat("#", maxYAMLSize+1): "more than 1 MiB"} {
		if _, err := ReadYAML(source.Bytes("x.yaml", []byte(text))); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func FuzzRead(f *testing.F) {
	f.Add("a: &x [1, *x]\nb: {c: 1e-5}")
	f.Fuzz(func(_ *testing.T, text string) {
		node, _ := ReadYAML(source.Bytes("x.yaml", []byte(text)))
		Repr(node, 1000)
	})
}
