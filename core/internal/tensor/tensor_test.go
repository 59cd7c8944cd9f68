package tensor

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"testing/iotest"

	"pgregory.net/rapid"

	"depickle/internal/testing/fixture"
)

var widths = []DType{U8, F16, F32, I64, C128}

func noise(seed uint64, size int64) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return data
}

// shrinkBands makes small tensors take the routes of huge ones.
func shrinkBands(t *rapid.T) {
	band, window := bandSize, windowSize
	t.Cleanup(func() { bandSize, windowSize = band, window })
	windowSize = rapid.SampledFrom([]int64{16, 48, 256, window}).Draw(t, "window")
	bandSize = windowSize * rapid.Int64Range(1, 4).Draw(t, "windows per band")
}

// readAll reads through buffers of awkward sizes as well as large ones.
func readAll(t *rapid.T, tensor *Tensor) []byte {
	reader, err := tensor.Open(context.Background())
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	wrap := rapid.SampledFrom([]func(io.Reader) io.Reader{iotest.OneByteReader, iotest.HalfReader, iotest.DataErrReader}).Draw(t, "reader")
	data, err := io.ReadAll(wrap(reader))
	if err != nil {
		t.Fatal(err)
	}
	return data
}

// index is the naive definition of a view.
func index(data []byte, width int64, shape Shape, offset int64, strides []int64) []byte {
	if len(shape) == 0 {
		return data[offset*width:][:width]
	}
	var out []byte
	for i := range shape[0] {
		out = append(out, index(data, width, shape[1:], offset+i*strides[0], strides[1:])...)
	}
	return out
}

func TestViewsMatchNaiveIndexing(t *testing.T) {
	fixture.Property(t, 600, func(t *rapid.T) {
		shrinkBands(t)
		dtype := rapid.SampledFrom(widths).Draw(t, "dtype")
		shape := Shape(rapid.SliceOfN(rapid.Int64Range(0, 9), 0, 4).Draw(t, "shape"))
		strides := rapid.SliceOfN(rapid.Int64Range(0, 40), len(shape), len(shape)).Draw(t, "strides")
		if rapid.Bool().Draw(t, "permuted") {
			step := int64(1)
			for _, axis := range rapid.Permutation([]int{0, 1, 2, 3}[:len(shape)]).Draw(t, "order") {
				strides[axis], step = step, step*max(shape[axis], 1)
			}
		}
		offset := rapid.Int64Range(0, 5).Draw(t, "offset")
		data := noise(rapid.Uint64().Draw(t, "seed"), dtype.Bytes(7000))
		view := View(dtype, shape, FileStorage(bytes.NewReader(data), 0, int64(len(data))), offset, strides)
		if got, want := readAll(t, view), index(data, dtype.Bytes(1), shape, offset, strides); !bytes.Equal(got, want) {
			t.Fatalf("got %x, want %x", got, want)
		}
	})
}

func TestTransposesMatchNaiveIndexingAndAreChecked(t *testing.T) {
	fixture.Property(t, 300, func(t *rapid.T) {
		shrinkBands(t)
		dtype := rapid.SampledFrom(widths).Draw(t, "dtype")
		rows, cols := rapid.Int64Range(1, 70).Draw(t, "rows"), rapid.Int64Range(1, 70).Draw(t, "cols")
		data := noise(rapid.Uint64().Draw(t, "seed"), dtype.Bytes(rows*cols))
		matrix := FromBytes(dtype, Shape{rows, cols}, data)
		want := index(data, dtype.Bytes(1), Shape{cols, rows}, 0, []int64{1, cols})
		if !bytes.Equal(readAll(t, matrix.Transposed()), want) {
			t.Fatal("wrong transpose")
		}
		for _, right := range []bool{true, false} {
			if got, err := FromBytes(dtype, Shape{cols, rows}, want).IsTransposed(context.Background(), matrix); got != right || err != nil {
				t.Fatalf("IsTransposed = %v, %v; want %v", got, err, right)
			}
			want[rapid.IntRange(0, len(want)-1).Draw(t, "flipped")] ^= 1
		}
	})
}

