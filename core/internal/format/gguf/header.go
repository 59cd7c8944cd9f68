package gguf

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"slices"

	"depickle/core/internal/tensor"
)

const (
	magic     = "GGUF"
	version   = 3
	alignment = 32 // of each tensor, unless general.alignment says otherwise
)

// The numbers of the kinds of value.
const (
	kindUint32  = 4
	kindInt32   = 5
	kindFloat32 = 6
	kindBool    = 7
	kindString  = 8
	kindArray   = 9
)

// A Header is all of a file but its tensors' data.
type Header struct {
	Metadata []KeyValue
	Tensors  []TensorInfo
}

// A KeyValue holds a uint32, float32, bool or string, or a slice of int32, float32 or string.
type KeyValue struct {
	Key   string
	Value any
}

// TensorInfo describes one tensor.
type TensorInfo struct {
	Name   string
	Shape  tensor.Shape // outermost first, as in PyTorch; the file has it the other way round
	Type   Type
	Offset int64 // from the start of the file
}

// Size returns the bytes of the tensor's data.
func (t TensorInfo) Size() int64 { return t.Type.Bytes(t.Shape.Elements()) }

// Padding returns how many zeros follow the data.
func (t TensorInfo) Padding() int64 { return aligned(t.Size()) - t.Size() }

// In returns the tensor as a file stores it. A quantized one is bytes, with a row for each block.
func (t TensorInfo) In(file io.ReaderAt) *tensor.Tensor {
	l, storage := layouts[t.Type], tensor.FileStorage(file, t.Offset, t.Size())
	if l.dtype == "" {
		return tensor.View(tensor.U8, tensor.Shape{t.Size() / int64(l.bytes), int64(l.bytes)}, storage, 0, nil)
	}
	return tensor.View(l.dtype, t.Shape, storage, 0, nil)
}

func aligned(offset int64) int64 { return (offset + alignment - 1) / alignment * alignment }

// Encode gives each tensor its offset. It returns the bytes before the first, and the size of the file.
func (h *Header) Encode() (encoded []byte, size int64) {
	b := le.AppendUint32([]byte(magic), version)
	b = le.AppendUint64(le.AppendUint64(b, uint64(len(h.Tensors))), uint64(len(h.Metadata)))
	for _, kv := range h.Metadata {
		b = appendValue(appendString(b, kv.Key), kv.Value)
	}
	for i, t := range h.Tensors {
		b = le.AppendUint32(appendString(b, t.Name), uint32(len(t.Shape)))
		for _, n := range slices.Backward(t.Shape) {
			b = le.AppendUint64(b, uint64(n))
		}
		b = le.AppendUint64(le.AppendUint32(b, uint32(t.Type)), uint64(size))
		h.Tensors[i].Offset, size = size, aligned(size+t.Size())
	}
	start := aligned(int64(len(b)))
	for i := range h.Tensors {
		h.Tensors[i].Offset += start
	}
	return append(b, make([]byte, start-int64(len(b)))...), start + size
}

func appendString(b []byte, s string) []byte { return append(le.AppendUint64(b, uint64(len(s))), s...) }
func appendInt32(b []byte, n int32) []byte   { return le.AppendUint32(b, uint32(n)) }
func appendFloat(b []byte, x float32) []byte { return le.AppendUint32(b, math.Float32bits(x)) }

func appendValue(b []byte, value any) []byte {
	switch v := value.(type) {
	case uint32:
		return le.AppendUint32(le.AppendUint32(b, kindUint32), v)
	case float32:
		return appendFloat(le.AppendUint32(b, kindFloat32), v)
	case bool:
		b, _ = binary.Append(le.AppendUint32(b, kindBool), le, v)
		return b
	case string:
		return appendString(le.AppendUint32(b, kindString), v)
	case []int32:
		return appendArray(b, kindInt32, v, appendInt32)
	case []float32:
		return appendArray(b, kindFloat32, v, appendFloat)
	case []string:
		size := 0 // A vocabulary has megabytes, and growing step by step would leave several times that as garbage.
		for _, s := range v {
			size += 8 + len(s)
		}
		b = slices.Grow(b, size)
		return appendArray(b, kindString, v, appendString)
	}
	panic(fmt.Sprintf("gguf: a value of type %T", value))
}

func appendArray[T any](b []byte, kind uint32, values []T, appendOne func([]byte, T) []byte) []byte {
	b = le.AppendUint64(le.AppendUint32(le.AppendUint32(b, kindArray), kind), uint64(len(values)))
	for _, value := range values {
		b = appendOne(b, value)
	}
	return b
}

// ReadTensors lists those of a file that holds only what [Header.Encode] can write. It is how an output is read back.
func ReadTensors(file io.ReaderAt, size int64) ([]TensorInfo, error) {
	r := &headerReader{in: bufio.NewReaderSize(io.NewSectionReader(file, 0, size), 1<<18), left: size}
	if string(r.bytes(4)) != magic || r.uint32() != version {
		return nil, errors.Join(r.err, errors.New("it is no GGUF file of version 3"))
	}
	count, keys := r.count(), r.count()
	r.repeat(keys, func() {
		r.skip(kindString)
		r.skip(r.uint32())
	})
	var tensors []TensorInfo
	r.repeat(count, func() {
		t := TensorInfo{Name: string(r.bytes(r.count()))}
		r.repeat(int64(r.uint32()), func() { t.Shape = append(t.Shape, r.int64()) })
		slices.Reverse(t.Shape)
		t.Type, t.Offset = Type(r.uint32()), r.int64()
		tensors = append(tensors, t)
	})
	for i := range tensors {
		tensors[i].Offset += aligned(size - r.left)
	}
	return tensors, r.err
}

// A headerReader keeps its first error, and gives zeros from then on.
type headerReader struct {
	in   *bufio.Reader
	left int64
	last []byte
	err  error
}

// bytes returns what is valid until the next call.
func (r *headerReader) bytes(n int64) []byte {
	r.last = append(r.last[:0], make([]byte, n)...)
	if r.err == nil {
		_, r.err = io.ReadFull(r.in, r.last)
		r.left -= n
	}
	return r.last
}

func (r *headerReader) uint32() uint32 { return le.Uint32(r.bytes(4)) }
func (r *headerReader) int64() int64   { return int64(le.Uint64(r.bytes(8))) }

func (r *headerReader) count() int64 {
	n := r.int64()
	if n < 0 || n > r.left {
		r.err = errors.Join(r.err, fmt.Errorf("a count of %d does not fit the file", n))
		return 0
	}
	return n
}

func (r *headerReader) skip(kind uint32) {
	switch kind {
	case kindUint32, kindInt32, kindFloat32:
		r.bytes(4)
	case kindBool:
		r.bytes(1)
	case kindString:
		r.bytes(r.count())
	case kindArray:
		each := r.uint32()
		r.repeat(r.count(), func() { r.skip(each) })
	default:
		r.err = errors.Join(r.err, errors.New("a value is of an unknown kind"))
	}
}

func (r *headerReader) repeat(n int64, readOne func()) {
	for ; n > 0 && r.err == nil; n-- {
		readOne()
	}
}
