package kernel

import (
	"math"
	"testing"
)

// Narrow is held against PyTorch elsewhere. Here its result has to pass, and neither neighbour nor the other sign.
func TestIsRoundedPassesOnlyTheNearest(t *testing.T) {
	for _, from := range []Format{F32, F16, BF16} {
		lows := []uint32{0}
		if from == F32 { // on and beside the midpoints of both narrow formats
			lows = []uint32{0, 1, 0xfff, 0x1000, 0x1001, 0x3000, 0x7fff, 0x8000, 0x8001, 0xefff, 0xf000, 0xffff}
		}
		src, got, value := make([]byte, 4), make([]byte, 4), make([]float32, 1)
		for high := range uint32(1 << 16) {
			for _, low := range lows {
				le.PutUint32(src, (high<<16|low)>>(32-8*from.Size()))
				Widen(value, src, from)
				for _, to := range []Format{F32, F16, BF16} {
					Narrow(got, value, to)
					right := elementAt(got, 0, to)
					for _, bits := range []uint32{right, right + 1, right - 1, right ^ 1<<(8*to.Size()-1)} {
						if bits != right && math.IsNaN(float64(value[0])) {
							bits = 0 // Any NaN will do for a NaN, but no number.
						}
						le.PutUint32(got, bits)
						if IsRounded(got[:to.Size()], to, src, from) != (bits == right) {
							t.Fatalf("format %d to %d: %x rounds to %x, and the answer for %x is wrong", from, to, src, right, bits)
						}
					}
				}
			}
		}
	}
}