func TestGatherRestoresAnyTiling(t *testing.T) {
	fixture.Property(t, 300, func(t *rapid.T) {
		dtype := rapid.SampledFrom(widths).Draw(t, "dtype")
		shape := Shape(rapid.SliceOfN(rapid.Int64Range(1, 7), 0, 3).Draw(t, "shape"))
		data := noise(rapid.Uint64().Draw(t, "seed"), dtype.Bytes(shape.Elements()))
		type box struct{ start, shape Shape }
		boxes := []box{{start: make(Shape, len(shape)), shape: shape}}
		for range rapid.IntRange(0, 3*len(shape)).Draw(t, "cuts") {
			i, axis := rapid.IntRange(0, len(boxes)-1).Draw(t, "box"), rapid.IntRange(0, len(shape)-1).Draw(t, "axis")
			low, high := box{boxes[i].start, slices.Clone(boxes[i].shape)}, box{slices.Clone(boxes[i].start), slices.Clone(boxes[i].shape)}
			low.shape[axis] = rapid.Int64Range(0, low.shape[axis]).Draw(t, "at")
			high.start[axis], high.shape[axis] = high.start[axis]+low.shape[axis], high.shape[axis]-low.shape[axis]
			boxes = append(boxes, high)
			boxes[i] = low
		}
		var pieces []Piece
		for _, b := range boxes {
			var offset int64
			for axis, stride := range shape.strides() {
				offset += b.start[axis] * stride
			}
			pieces = append(pieces, Piece{b.start, FromBytes(dtype, b.shape, index(data, dtype.Bytes(1), b.shape, offset, shape.strides()))})
		}
		if !bytes.Equal(readAll(t, Gather(dtype, shape, pieces)), data) {
			t.Fatal("wrong bytes")
		}
	})
}

type countingFile struct {
	io.ReaderAt
	reads, bytes int64
}

func (f *countingFile) ReadAt(p []byte, offset int64) (int, error) {
	f.reads, f.bytes = f.reads+1, f.bytes+int64(len(p))
	return f.ReaderAt.ReadAt(p, offset)
}

func TestMatrixOfManyBandsIsReadOnceAndNotByRow(t *testing.T) {
	defer func(band, window int64) { bandSize, windowSize = band, window }(bandSize, windowSize)
	bandSize, windowSize = 64<<10, 32<<10
	const side = 512
	file := &countingFile{ReaderAt: bytes.NewReader(noise(1, 4*side*side))}
	columnMajor := View(F32, Shape{side, side}, FileStorage(file, 0, 4*side*side), 0, []int64{1, side})
	if _, err := columnMajor.SHA256(t.Context()); err != nil {
		t.Fatal(err)
	}
	if file.bytes != columnMajor.Size() || file.reads > side/8 {
		t.Errorf("%d bytes took %d reads of %d bytes in all", columnMajor.Size(), file.reads, file.bytes)
	}
}

func TestImpossibleViewsAreUnreadable(t *testing.T) {
	storage := FileStorage(bytes.NewReader(make([]byte, 16)), 0, 16)
	for want, view := range map[string]*Tensor{
		"too short":          View(F32, Shape{5}, storage, 0, nil),
		"needs 20 bytes":     View(F32, Shape{4}, storage, 1, nil),
		"strides":            View(F32, Shape{2}, storage, 1, []int64{-1}),
		"are impossible":     View(F32, Shape{3}, storage, 0, []int64{1 << 62}),
		"shape [-1]":         View(F32, Shape{-1}, storage, 0, nil),
		"is impossible":      View(F32, Shape{1 << 40, 1 << 40}, storage, 0, []int64{0, 0}),
		"pieces do not make": Gather(F32, Shape{5}, []Piece{{[]int64{0}, View(F32, Shape{4}, storage, 0, nil)}}),
	} {
		if _, err := view.SHA256(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestCancelStopsAStream(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	visits := 0
	err := Stream(ctx, 1, func(int64, [][]byte) error {
		visits++
		cancel()
		return nil
	}, Zeros(F32, Shape{1 << 30}))
	if !errors.Is(err, context.Canceled) || visits != 1 {
		t.Errorf("got %v after %d chunks", err, visits)
	}
}

func TestOriginals(t *testing.T) {
	storage, columns := columnsOf(2, 2, 1)
	other, derived := FromBytes(U8, Shape{1}, []byte{1}), columns[0].Reinterpret(F32, Shape{2})
	again := func(offset int64) *Tensor { return View(U32, Shape{2, 1}, storage, offset, []int64{2, 1}) }
	var tensors []Named
	for _, each := range []*Tensor{columns[0], other, columns[1], again(0), derived, again(1), derived, other} {
		tensors = append(tensors, Named{Tensor: each})
	}
	if got, want := Originals(tensors), []int{0, 1, 2, 0, 4, 2, 4, 1}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}
