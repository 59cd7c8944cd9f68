package tensor

import (
	"slices"
	"testing"
)

func TestSplit(t *testing.T) {
	type parts struct {
		stack string
		index int
		rest  string
	}
	for name, want := range map[string]parts{
		"model.layers.3.mlp.weight":          {"model.layers", 3, "mlp.weight"},
		"h.10.attn.bias":                     {"h", 10, "attn.bias"},
		"encoder.block.1.layer.0.q":          {"encoder.block", 1, "layer.0.q"},
		"single_transformer_blocks.2.weight": {"single_transformer_blocks", 2, "weight"},
		"players.3.weight":                   {rest: "players.3.weight"},
		"layers.3":                           {rest: "layers.3"},
		"layers.-3.weight":                   {rest: "layers.-3.weight"},
	} {
		stack, index, rest, ok := SplitLayer(name)
		if got := (parts{stack, index, rest}); got != want || ok != (want.stack != "") {
			t.Errorf("%s: got %v and %v, want %v", name, got, ok, want)
		}
	}
}

func TestOrderAndLabels(t *testing.T) {
	for _, c := range []struct{ names, want []string }{
		{[]string{"head.weight", "h.10.w", "h.2.w"}, []string{"2", "10", "other"}},
		{[]string{"b.h.0.w", "a.h.1.w"}, []string{"a.h.1", "b.h.0"}},
	} {
		var places []Place
		for _, name := range c.names {
			places = append(places, PlaceOf(name))
		}
		slices.SortFunc(places, Place.Compare)
		if got := LayerLabels(places); !slices.Equal(got, c.want) {
			t.Errorf("got %v, want %v", got, c.want)
		}
	}
}
