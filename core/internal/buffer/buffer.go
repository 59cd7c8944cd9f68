// Package buffer lends out the large buffers that streaming needs.
//
// WebAssembly memory never shrinks, so garbage of this size would stay for good.
// A few fixed sizes, reused for ever, keep the peak at what is in use at once.
package buffer

import "sync"

// The sizes that buffers come in.
const (
	Chunk     = 2 << 20  // one step of a stream
	SmallBand = 12 << 20 // the matrices of GPT-2 124M
	Band      = 48 << 20 // the most that is reordered in memory; the matrices of GPT-2 XL
)

const tiny = 32 << 10 // left to the garbage collector

var free = struct {
	sync.Mutex
	bySize map[int][][]byte
}{bySize: map[int][][]byte{}}

func sizeFor(n int) (size int, pooled bool) {
	for _, size := range []int{Chunk, SmallBand, Band} {
		if tiny < n && n <= size {
			return size, true
		}
	}
	return n, false
}

// Get returns n bytes with arbitrary content.
func Get(n int64) []byte {
	size, _ := sizeFor(int(n))
	free.Lock()
	defer free.Unlock()
	if list := free.bySize[size]; len(list) > 0 {
		free.bySize[size] = list[:len(list)-1]
		return list[len(list)-1][:n]
	}
	return make([]byte, n, size)
}

// Put takes back a buffer from Get.
func Put(p []byte) {
	if size, pooled := sizeFor(cap(p)); pooled && size == cap(p) {
		free.Lock()
		defer free.Unlock()
		free.bySize[size] = append(free.bySize[size], p)
	}
}
