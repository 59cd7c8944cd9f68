package browser

import (
	"errors"
	"io"
	"syscall/js"

	"depickle/core/source"
	"depickle/internal/loan"
)

// Borrows implements [loan.Sink]. A picked folder needs every byte written.
func (s *sink) Borrows(file io.ReaderAt) bool {
	return streamsSlices && !s.folder.Truthy() && lenderOf(file) != nil
}

// lenderOf returns nil for a file that the user did not give.
func lenderOf(file io.ReaderAt) *blobReader {
	switch file := file.(type) {
	case source.File:
		return lenderOf(file.ReaderAt)
	case *blobReader:
		if file.input {
			return file
		}
	}
	return nil
}

// A joinedFile is a Blob of slices: of the sources for its loans, and of one staged file for all between them.
type joinedFile struct {
	gaps
	staged  placedFile
	name    string
	joined  js.Value
	witness js.Value
}

func (f *joinedFile) WriteAt(p []byte, offset int64) (int, error) {
	packed, ok := f.pack(offset, int64(len(p)))
	if !ok {
		return 0, errors.New("a write went to bytes that the output takes from its source")
	}
	return f.staged.WriteAt(p, packed)
}

// Finish reads through the very Blob that will be downloaded.
func (f *joinedFile) Finish() (_ source.File, err error) {
	if _, err := f.staged.Finish(); err != nil {
		return source.File{}, err
	}
	staged, err := f.staged.blob()
	if err != nil {
		return source.File{}, explainStore(err)
	}
	if f.witness, err = call(host, "takeWitness", f.samples()); err != nil {
		return source.File{}, explainRead(err)
	}
	f.joined = global.Get("Blob").New(f.slices(staged))
	reader := readStored(f.joined, f.explain)
	reader.gaps = f.gaps
	return reader.file(f.name), nil
}

func (f *joinedFile) slices(staged js.Value) (slices []any) {
	add := func(blob js.Value, start, end int64) {
		if start < end {
			slices = append(slices, blob.Call("slice", start, end))
		}
	}
	last := map[*blobReader]int{}
	for i, l := range f.loans {
		last[lenderOf(l.From)] = i
	}
	var used int64
	for i, l := range f.loans {
		add(staged, used, l.At-f.lent[i])
		used = l.At - f.lent[i]
		// Chromium checks a file when it starts on a slice of it. With a slice
		// for the last byte, it also notices a change during the download.
		lender, start, end := lenderOf(l.From), l.Offset, l.Offset+l.Size
		if last[lender] == i {
			add(lender.blob, start, end-1)
			start = end - 1
		}
		add(lender.blob, start, end)
	}
	add(staged, used, sizeOf(staged))
	return slices
}

// samples returns a few slices from across the loans, and at least one of each source.
func (f *joinedFile) samples() (slices []any) {
	const count, size = 16, 4 << 10
	sampled := map[*blobReader]bool{}
	for i, l := range f.loans {
		if lender := lenderOf(l.From); !sampled[lender] || i%(len(f.loans)/count+1) == 0 {
			sampled[lender] = true
			middle := l.Offset + l.Size/2
			slices = append(slices, lender.blob.Call("slice", middle, min(middle+size, l.Offset+l.Size)))
		}
	}
	return slices
}

// explain finds out whether a read failed in a source or in the staged file.
func (f *joinedFile) explain(err error) error {
	if !holds(f.witness) {
		return source.ErrChanged
	}
	return explainStore(err)
}

func (f *joinedFile) blob() (js.Value, error) {
	switch {
	case f.joined.IsUndefined():
		return f.joined, io.ErrShortWrite
	case !holds(f.witness):
		return f.joined, source.ErrChanged
	}
	return f.joined, nil
}

// holds reports whether an output's sources still look as they did. It is true without a witness.
func holds(witness js.Value) bool {
	if !witness.Truthy() {
		return true
	}
	same, err := call(host, "witnessHolds", witness)
	return err == nil && same.Bool()
}

var _ loan.Sink = (*sink)(nil)
