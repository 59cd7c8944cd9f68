package tensor

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"depickle/core/source"
)

type countingScratch struct {
	source.Scratch
	calls *int
}

func (f countingScratch) ReadAt(p []byte, offset int64) (int, error) {
	*f.calls++
	return f.Scratch.ReadAt(p, offset)
}

func (f countingScratch) WriteAt(p []byte, offset int64) (int, error) {
	*f.calls++
	return f.Scratch.WriteAt(p, offset)
}

// A chunk holds few rows of a wide matrix, so a call for each band and chunk would be one for each row.
func TestScratchIsUsedByTheBandAndNotByTheChunk(t *testing.T) {
	defer func(band int64, create func(int64) (source.Scratch, error)) {
		bandSize, source.CreateScratch = band, create
	}(bandSize, source.CreateScratch)
	const side, bands = 4096, 4
	create, calls := source.CreateScratch, 0
	bandSize = 4 * side * side / bands
	source.CreateScratch = func(size int64) (source.Scratch, error) {
		file, err := create(size)
		return countingScratch{file, &calls}, err
	}
	matrix := FromBytes(F32, Shape{side, side}, noise(1, 4*side*side))
	if equal, err := matrix.Transposed().IsTransposed(t.Context(), matrix); !equal || err != nil {
		t.Fatalf("IsTransposed = %v, %v", equal, err)
	}
	if most := 2 * bands * (bands + 1); calls == 0 || calls > most {
		t.Errorf("transposing and checking took %d reads and writes of scratch space, want 1 to %d", calls, most)
	}
}

type countingStorage struct {
	Storage
	read atomic.Int64
}

func (s *countingStorage) Fill(ctx context.Context, p []byte, offset int64) error {
	s.read.Add(int64(len(p)))
	return s.Storage.Fill(ctx, p, offset)
}

// columnsOf cuts a matrix, whose elements are their own indices, into blocks of so many columns.
func columnsOf(rows, columns, wide int64) (*countingStorage, []*Tensor) {
	var data []byte
	for i := range rows * columns {
		data = binary.LittleEndian.AppendUint32(data, uint32(i))
	}
	storage := &countingStorage{Storage: FileStorage(bytes.NewReader(data), 0, int64(len(data)))}
	var views []*Tensor
	for first := int64(0); first < columns; first += wide {
		views = append(views, View(U32, Shape{rows, min(wide, columns-first)}, storage, first, []int64{columns, 1}))
	}
	return storage, views
}

func TestColumnsShareTheirReads(t *testing.T) {
	const rows, columns = 50, 301
	defer func(size int64) { stripeSize = size }(stripeSize)
	for size, passes := range map[int64]int64{1 << 20: 1, 4 * rows * 110: 3} {
		for _, wide := range []int64{1, 7} {
			stripeSize = size
			storage, views := columnsOf(rows, columns, wide)
			err := Each(t.Context(), views, func(ctx context.Context, i int) error {
				data, err := views[i].Head(ctx, views[i].Size())
				for at := range int64(len(data) / 4) {
					width := views[i].Shape()[1]
					if got, want := binary.LittleEndian.Uint32(data[4*at:]), at/width*columns+int64(i)*wide+at%width; int64(got) != want {
						return fmt.Errorf("element %d of view %d is %d, want %d", at, i, got, want)
					}
				}
				return err
			})
			// A goroutine that is held up may ask again for a stripe that has gone.
			if read := storage.read.Load(); err != nil || read > (2*passes-1)*storage.Size() {
				t.Errorf("views %d wide in stripes of %d read %d bytes of %d: %v", wide, size, read, storage.Size(), err)
			}
		}
	}
}

func TestEachReturnsTheErrorOfTheEarliestTensor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(2))
	synctest.Test(t, func(t *testing.T) {
		err := Each(t.Context(), slices.Repeat([]*Tensor{Zeros(F32, Shape{1})}, 3), func(_ context.Context, i int) error {
			if i == 2 {
				t.Error("a tensor was started after an error")
			}
			time.Sleep(time.Duration(2-i) * time.Second)
			return fmt.Errorf("tensor %d", i)
		})
		if fmt.Sprint(err) != "tensor 0" {
			t.Errorf("got %v", err)
		}
	})
}

func TestAStripeGivesWhatTheViewGives(t *testing.T) {
	storage, _ := columnsOf(40, 100, 100)
	random := rand.New(rand.NewPCG(1, 2))
	var views []*Tensor
	for range 500 {
		shape := Shape{1 + random.Int64N(4), 1 + random.Int64N(4), 1 + random.Int64N(3)}
		strides := []int64{[]int64{0, 30, 500}[random.IntN(3)], []int64{25, 100}[random.IntN(2)], []int64{1, 40}[random.IntN(2)]}
		needed, _ := reach(shape, 0, strides)
		views = append(views, View(U32, shape, storage, max(0, 4000-needed-random.Int64N(60)), strides))
	}
	err := Each(t.Context(), views, func(ctx context.Context, i int) error {
		got, err := views[i].Head(ctx, views[i].Size())
		want := make([]byte, len(got))
		if v := views[i].view; v.contiguous() {
			return err
		} else if _, err := v.read(ctx, want); err != nil || !bytes.Equal(got, want) {
			t.Errorf("%+v differs", views[i].view)
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
}

// BenchmarkColumnViews reads W.unbind(1) of a 16 MB matrix.
func BenchmarkColumnViews(b *testing.B) {
	for _, columns := range []int64{200, 2000} {
		storage, views := columnsOf(4_000_000/columns, columns, 1)
		b.Run(fmt.Sprint(columns), func(b *testing.B) {
			storage.read.Store(0)
			for b.Loop() {
				err := Each(b.Context(), views, func(ctx context.Context, i int) error {
					return Stream(ctx, 1, func(int64, [][]byte) error { return nil }, views[i])
				})
				if err != nil {
					b.Fatal(err)
				}
			}
			b.ReportMetric(float64(storage.read.Load())/float64(b.N)/float64(storage.Size()), "passes/op")
		})
	}
}
