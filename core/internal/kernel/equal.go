package kernel

import (
	"bytes"
	"runtime"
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
