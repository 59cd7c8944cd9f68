package torch

import (
	"context"
	"hash/crc32"
	"testing"
	"time"

	"pgregory.net/rapid"

	"depickle/core/internal/kernel"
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

func TestACheckEndsAfterManyScatteredReads(t *testing.T) {
	data := make([]byte, 2*kernel.Chunk+10_000)
	size := int64(len(data))
	e := &entry{file: source.Bytes("f", data), size: size, stored: size, crc: crc32.ChecksumIEEE(data)}
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	for offset := int64(2 * kernel.Chunk); offset < size; offset += 2 {
		if err := e.Fill(ctx, make([]byte, 1), offset); err != nil {
			t.Fatal(err)
		}
	}
	if err := e.Check(ctx); err != nil {
		t.Error(err)
	}
}
