package tensor

import (
	"context"
	"slices"
)

// A Hasher is a [Storage] that works out its CRC-32 from whatever is read of it, in any order.
type Hasher interface {
	Hashed() Hashed
	SetHashed(Hashed)
}

// Hashed says how far a [Hasher] has come.
type Hashed struct {
	Edges []int64 // where the stretches that it has seen start and end, in order
	Sum   uint32  // what those contribute to the CRC-32
}

// plus joins what two workers have seen. A CRC is linear, so what both have seen cancels out, and has to be read again.
func (h Hashed) plus(other Hashed) Hashed {
	joined := Hashed{Sum: h.Sum ^ other.Sum}
	for _, edge := range slices.Sorted(slices.Values(slices.Concat(h.Edges, other.Edges))) {
		if last := len(joined.Edges) - 1; last >= 0 && joined.Edges[last] == edge {
			joined.Edges = joined.Edges[:last]
		} else {
			joined.Edges = append(joined.Edges, edge)
		}
	}
	return joined
}

// JoinChecksums tells all workers what each has hashed of the storages that the tensors have a part of, as
// those of ZeRO do. Without it, every worker would read the whole of such a storage to check its own parts.
func JoinChecksums(ctx context.Context, p *Pool, tensors []*Tensor) error {
	if p.Size() == 1 {
		return nil
	}
	hashers := partlyViewed(tensors, map[Storage]bool{})
	joined := make([]Hashed, len(hashers))
	for i, h := range hashers {
		joined[i] = h.Hashed()
	}
	others, err := Collect(ctx, p, joined)
	if err != nil {
		return err
	}
	for _, other := range others {
		for i := range min(len(joined), len(other)) {
			joined[i] = joined[i].plus(other[i])
		}
	}
	if joined, err = Broadcast(ctx, p, joined); err != nil {
		return err
	}
	if len(joined) != len(hashers) {
		return errOutOfStep
	}
	for i, h := range hashers {
		h.SetHashed(joined[i])
	}
	return nil
}

func partlyViewed(tensors []*Tensor, seen map[Storage]bool) (hashers []Hasher) {
	for _, t := range tensors {
		if t.sources != nil {
			hashers = append(hashers, partlyViewed(t.sources(), seen)...)
		} else if t.view != nil && t.Size() < t.view.storage.Size() && !seen[t.view.storage] {
			seen[t.view.storage] = true
			if h, ok := t.view.storage.(Hasher); ok {
				hashers = append(hashers, h)
			}
		}
	}
	return hashers
}
