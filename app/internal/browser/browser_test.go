package browser

import (
	"bytes"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"depickle/internal/testing/fixture"
)

func TestExtentsActLikeAFile(t *testing.T) {
	const base = 1<<32 - 40 // Offsets cross 4 GiB.
	fixture.Property(t, 500, func(t *rapid.T) {
		var list extents
		want, parts := make([]byte, 100), [][]byte{nil}
		for write := range rapid.IntRange(1, 30).Draw(t, "writes") {
			if rapid.IntRange(0, 4).Draw(t, "new part") == 0 {
				parts = append(parts, nil)
			}
			offset := rapid.IntRange(0, 80).Draw(t, "offset")
			data, part := make([]byte, rapid.IntRange(1, 20).Draw(t, "size")), len(parts)-1
			for i := range data {
				data[i] = byte(1 + (write*20+i)%255)
			}
			list = list.put(extent{offset: base + int64(offset), size: int64(len(data)), part: part, at: int64(len(parts[part]))})
			parts[part] = append(parts[part], data...)
			copy(want[offset:], data)
		}
		got, end := make([]byte, len(want)), int64(0)
		for _, e := range list {
			if e.offset < end || e.size <= 0 {
				t.Fatalf("%+v is out of order in %+v", e, list)
			}
			copy(got[e.offset-base:], parts[e.part][e.at:][:e.size])
			end = e.end()
		}
		if !bytes.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}

func TestConsecutiveWritesMakeOneExtent(t *testing.T) {
	var list extents
	for offset := range int64(1000) {
		list = list.put(extent{offset: offset, size: 1, at: offset})
	}
	if len(list) != 1 {
		t.Errorf("got %d extents", len(list))
	}
}

func TestRefuse(t *testing.T) {
	for _, c := range []struct {
		Abilities
		size   int64
		wayOut string
	}{
		{Abilities{}, 1 << 50, ""},
		{Abilities{Store: OPFS, Room: 1000}, 1000, ""},
		{Abilities{Store: OPFS, Room: 1000, Secure: true, PickFolder: true}, 1001, "Save to a folder"},
		{Abilities{Store: OPFS, Room: 1000, Secure: true, Firefox: true}, 1001, "Chrome or Edge"},
		{Abilities{Store: IndexedDB}, 5e9, ""},
		{Abilities{Store: IndexedDB, Firefox: true}, 1e9, ""},
		{Abilities{Store: IndexedDB, Firefox: true}, 2e9, "https"},
		{Abilities{Store: Memory}, 2e8, ""},
		{Abilities{Store: Memory, Room: 1e10}, 3e8, "command line"},
	} {
		if err := c.Refuse(c.size); (err == nil) != (c.wayOut == "") || err != nil && !strings.Contains(err.Error(), c.wayOut) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}
