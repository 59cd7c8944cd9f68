package assemble

import (
	"bytes"
	"io"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/testing/fixture"
)

// indices lists the row-major index in the whole of each element of a block.
func indices(whole tensor.Shape, offset []int64, size tensor.Shape) []byte {
	found := []byte{0}
	for dim, n := range size {
		var next []byte
		for _, outer := range found {
			for i := range n {
				next = append(next, outer*byte(whole[dim])+byte(offset[dim]+i))
			}
		}
		found = next
	}
	return found
}

func block(whole tensor.Shape, offset []int64, size tensor.Shape) piece {
	return piece{Piece: tensor.Piece{Offset: offset, Tensor: tensor.FromBytes(tensor.U8, size, indices(whole, offset, size))}}
}

func drawShape(t *rapid.T) tensor.Shape {
	return rapid.SliceOfN(rapid.Int64Range(1, 6), 1, 3).Draw(t, "shape")
}

func TestCoverAgreesWithCounting(t *testing.T) {
	fixture.Property(t, 1000, func(t *rapid.T) {
		shape := drawShape(t)
		blocks := []piece{block(shape, make([]int64, len(shape)), shape)}
		for range rapid.IntRange(0, 6).Draw(t, "cuts") {
			i, dim := rapid.IntRange(0, len(blocks)-1).Draw(t, "block"), rapid.IntRange(0, len(shape)-1).Draw(t, "dim")
			offset, size := blocks[i].Offset, blocks[i].Tensor.Shape()
			if size[dim] > 1 {
				head, tail, after := slices.Clone(size), slices.Clone(size), slices.Clone(offset)
				head[dim] = rapid.Int64Range(1, size[dim]-1).Draw(t, "at")
				tail[dim], after[dim] = size[dim]-head[dim], offset[dim]+head[dim]
				blocks = slices.Replace(blocks, i, i+1, block(shape, offset, head), block(shape, after, tail))
			}
		}
		// Moving a block keeps the number of elements, which is all that a sum of sizes would check.
		moved := blocks[rapid.IntRange(0, len(blocks)-1).Draw(t, "moved")]
		moved.Offset[0] = rapid.Int64Range(0, shape[0]-moved.Tensor.Shape()[0]).Draw(t, "to")
		counts, pieces := make([]int, shape.Elements()), []tensor.Piece{}
		for _, b := range blocks {
			pieces = append(pieces, b.Piece)
			for _, index := range indices(shape, b.Offset, b.Tensor.Shape()) {
				counts[index]++
			}
		}
		want := ""
		if i := slices.IndexFunc(counts, func(n int) bool { return n != 1 }); i >= 0 {
			want = map[bool]string{true: "missing-shard", false: "overlapping-shards"}[counts[i] == 0]
		}
		if err := proveCover(shape, pieces); diag.CodeOf(err) != want {
			t.Fatalf("got %v, want %q for the counts %v", err, want, counts)
		}
	})
}

func TestAnyPlacementsRebuildTheTensor(t *testing.T) {
	ctx := t.Context()
	fixture.Property(t, 1000, func(t *rapid.T) {
		shape, meshShape := drawShape(t), drawShape(t)
		placements := make([]placement, len(meshShape))
		for i := range placements {
			placements[i] = placement{dim: rapid.IntRange(replicated, len(shape)-1).Draw(t, "dim"), splitFactor: 1}
		}
		var pieces []piece
		for rank := range meshShape.Elements() {
			position := make([]int64, len(meshShape))
			for axis := len(position) - 1; axis >= 0; axis-- {
				position[axis], rank = rank%meshShape[axis], rank/meshShape[axis]
			}
			offset, size, err := locate(shape, placements, meshShape, position)
			if err != nil {
				t.Fatal(err)
			}
			pieces = append(pieces, block(shape, offset, size))
		}
		reader, err := assemble(tensor.U8, shape, rapid.Permutation(pieces).Draw(t, "order"), new(readingLog).warnOfCopies("w")).Open(ctx)
		if err != nil {
			t.Fatal(err)
		}
		defer reader.Close()
		if got, err := io.ReadAll(reader); err != nil || !bytes.Equal(got, indices(shape, make([]int64, len(shape)), shape)) {
			t.Fatalf("got %v, %v", got, err)
		}
	})
}

func TestWhatIsNoticedDoesNotDependOnTheOrderOfReads(t *testing.T) {
	var findings []diag.Diagnostic
	for _, name := range "abcdefghijklmnopqrstuvwxyz" {
		findings = append(findings, diag.Warnf("copies-differ", "", "They differ.").At(string(name)))
	}
	danger := diag.Faultf("dangerous-pickle", "", "It runs code.").At("z")
	want := append([]diag.Diagnostic{danger}, findings[:19]...)
	fixture.Property(t, 100, func(t *rapid.T) {
		p := &Part{noticed: new(readingLog)}
		for _, f := range rapid.Permutation(slices.Concat(findings, want)).Draw(t, "order") {
			p.noticed.add(f)
		}
		if got := p.Noticed(); !slices.Equal(got, want) {
			t.Fatalf("got %v", got)
		}
	})
}
