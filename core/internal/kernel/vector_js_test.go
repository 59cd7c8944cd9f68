package kernel

import (
	"hash/crc32"
	"testing"
	"unsafe"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
)

const side = 96 // of the matrices in everyResult

// Addresses from 2 GiB up are negative to JavaScript and to signed instructions.
func TestKernelsWorkAcross2GiB(t *testing.T) {
	const matrixBytes = 4 * side * side
	memory := make([]byte, 1<<31+3*matrixBytes)
	edge := 1<<31 - int(uintptr(unsafe.Pointer(&memory[0])))
	for range eachRoute(t) {
		want := everyResult(make([]byte, 3*matrixBytes))
		for below := 0; below < 3*matrixBytes; below += matrixBytes / 2 {
			if diff := cmp.Diff(want, everyResult(memory[edge-below:]), cmpopts.EquateApprox(1e-5, 0)); diff != "" {
				t.Errorf("starting %d bytes below 2 GiB (-want +got):\n%s", below, diff)
			}
		}
	}
}

// everyResult runs each kernel on three matrices at the start of memory.
func everyResult(memory []byte) (results []any) {
	const n = side * side
	all := unsafe.Slice((*float32)(unsafe.Pointer(&memory[0])), 3*n)
	x, y, z := all[:n], all[n:2*n], all[2*n:]
	copy(all, randomFloats(seeded(), len(all)))
	note := func(values ...any) { results = append(append(results, values...), crc32.ChecksumIEEE(bytesOf(all))) }

	note(CRC32(0, bytesOf(all)), Audit(x, y, z, 0.5, 0.1))
	note(Sums(all))
	for _, size := range []int{2, 4} {
		Transpose(bytesOf(y), side*size, bytesOf(x), 4*side, side, side, size)
		note(EqualTransposed(bytesOf(y), side*size, bytesOf(x), 4*side, side, side, size))
	}
	for _, f := range []Format{F16, BF16} {
		Narrow(bytesOf(y), x, f)
		Widen(z, bytesOf(y), f)
		note(NonFinite(F16, bytesOf(z)))
	}
	for _, f := range []Format{F32, F16, BF16} {
		Narrow(bytesOf(y), x, f)
		for _, rows := range []int{side, 1} {
			Product(GridOf(z, rows, side), GridOf(x, rows, side), WeightsOf(bytesOf(y), f, side, side))
			note()
		}
	}
	Multiply(y, x, z, 1, 2)
	GELU.Apply(y)
	note(Exponentiate(z, 1))
	LowRank(y, x, z, side, side, 5)
	Add(z, x, y)
	note(Dot(x[:n/2], unsafe.Slice((*float64)(unsafe.Pointer(&z[0])), n/2)))
	copy(y, x)
	note(Equal(bytesOf(x), bytesOf(y)), Equal(bytesOf(x), bytesOf(z)))
	return results
}
