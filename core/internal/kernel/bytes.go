package kernel

import (
	"bytes"
	"crypto/subtle"
	"hash/crc32"
	"runtime"
	"sync"
)

// Equal reports whether a and b hold the same bytes.
func Equal(a, b []byte) bool {
	if runtime.GOARCH == "wasm" { // where bytes.Equal takes one byte at a time
		return equalWords(a, b)
	}
	return bytes.Equal(a, b)
}

func equalWords(a, b []byte) bool {
	if len(a) != len(b) {
		return false
	}
	if n := bulk(vector.equal != nil, len(a), byteStep); n > 0 {
		return vector.equal(&a[0], &b[0], uintptr(n)) && bytes.Equal(a[n:], b[n:])
	}
	i := 0
	for ; i+64 <= len(a); i += 64 {
		x, y := (*[64]byte)(a[i:i+64]), (*[64]byte)(b[i:i+64])
		diff := func(at int) uint64 { return le.Uint64(x[at:]) ^ le.Uint64(y[at:]) }
		if diff(0)|diff(8)|diff(16)|diff(24)|diff(32)|diff(40)|diff(48)|diff(56) != 0 {
			return false
		}
	}
	return bytes.Equal(a[i:], b[i:])
}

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

// exponents holds each format's exponent bits, for all the elements in 32 bits.
// An element with all of them set is NaN or infinite.
var exponents = [...]uint32{F32: 0x7f800000, F16: 0x7c007c00, BF16: 0x7f807f80}

// NonFinite counts the NaNs and the infinities in p.
func NonFinite(f Format, p []byte) (nan, inf int) {
	const blockSize = 16 << 10 // One bad element slows down only its own block.
	for len(p) > 0 {
		block := p[:min(len(p), blockSize)]
		p = p[len(block):]
		if n := len(block) &^ (byteStep - 1); n > 0 && allFinite(block[:n], exponents[f]) {
			block = block[n:]
		}
		nans, infs := countNonFinite(f, block)
		nan, inf = nan+nans, inf+infs
	}
	return nan, inf
}

// allFinite adds one to every exponent, which carries into the sign bit only if it was all ones.
func allFinite(p []byte, exponents uint32) bool {
	if vector.allFinite != nil {
		return vector.allFinite(&p[0], uintptr(len(p)), exponents)
	}
	mask := uint64(exponents)<<32 | uint64(exponents)
	ones, signs := mask&^(mask<<1), mask<<1&^mask
	var carries uint64
	for i := 0; i < len(p); i += 64 {
		x := (*[64]byte)(p[i : i+64])
		bump := func(at int) uint64 { return le.Uint64(x[at:])&mask + ones }
		carries |= bump(0) | bump(8) | bump(16) | bump(24) | bump(32) | bump(40) | bump(48) | bump(56)
	}
	return carries&signs == 0
}

func countNonFinite(f Format, p []byte) (nan, inf int) {
	size := f.Size()
	infinity := exponents[f] >> (32 - 8*size)
	for ; len(p) >= size; p = p[size:] {
		magnitude := uint32(le.Uint16(p)) & 0x7fff
		if f == F32 {
			magnitude = le.Uint32(p) & 0x7fffffff
		}
		if magnitude > infinity {
			nan++
		} else if magnitude == infinity {
			inf++
		}
	}
	return nan, inf
}
