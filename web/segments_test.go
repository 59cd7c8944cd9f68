package main

import (
	"bytes"
	"testing"
)

func TestJoinedSegmentsGiveTheSameMemory(t *testing.T) {
	const before, after = "\x00asm\x01\x00\x00\x00" + "\x05\x03\x01\x00\x01", "\x00\x02\x01x"
	// Two bytes at 5, and then one at 2.
	module := []byte(before + "\x0b\x0e\x02" + "\x00\x41\x05\x0b\x02bc" + "\x00\x41\x02\x0b\x01a" + after)
	want := before + "\x0b\x0d\x01" + "\x00\x41\x00\x0b\x07\x00\x00a\x00\x00bc" + after
	if got, err := joinSegments(module); err != nil || string(got) != want {
		t.Errorf("got %q (%v), want %q", got, err, want)
	}
	passive := bytes.Replace(module, []byte("\x00\x41\x02"), []byte("\x01\x41\x02"), 1)
	for _, bad := range [][]byte{module[:len(before)+9], passive} {
		if _, err := joinSegments(bad); err == nil {
			t.Errorf("it took %q", bad)
		}
	}
}
