package tensor

import (
	"io"

	"depickle/core/internal/kernel"
)

// A blockReader turns a function that produces whole blocks of elements into a
// reader. Blocks go straight into the caller's buffer whenever they fit.
type blockReader struct {
	dtype DType
	total int64 // elements
	unit  int64 // a block is a multiple of this many elements, except the last
	most  int64 // and at most this many
	fill  func(dst []byte, first int64) error
	close func() error

	next    int64
	pending []byte
}

func (r *blockReader) Read(p []byte) (int, error) {
	if len(r.pending) == 0 {
		if r.next == r.total {
			return 0, io.EOF
		}
		fits := int64(len(p)) * 8 / r.dtype.Bits()
		count := min(max(min(fits, r.most)/r.unit, 1)*r.unit, r.total-r.next)
		size, block := r.dtype.Bytes(count), p
		if count > fits {
			block = make([]byte, size)
		}
		if err := r.fill(block[:size], r.next); err != nil {
			return 0, err
		}
		if r.next += count; count <= fits {
			return int(size), nil
		}
		r.pending = block
	}
	n := copy(p, r.pending)
	r.pending = r.pending[n:]
	return n, nil
}

func (r *blockReader) Close() error {
	release := r.close
	if r.close = nil; release == nil {
		return nil
	}
	return release()
}

// chunkElements returns how many elements make one step of a stream: a multiple
// of unit that fits a chunk in each of the dtypes, or else one unit.
func chunkElements(unit int64, dtypes ...DType) int64 {
	bits := int64(8)
	for _, dtype := range dtypes {
		bits = max(bits, dtype.Bits())
	}
	return max(kernel.Chunk*8/bits/unit, 1) * unit
}
