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
