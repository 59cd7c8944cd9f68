package checkpoint_test

import (
	"slices"
	"testing"

	"depickle/core/checkpoint"
	"depickle/core/source"
	"depickle/internal/testing/fixture"
)

func TestABranchLeavesOutKeysThatOnlyStartLikeIt(t *testing.T) {
	entry := func(key, value string) string { return fixture.Text(key) + value }
	dict := func(entries string) string { return "}(" + entries + "u" }
	weight, decay := fixture.Vector("0", 2), fixture.Vector("1", 2)
	for name, c := range map[string]struct {
		entries, path string
		want          []string
	}{
		"beside a dict":    {entry("ema", dict(entry("w", weight))) + entry("ema.decay", decay), "ema", []string{"w"}},
		"beside a tensor":  {entry("ema", weight) + entry("ema.decay", decay), "ema", []string{"tensor"}},
		"of the same name": {entry("ema", dict(entry("decay", weight))) + entry("ema.decay", decay), "ema", []string{"decay"}},
		"a level above": {entry("a", dict(entry("b", dict(entry("w", weight))))) + entry("a.b.c", dict(entry("d", decay))),
			"a.b", []string{"w"}},
		"flat keys": {entry("ema", "\x88") + entry("ema.w", weight) + entry("ema.v", decay), "ema", []string{"w", "v"}},
	} {
		data := fixture.TorchZip(t, dict(c.entries), map[string][]byte{"0": []byte("12345678"), "1": []byte("87654321")})
		opened, err := checkpoint.Open(t.Context(), []source.File{source.Bytes("model.pt", data)})
		if err != nil {
			t.Fatal(err)
		}
		w, err := opened.Weights(c.path)
		if err != nil {
			t.Fatal(err)
		}
		var got []string
		for _, taken := range w.Tensors {
			got = append(got, taken.Name)
		}
		if !slices.Equal(got, c.want) || len(got)+len(w.Other) != 2 {
			t.Errorf("%s: took %q and left %d, want %q", name, got, len(w.Other), c.want)
		}
	}
}
