package export

import (
	"bytes"
	"context"
	"encoding/binary"
	"hash/crc32"
	"io"
	"math"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/loan"
	"depickle/internal/testing/fixture"
)

// A borrowingSink joins its files in a real folder, once their own bytes are written.
type borrowingSink struct {
	source.Sink
	spoil   func(loans []loan.Loan)
	written *atomic.Int64
}

func (borrowingSink) Borrows(io.ReaderAt) bool { return true }

func (s borrowingSink) CreateAround(name string, size int64, loans []loan.Loan) (source.Output, error) {
	output, err := s.Create(name, size)
	if s.spoil != nil {
		s.spoil(loans)
	}
	for _, l := range loans {
		if err == nil {
			_, err = io.Copy(io.NewOffsetWriter(output, l.At), io.NewSectionReader(l.From, l.Offset, l.Size))
		}
	}
	return countedOutput{output, s.written}, err
}

type countedOutput struct {
	source.Output
	written *atomic.Int64
}

func (o countedOutput) WriteAt(p []byte, offset int64) (int, error) {
	if o.written != nil {
		o.written.Add(int64(len(p)))
	}
	return o.Output.WriteAt(p, offset)
}

// A lentFile holds storages, with or without checksums, and counts the bytes that are read of it.
type lentFile struct {
	data    []byte
	read    atomic.Int64
	withCRC bool
}

func newLentFile(t *testing.T, withCRC bool) *lentFile {
	t.Helper()
	usual := minLoan
	minLoan = 32
	t.Cleanup(func() { minLoan = usual })
	f, random := &lentFile{withCRC: withCRC}, rand.New(rand.NewPCG(1, 2))
	for range 1 << 14 {
		f.data = binary.LittleEndian.AppendUint32(f.data, math.Float32bits(random.Float32()))
	}
	return f
}

func (f *lentFile) ReadAt(p []byte, offset int64) (int, error) {
	f.read.Add(int64(len(p)))
	return bytes.NewReader(f.data).ReadAt(p, offset)
}

type summedStorage struct {
	tensor.Storage
	loan.Lender
	sum func() uint32
	crc uint32
}

func (s *summedStorage) Checksum() uint32 { return s.crc }

func (s *summedStorage) Check(context.Context) error {
	if s.sum() != s.crc {
		return diag.Errorf("bad-checksum", "", "damaged")
	}
	return nil
}

func (f *lentFile) tensor(name string, offset int64, shape ...int64) tensor.Named {
	size := 4 * tensor.Shape(shape).Elements()
	storage := tensor.FileStorage(f, offset, size)
	if sum := func() uint32 { return crc32.ChecksumIEEE(f.data[offset:][:size]) }; f.withCRC {
		storage = &summedStorage{storage, storage.(loan.Lender), sum, sum()}
	}
	return tensor.Named{Name: name, Tensor: tensor.View(tensor.F32, shape, storage, 0, nil)}
}

// plan has three tensors to borrow, of 64, 64 and 96 bytes, in four loans.
func (f *lentFile) plan(t *testing.T, options Options) *Plan {
	t.Helper()
	stack := tensor.Concat(0, f.tensor("", 700, 3, 4).Tensor, f.tensor("", 600, 3, 4).Tensor)
	plan, err := New(Recipe{Entries: []Entry{
		{Named: f.tensor("z", 4, 4, 4)},
		{Named: f.tensor("tiny", 100, 2)},
		{Named: f.tensor("turned", 200, 3, 5), Transpose: true},
		{Named: f.tensor("a", 400, 16)},
		{Named: tensor.Named{Name: "stack", Tensor: stack}},
		{Named: tensor.Named{Name: "sides", Tensor: tensor.Concat(1, f.tensor("", 800, 4, 3).Tensor, f.tensor("", 900, 4, 3).Tensor)}},
	}}, options)
	if err != nil {
		t.Fatal(err)
	}
	return plan
}

func withAndWithoutChecksums(t *testing.T, test func(*testing.T, *lentFile)) {
	t.Helper()
	t.Run("checksums", func(t *testing.T) { test(t, newLentFile(t, true)) })
	t.Run("none", func(t *testing.T) { test(t, newLentFile(t, false)) })
}

func requireBorrowingFails(t *testing.T, plan *Plan, sink borrowingSink, code string) {
	t.Helper()
	if sink.Sink == nil {
		sink.Sink = source.Dir(t.TempDir())
	}
	if result, err := plan.Write(t.Context(), sink); result != nil || diag.CodeOf(err) != code {
		t.Fatalf("got %v, %v; want an error with the code %q", result, err, code)
	}
}

func TestBorrowingGivesTheSameFiles(t *testing.T) {
	withAndWithoutChecksums(t, func(t *testing.T, f *lentFile) {
		t.Helper()
		for options, lent := range map[Options]int64{{}: 224, {MaxShardSize: 150}: 160, {DType: tensor.F32}: 224, {DType: tensor.BF16}: 0} {
			plan, copied, joined := f.plan(t, options), t.TempDir(), t.TempDir()
			sink := borrowingSink{Sink: source.Dir(joined), written: new(atomic.Int64)}
			if got := loan.Total(plan, sink); got != lent {
				t.Errorf("%+v: %d bytes are borrowed, want %d", options, got, lent)
			}
			for _, sink := range []source.Sink{source.Dir(copied), sink} {
				if _, err := plan.Write(t.Context(), sink); err != nil {
					t.Fatal(err)
				}
			}
			for _, file := range plan.Files {
				if !bytes.Equal(fixture.Read(t, filepath.Join(copied, file.Name)), fixture.Read(t, filepath.Join(joined, file.Name))) {
					t.Errorf("%+v: %s differs", options, file.Name)
				}
			}
			if got := sink.written.Load(); options == (Options{}) && got != plan.OutputBytes-lent {
				t.Errorf("%d of %d bytes were written", got, plan.OutputBytes)
			}
		}
	})
}

