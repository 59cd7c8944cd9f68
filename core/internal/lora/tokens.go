package lora

import (
	"bytes"
	"context"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
)

// trainedRows are those of an embedding that were trained under trainable_token_indices.
type trainedRows struct {
	rows   []int64
	values *tensor.Tensor // a row for each
}

// attachTokens gives a slot its trained rows. A full state repeats the embedding's for a tied head, which the config does not name.
func (am *adaptedModel) attachTokens(s *slot, e adapter.Tensor, config adapter.Config) {
	if rows := config.TokenIndices(e.Key.Owner); len(rows) > 0 {
		s.tokens = &trainedRows{rows, e.Tensor}
	} else if s.tiedTo == nil {
		am.match.Unexpected = append(am.match.Unexpected, "place for "+e.Key.Owner+"'s tokens, which trainable_token_indices does not name")
	}
}

func (t *trainedRows) fit(weight tensor.Shape) bool {
	return len(weight) == 2 && weight[1] > 0 && t.values.DType().IsFloat() && slices.Min(t.rows) >= 0 && slices.Max(t.rows) < weight[0] &&
		slices.Equal(t.values.Shape(), tensor.Shape{int64(len(t.rows)), weight[1]})
}

func (t *trainedRows) equal(ctx context.Context, other *trainedRows) (bool, error) {
	if t == nil || other == nil || !slices.Equal(t.rows, other.rows) {
		return t == other, nil
	}
	return equalTensors(ctx, t.values, other.values)
}

// read returns the bytes of the rows in the weight's dtype, as PEFT's forward pass takes them.
func (t *trainedRows) read(ctx context.Context, dtype tensor.DType) ([]byte, error) {
	if err := adapter.CheckFactorSize(t.values); err != nil {
		return nil, err
	}
	values := cast(t.values, dtype)
	return values.Head(tensor.WithoutProgress(ctx), values.Size())
}

// into returns the weight with the rows in their places.
func (t *trainedRows) into(weight *tensor.Tensor) *tensor.Tensor {
	columns := weight.Shape()[1]
	size := weight.DType().Bytes(columns)
	return weight.Map(weight.DType(), columns, func(ctx context.Context) (tensor.MapFunc, error) {
		values, err := t.read(ctx, weight.DType())
		return func(dst, src []byte, first int64) error {
			copy(dst, src)
			for i, row := range t.rows {
				if at := (row - first/columns) * size; at >= 0 && at < int64(len(dst)) {
					copy(dst[at:], values[int64(i)*size:][:size])
				}
			}
			return nil
		}, err
	})
}

// check confirms row by row, and by other code, that result is the weight with those rows in it.
func (t *trainedRows) check(ctx context.Context, result, weight *tensor.Tensor) error {
	values, err := t.read(ctx, weight.DType())
	if err != nil {
		return err
	}
	columns, trained := weight.Shape()[1], map[int64][]byte{}
	size := int(weight.DType().Bytes(columns))
	for i, row := range slices.Collect(slices.Chunk(values, size)) {
		trained[t.rows[i]] = row
	}
	return tensor.Stream(tensor.WithoutProgress(ctx), columns, func(first int64, chunks [][]byte) error {
		for i := range len(chunks[0]) / size {
			want, isTrained := trained[first/columns+int64(i)]
			if !isTrained {
				want = chunks[1][i*size:][:size]
			}
			if !bytes.Equal(chunks[0][i*size:][:size], want) {
				return model.ErrDiffers
			}
		}
		return nil
	}, result, weight)
}
