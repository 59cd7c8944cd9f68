package browser

import (
	"slices"
	"sort"
)

// An extent says where in a spool some bytes of a file lie.
type extent struct {
	offset, size int64 // in the file
	part         int
	at           int64 // in the part
}

func (e extent) end() int64 { return e.offset + e.size }

// clip returns what lies between two offsets of the file. The size is not positive if nothing does.
func (e extent) clip(start, end int64) extent {
	start, end = max(start, e.offset), min(end, e.end())
	return extent{offset: start, size: end - start, part: e.part, at: e.at + start - e.offset}
}

// extents are sorted and do not overlap.
type extents []extent

// within returns the range of extents that touch the bytes from start to end.
func (list extents) within(start, end int64) (first, last int) {
	return sort.Search(len(list), func(i int) bool { return list[i].end() > start }),
		sort.Search(len(list), func(i int) bool { return list[i].offset >= end })
}

// put records a write. It replaces whatever it overlaps, and extends the write that it follows on.
func (list extents) put(e extent) extents {
	first, last := list.within(e.offset, e.end())
	pieces := []extent{e}
	if first < last {
		pieces = []extent{list[first].clip(0, e.offset), e, list[last-1].clip(e.end(), list[last-1].end())}
		pieces = slices.DeleteFunc(pieces, func(piece extent) bool { return piece.size <= 0 })
	} else if first > 0 {
		if before := &list[first-1]; before.end() == e.offset && before.part == e.part && before.at+before.size == e.at {
			before.size += e.size
			return list
		}
	}
	return slices.Replace(list, first, last, pieces...)
}
