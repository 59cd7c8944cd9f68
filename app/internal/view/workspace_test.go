package view

import (
	"slices"
	"testing"

	"depickle/app/internal/worker"
)

func TestAnyCheckpointOfALongListIsTwoClicksAway(t *testing.T) {
	for _, count := range []int{100, 101, 2000} {
		all := make([]*worker.Entry, count)
		for i := range all {
			all[i] = new(worker.Entry)
		}
		first := toList(all, all[count-1], map[*worker.Entry]string{all[1]: "Base"})
		if len(first) > 100 || !slices.Contains(first, all[1]) {
			t.Errorf("of %d, %d are listed, which have to include the base", count, len(first))
		}
		reached := map[*worker.Entry]bool{}
		for _, clicked := range first {
			for _, e := range toList(all, clicked, nil) {
				reached[e] = true
			}
		}
		if len(reached) != count {
			t.Errorf("two clicks reach %d of %d", len(reached), count)
		}
	}
}
