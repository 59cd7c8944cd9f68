// Package kernel holds the loops that run over every byte of a model.
//
// Bytes are little-endian and may be unaligned, and strides count bytes.
// No kernel allocates, and all are safe for concurrent use.
//
// Each kernel checks its bounds, gives the bulk of the work to a vector routine
// if the machine has one, and does the rest in Go. The Go loops take several
// elements a turn, because under wasm each turn of a loop costs an indirect jump.
package kernel

import (
	"encoding/binary"
	"slices"
	"unsafe"
)

// Format is a floating-point encoding.
type Format uint8

// The formats that the kernels read and write.
const (
	F32 Format = iota
	F16
	BF16
)

// Size returns the number of bytes in one element.
func (f Format) Size() int {
	if f == F32 {
		return 4
	}
	return 2
}

var le = binary.LittleEndian

// littleEndian tells whether a float32 lies in memory as it does in a file.
var littleEndian = binary.NativeEndian.Uint16([]byte{1, 0}) == 1

func bytesOf(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}

// first returns s[:n], and panics if s is shorter, whatever its capacity.
func first[T any](s []T, n int) []T { return slices.Clip(s)[:n] }

// matrix returns the bytes that a strided matrix spans.
func matrix(p []byte, stride, rows, rowBytes int) []byte {
	if stride < 0 {
		panic("kernel: negative stride")
	}
	return first(p, (rows-1)*stride+rowBytes)
}

// routines are the vector versions of the kernels' inner loops, nil where the machine has none.
//
// They check no bounds. Every count is positive and a multiple of the constant named beside it.
type routines struct {
	equal      func(a, b *byte, n uintptr) bool                               // byteStep
	foldCRC    func(dst, src *byte, n uintptr)                                // byteStep
	allFinite  func(p *byte, n uintptr, exponents uint32) bool                // byteStep
	widen      [BF16 + 1]func(dst *float32, src *byte, n uintptr)             // floatStep
	narrow     [BF16 + 1]func(dst *byte, src *float32, n uintptr)             // floatStep
	sum        func(values *float32, n uintptr) float64                       // floatStep
	squares    func(values *float32, n uintptr) float64                       // floatStep
	dot        func(row *float32, probe *float64, n uintptr) float64          // floatStep
	accumulate func(sums *float64, values *float32, n uintptr)                // floatStep
	add        func(dst, x, y *float32, n uintptr)                            // floatStep
	audit      func(got, base, update *float32, n uintptr, lanes *auditLanes) // floatStep

	// lowRank computes the first n (floatStep) columns of lowRankRows rows.
	lowRank func(dst, b, a *float32, n, cols, rank uintptr)

	// These two are indexed by element size. Rows, and the columns of transpose, come in tileSide.
	transpose       [5]func(dst *byte, dstStride uintptr, src *byte, srcStride, rows, cols uintptr)
	equalTransposed [5]func(t *byte, tStride uintptr, src *byte, srcStride, rows, cols uintptr) bool

	// addTiles takes whole tiles of rows and columns, and a depth in depthStep.
	addTiles func(sums, x *float32, xStride uintptr, panels *float32, panelStride, rows, cols, depth uintptr)
	tile     tileShape
	// dots multiplies the first n (floatStep) columns of dotStreams·rows rows by x.
	dots [BF16 + 1]func(dst, x *float32, w *byte, stride, rows, n uintptr)

	most     func(values *float32, n uintptr) float32                                      // floatStep
	exp      func(values *float32, n uintptr, most, scale float32, table *float32) float32 // floatStep
	activate func(values *float32, n uintptr, activation, table *float32)                  // floatStep
	multiply func(dst, x, y *float32, n uintptr, shift, factor float32)                    // floatStep

	// These take one or more groups, whose size is in floatStep.
	extremes func(dst *Extremes, values *float32, groups, size uintptr)
	try      func(trials *Trial, values *float32, groups, size uintptr, low, high float32)
	encode   func(dst *byte, values *float32, levels *Levels, groups, size uintptr, low, high float32)
	measure  func(dst *Deviation, source *float32, encoded *byte, levels *Levels, groups, size uintptr, low, high float32)
}

const (
	byteStep    = 64
	floatStep   = 16
	lowRankRows = 4
	tileSide    = 8
)

var vector = machineRoutines()

// bulk returns how many of n items a vector routine takes: none if it is missing, else whole steps.
func bulk(present bool, n, step int) int {
	if !present {
		return 0
	}
	return n - n%step
}
