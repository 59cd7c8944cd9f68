package tensor

// The checks of this file go the other way from the transforms, and share no code with them:
// they take each row of the source, work out where it belongs, and look for it there.

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"

	"depickle/core/internal/kernel"
)

// Check implements [Transform].
func (r Rows) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	return findRows(ctx, result, source, 1, func(row int64) int64 {
		group := cmp.Or(r.Of, source.Shape()[0])
		if within := row % group; r.From <= within && within < r.To {
			return row/group*(r.To-r.From) + within - r.From
		}
		return dropped
	})
}

// Check implements [Transform].
func (u Unpair) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	return findRows(ctx, result, source, u.Rows, func(row int64) int64 {
		within := row % u.Rows
		return row - within + within/2 + within%2*u.Rows/2
	})
}

// Check implements [Transform].
func (p Pair) Check(ctx context.Context, result, source *Tensor) (bool, error) {
	return findRows(ctx, result, source, p.Rows, func(row int64) int64 {
		within, half := row%p.Rows, p.Rows/2
		return row - within + within%half*2 + within/half
	})
}

const dropped = -1

var errMisplaced = errors.New("a row is not where it belongs")

// findRows reports whether the result has each row of the source at its place, and no others.
// Places may be out of order only within a group of rows.
func findRows(ctx context.Context, result, source *Tensor, group int64, place func(row int64) int64) (bool, error) {
	if !haveLikeRows(result, source) || group <= 0 || result.Shape()[0]%group != 0 {
		return false, nil
	}
	reader, err := result.Open(ctx)
	if err != nil {
		return false, err
	}
	defer reader.Close()
	columns := source.Shape()[1:].Elements()
	rowSize := source.DType().Bytes(columns)
	// Many groups are read at once, since a read costs a millisecond in a browser.
	held := min(max(kernel.Chunk/(group*rowSize), 1)*group, result.Shape()[0])
	window := kernel.GetBuffer(held * rowSize)
	defer kernel.PutBuffer(window)

	var start, end, found int64 // the window holds the result's rows from start up to end
	err = Stream(WithoutProgress(ctx), columns, func(first int64, chunks [][]byte) error {
		for i := range int64(len(chunks[0])) / rowSize {
			at := place(first/columns + i)
			if at == dropped {
				continue
			}
			if found == end {
				start, end = end, min(end+held, result.Shape()[0])
				if _, err := io.ReadFull(reader, window[:(end-start)*rowSize]); err != nil {
					return err
				}
				AddProgress(ctx, (end-start)*rowSize)
			}
			if at < start || at >= end || !kernel.Equal(window[(at-start)*rowSize:][:rowSize], chunks[0][i*rowSize:][:rowSize]) {
				return errMisplaced
			}
			found++
		}
		return nil
	}, source)
	if errors.Is(err, errMisplaced) {
		return false, nil
	}
	return err == nil && found == result.Shape()[0], err
}

func haveLikeRows(a, b *Tensor) bool {
	for _, t := range []*Tensor{a, b} {
		if len(t.Shape()) == 0 || t.Size() == 0 || t.DType().Bits()%8 != 0 {
			return false
		}
	}
	return a.DType() == b.DType() && slices.Equal(a.Shape()[1:], b.Shape()[1:])
}
