package torch

import (
	"hash/crc32"
	"testing"

	"pgregory.net/rapid"

	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

func TestAChecksumIsPutTogetherFromReadsInAnyOrder(t *testing.T) {
	ctx := t.Context()
	fixture.Property(t, 300, func(t *rapid.T) {
		data := rapid.SliceOfN(rapid.Byte(), 1, 200).Draw(t, "data")
		size := int64(len(data))
		e := &entry{file: source.Bytes("f", data), size: size, stored: size, crc: crc32.ChecksumIEEE(data)}
		damaged := e.crc != 0 && rapid.Bool().Draw(t, "damaged")
		if damaged {
			data[rapid.IntRange(0, len(data)-1).Draw(t, "byte")] ^= 1
		}
		for range rapid.IntRange(0, 8).Draw(t, "reads") {
			start := rapid.Int64Range(0, size).Draw(t, "start")
			if err := e.Fill(ctx, make([]byte, rapid.Int64Range(0, size-start).Draw(t, "length")), start); err != nil {
				t.Fatal(err)
			}
		}
		if err := e.Check(ctx); (diag.CodeOf(err) == "bad-checksum") != damaged {
			t.Fatalf("got %v", err)
		}
	})
}
