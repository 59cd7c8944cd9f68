package tensor

import (
	"testing"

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
