package kernel

import (
	"crypto/subtle"
	"hash/crc32"
	"runtime"
	"sync"
)

// CRC32 returns the IEEE checksum crc updated with p, as [crc32.Update] does.
func CRC32(crc uint32, p []byte) uint32 {
	if runtime.GOARCH == "wasm" { // which has no carry-less multiplication for hash/crc32 to use
		return foldedCRC(crc, p)
	}
	return crc32.Update(crc, crc32.IEEETable, p)
}

// The CRC polynomial divides x³⁰⁰+x¹⁵⁵+x¹¹⁷+x⁸⁹+1, and so also its 64th power, which has the same
// five terms with exponents that count 8-byte words. Adding a multiple of the polynomial to a
// message keeps its CRC, so a byte can be cleared by XORing it into the bytes these distances ahead.
// That is the Chorba method.
const (
	lag1 = 8 * (300 - 155)
	lag2 = 8 * (300 - 117)
	lag3 = 8 * (300 - 89)
	lag4 = 8 * 300
)

// A crcWindow holds the last lag4 cleared bytes, then room for the next ones. It fits the L1 cache.
type crcWindow [lag4 + 16<<10]byte

var crcWindows = sync.Pool{New: func() any { return new(crcWindow) }}

// foldedCRC clears all of p but its end, and leaves only that to the slow table lookups.
func foldedCRC(crc uint32, p []byte) uint32 {
	if len(p) < 2*lag4 {
		return crc32.Update(crc, crc32.IEEETable, p)
	}
	window := crcWindows.Get().(*crcWindow)
	defer crcWindows.Put(window)
	cleared, next := window[:lag4], window[lag4:]

	// The running checksum is to be XORed into p's first bytes, and lag4 carries it there.
	clear(cleared)
	le.PutUint32(cleared, ^crc)
	for len(p) >= lag4+byteStep {
		n := min(len(next), (len(p)-lag4)&^(byteStep-1))
		window.fold(p[:n])
		copy(cleared, window[n:])
		p = p[n:]
	}

	end := next[:copy(next, p)]
	for _, lag := range [...]int{lag1, lag2, lag3, lag4} {
		subtle.XORBytes(end, end, cleared[lag4-lag:])
	}
	return crc32.Update(^uint32(0), crc32.IEEETable, end)
}

// fold puts p after the cleared bytes, with all that earlier bytes carry into it.
func (w *crcWindow) fold(p []byte) {
	if vector.foldCRC != nil {
		vector.foldCRC(&w[lag4], &p[0], uintptr(len(p)))
		return
	}
	for i := 0; i < len(p); i += 32 {
		in, v := (*[32]byte)(p[i:i+32]), (*[lag4 + 32]byte)(w[i:i+lag4+32])
		back := func(lag, at int) uint64 { return le.Uint64(v[lag4-lag+at:]) }
		le.PutUint64(v[lag4:], le.Uint64(in[:])^back(lag1, 0)^back(lag2, 0)^back(lag3, 0)^back(lag4, 0))
		le.PutUint64(v[lag4+8:], le.Uint64(in[8:])^back(lag1, 8)^back(lag2, 8)^back(lag3, 8)^back(lag4, 8))
		le.PutUint64(v[lag4+16:], le.Uint64(in[16:])^back(lag1, 16)^back(lag2, 16)^back(lag3, 16)^back(lag4, 16))
		le.PutUint64(v[lag4+24:], le.Uint64(in[24:])^back(lag1, 24)^back(lag2, 24)^back(lag3, 24)^back(lag4, 24))
	}
}