func TestSliceAtAWrongOffsetFails(t *testing.T) {
	withAndWithoutChecksums(t, func(t *testing.T, f *lentFile) {
		t.Helper()
		for i := range 4 {
			for _, shift := range []int64{-4, 1, 64} {
				spoil := func(loans []loan.Loan) { loans[i].Offset += shift }
				requireBorrowingFails(t, f.plan(t, Options{}), borrowingSink{spoil: spoil}, "verification-failed")
			}
		}
		swap := func(loans []loan.Loan) { loans[0].Offset, loans[3].Offset = loans[3].Offset, loans[0].Offset }
		requireBorrowingFails(t, f.plan(t, Options{}), borrowingSink{spoil: swap}, "verification-failed")
	})
}

func TestNoCorruptedByteOfAJoinedFileIsVerified(t *testing.T) {
	plan := newLentFile(t, true).plan(t, Options{})
	for offset := range plan.OutputBytes {
		flip := faultySink{Sink: source.Dir(t.TempDir()), finish: func(_ string, output source.Output) {
			stored, _ := output.Finish()
			b := make([]byte, 1)
			_ = stored.Fill(b, offset)
			_, _ = output.WriteAt([]byte{b[0] ^ 0x10}, offset)
		}}
		requireBorrowingFails(t, plan, borrowingSink{Sink: flip}, "verification-failed")
	}
}

func TestWrongTransposeFailsItsChecksum(t *testing.T) {
	plan := newLentFile(t, true).plan(t, Options{})
	it := &plan.items[2]
	it.output = it.rounded.Reinterpret(tensor.F32, it.output.Shape())
	requireBorrowingFails(t, plan, borrowingSink{}, "verification-failed")
}

func TestDamagedSourceIsNamedWhenBorrowed(t *testing.T) {
	for _, offset := range []int{10, 100, 210, 610} {
		f := newLentFile(t, true)
		plan := f.plan(t, Options{})
		f.data[offset] ^= 1
		requireBorrowingFails(t, plan, borrowingSink{}, "bad-checksum")
	}
}

func TestBorrowedTensorsAreScanned(t *testing.T) {
	withAndWithoutChecksums(t, func(t *testing.T, f *lentFile) {
		t.Helper()
		for _, offset := range []int{8, 204, 604} {
			binary.LittleEndian.PutUint32(f.data[offset:], math.Float32bits(float32(math.NaN())))
		}
		result, err := f.plan(t, Options{}).Write(t.Context(), borrowingSink{Sink: source.Dir(t.TempDir())})
		if err != nil {
			t.Fatal(err)
		}
		const once = "It holds 1 NaN and 0 Inf values."
		fixture.Holds(t, "findings", result.Findings, []map[string]string{
			{"path": "z", "message": once}, {"path": "turned", "message": once}, {"path": "stack", "message": once},
		})
	})
}

func TestBorrowedTensorIsComparedWithItsTwin(t *testing.T) {
	withAndWithoutChecksums(t, func(t *testing.T, f *lentFile) {
		t.Helper()
		plan, err := New(Recipe{Entries: []Entry{{Named: f.tensor("a", 0, 16), Twin: f.tensor("b", 64, 16)}}}, Options{})
		if err != nil {
			t.Fatal(err)
		}
		requireBorrowingFails(t, plan, borrowingSink{}, "verification-failed")
	})
}

func TestChecksumsSpareTheSecondRead(t *testing.T) {
	f := newLentFile(t, true)
	// The matrix takes several strips to transpose back, and the last is narrow. Being most of the file, it rules out loans.
	entries := []Entry{
		{Named: f.tensor("same", 0, 100)}, {Named: f.tensor("turned", 400, 150, 37), Transpose: true}, {Named: f.tensor("tiny", 4, 1)},
	}
	plan, err := New(Recipe{Entries: entries}, Options{})
	if err != nil {
		t.Fatal(err)
	}
	sink := borrowingSink{Sink: source.Dir(t.TempDir())}
	result, err := plan.Write(t.Context(), sink)
	if err != nil || loan.Total(plan, sink) != 0 {
		t.Fatal(err, loan.Total(plan, sink))
	}
	if got, want := f.read.Load(), int64(4*(100+150*37+1)); got != want {
		t.Errorf("%d bytes of the source were read, want %d", got, want)
	}
	var got []string
	for _, check := range result.Checks {
		got = append(got, check.Title+" "+strings.Fields(check.Detail)[0])
	}
	if want := "Read back 1; Checksums 2; Transposes, by checksum 1"; strings.Join(got, "; ") != want {
		t.Errorf("the checks are %q, want %q", got, want)
	}
}
