package kernel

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
