package gguf

import (
	"github.com/x448/float16"

	"depickle/core/internal/kernel"
)

// These functions lay out one block as ggml's structs do. They move eight codes at a time, each a byte of a uint64.

const eachByte = 0x0101010101010101

func putHalf(dst []byte, x float32) { le.PutUint16(dst, float16.Fromfloat32(x).Bits()) }

// putNibbles gives each byte of dst the last four bits of a code of low, and above them those of one of high.
func putNibbles(dst, low, high []byte) {
	for i := 0; i < len(dst); i += 8 {
		le.PutUint64(dst[i:], le.Uint64(low[i:])&(15*eachByte)|le.Uint64(high[i:])&(15*eachByte)<<4)
	}
}

// fifthBits collects that bit of 32 codes. The product moves one bit of each byte into the top byte.
func fifthBits(codes []byte) (bits uint32) {
	for i := 0; i < 32; i += 8 {
		bits |= uint32((le.Uint64(codes[i:])>>4&eachByte)*0x0102040810204080>>56) << i
	}
	return bits
}

func packQ8_0(dst []byte, _ scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, levels[0].Step)
	copy(dst[2:], codes)
}

// Q5_0 stores a code plus 16, which is its two's complement with the fifth bit flipped.
func packQ5_0(dst []byte, _ scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, levels[0].Step)
	le.PutUint32(dst[2:], ^fifthBits(codes))
	putNibbles(dst[6:], codes, codes[16:])
}

func packQ5_1(dst []byte, _ scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, levels[0].Step)
	putHalf(dst[2:], levels[0].Offset)
	le.PutUint32(dst[4:], fifthBits(codes))
	putNibbles(dst[8:], codes, codes[16:])
}

// Q4_K has twelve bytes for sixteen multiples of six bits. Those of the last four groups are split.
func packQ4K(dst []byte, s scales, levels []kernel.Levels, codes []byte) {
	putHalf(dst, s.step)
	putHalf(dst[2:], 0-s.offset)
	for g := range 4 {
		step, offset := byte(multiple(levels[g].Step, s.step)), byte(multiple(levels[g].Offset, s.offset))
		lateStep, lateOffset := byte(multiple(levels[g+4].Step, s.step)), byte(multiple(levels[g+4].Offset, s.offset))
		dst[4+g], dst[8+g], dst[12+g] = step|lateStep>>4<<6, offset|lateOffset>>4<<6, lateStep&15|lateOffset<<4
	}
	nibbles := dst[len(dst)-128:]
	for pair := range 4 {
		putNibbles(nibbles[32*pair:][:32], codes[64*pair:], codes[64*pair+32:])
	}
}

// Q5_K is Q4_K with 32 more bytes in its middle, in which each group has one bit.
func packQ5K(dst []byte, s scales, levels []kernel.Levels, codes []byte) {
	packQ4K(dst, s, levels, codes)
	for i := 0; i < 32; i += 8 {
		var bits uint64
		for g := range 8 {
			bits |= le.Uint64(codes[32*g+i:]) >> 4 & eachByte << g
		}
		le.PutUint64(dst[16+i:], bits)
	}
}

// Q6_K stores a code plus 32, which is its two's complement with the sixth bit flipped.
func packQ6K(dst []byte, s scales, levels []kernel.Levels, codes []byte) {
	for half := range 2 {
		codes := codes[128*half:]
		putNibbles(dst[64*half:][:64], codes, codes[64:])
		for i := 0; i < 32; i += 8 {
			var bits uint64
			for quarter := range 4 {
				bits |= le.Uint64(codes[32*quarter+i:]) >> 4 & (3 * eachByte) << (2 * quarter)
			}
			le.PutUint64(dst[128+32*half+i:], bits^(0xaa*eachByte))
		}
	}
	for g, l := range levels {
		dst[192+g] = byte(multiple(l.Step, s.step))
	}
	putHalf(dst[208:], s.step)
}
