package compare

import (
	"testing"

	"depickle/core/internal/tree"
)

func TestGraphsThatBlowUpAreComparedOnce(t *testing.T) {
	graph := func(leaf int) tree.Node {
		n := tree.Sequence(tree.List, tree.Of(leaf))
		for range 60 {
			n = tree.Sequence(tree.List, n, n)
		}
		root := tree.NewDict()
		root.Put("self", root)
		root.Put("paths", n)
		return tree.Of(root)
	}
	d := newDiffer(t.Context())
	if d.walk("", graph(1), graph(2), 0); d.err != nil || len(d.settings) != 1 || *d.settings[0].B != "[2]" {
		t.Errorf("got %v, %v", d.settings, d.err)
	}
}
