package model

import (
	"bytes"
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/tensor"
)

// predictTie says whether a head, which may be nil, is the embedding, as far as the headers know.
func predictTie(head, embedding *tensor.Tensor) (tied, known bool) {
	switch {
	case head == nil || head.Identity() == embedding.Identity():
		return true, true
	case head.DType() != embedding.DType() || !slices.Equal(head.Shape(), embedding.Shape()) || head.Err() != nil:
		return false, true
	}
	return head.Checksum() == embedding.Checksum(), head.Checksum() != 0 && embedding.Checksum() != 0
}

// expectTie goes by the first bytes where there are no checksums. Verification confirms it in full.
func expectTie(ctx context.Context, head, embedding tensor.Named) (bool, error) {
	if tied, known := predictTie(head.Tensor, embedding.Tensor); known {
		return tied, nil
	}
	var starts [2][]byte
	for i, t := range []tensor.Named{head, embedding} {
		var err error
		if starts[i], err = t.Head(ctx, 4096); err != nil {
			return false, fmt.Errorf("tensor %s: %w", t.Name, err)
		}
	}
	return bytes.Equal(starts[0], starts[1]), nil
}
