package human_test

import (
	"testing"

	"depickle/internal/human"
)

func TestWording(t *testing.T) {
	for _, test := range [][2]string{
		{human.Bytes(999), "999 B"}, {human.Bytes(999_500), "1 MB"}, {human.Bytes(497_903_000), "498 MB"}, {human.Bytes(-1500), "-1.5 kB"},
		{human.Short(124_439_808), "124M"}, {human.Int(-123_456), "-123,456"}, {human.Int(1000), "1,000"},
		{human.Count(1, "tensor"), "1 tensor"}, {human.List([]string{"a", "b", "c"}, 2), "a, b and 1 more"},
		{human.Clip("größe", 3), "grö…"}, {human.Clip("größe", 5), "größe"},
		{human.Printable("权\x1b[2J\u202e\xff \"x\""), `权\x1b[2J\u202e\xff "x"`},
		{human.Prose("a\n\tb\r\x1b\u202e\ufffd"), "a\n\tb" + `\r\x1b\u202e` + "\ufffd"},
	} {
		if test[0] != test[1] {
			t.Errorf("got %q, want %q", test[0], test[1])
		}
	}
}

func TestParseBytes(t *testing.T) {
	for text, want := range map[string]int64{
		"5GB": 5e9, "5G": 5e9, "500m": 5e8, "1.5 gib": 3 << 29, "200": 200,
		"0": 0, "-1GB": 0, "1,5G": 0, "5 parsecs": 0, "": 0, "1e30": 0,
	} {
		if got, err := human.ParseBytes(text); got != want || (err == nil) != (want > 0) {
			t.Errorf("%q gives %d, %v; want %d", text, got, err, want)
		}
	}
}
