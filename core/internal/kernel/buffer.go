package kernel

import (
	"runtime"
	"sync"
)

// This file hands out the large buffers that streaming needs.
//
// WebAssembly memory never shrinks, so garbage of this size would stay for good.
// A few fixed sizes, reused for ever, keep the peak at what is in use at once.

// Chunk is the size of one step of a stream.
const Chunk = 1 << 20

var (
	// Band is the most of a tensor that is reordered in memory. The part that is never used takes no memory.
	Band = 40 << 20 / Bands
	// Bands is how many are in use at once. Together they hold a matrix of GPT-2 XL.
	Bands = bands()
)

// Where reading is cheap and there are threads, two cores that each read a matrix twice are faster than one.
func bands() int64 {
	if runtime.GOARCH == "wasm" {
		return 1
	}
	return 2
}

const (
	tiny  = 2 << 10  // left to the garbage collector
	small = 32 << 10 // what one of many pieces gives to a chunk
)

var free = struct {
	sync.Mutex
	bySize map[int][][]byte
}{bySize: map[int][][]byte{}}

func sizeFor(n int) (size int, pooled bool) {
	for _, size := range []int{small, Chunk, int(Band)} {
		if tiny < n && n <= size {
			return size, true
		}
	}
	return n, false
}

// GetBuffer returns n bytes with arbitrary content.
func GetBuffer(n int64) []byte {
	size, _ := sizeFor(int(n))
	free.Lock()
	defer free.Unlock()
	if list := free.bySize[size]; len(list) > 0 {
		free.bySize[size] = list[:len(list)-1]
		return list[len(list)-1][:n]
	}
	return make([]byte, n, size)
}

// PutBuffer takes back a buffer from Get.
func PutBuffer(p []byte) {
	if size, pooled := sizeFor(cap(p)); pooled && size == cap(p) {
		free.Lock()
		defer free.Unlock()
		free.bySize[size] = append(free.bySize[size], p)
	}
}
