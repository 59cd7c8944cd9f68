package adapter

import (
	"cmp"
	"slices"

	"depickle/core/internal/tensor"
)

// The kinds of layer.
const (
	Linear    = "linear"
	Embedding = "embedding"
	Conv      = "conv"
)

// A Module is the update of one layer: Scale·B·A.
type Module struct {
	Target             string // the layer's path in the plain model
	Owner              string // its name for the config
	Adapter, Component string
	Kind               string
	Parts              map[Part]*tensor.Tensor
	// A and B are nil if they are missing, and Rank is 0 unless A is a matrix.
	A, B *tensor.Tensor
	Rank int64
	// Stacked counts the factors that lie in A one below the other. It is 1 but in fused layers.
	Stacked int64
	Scaled
}

// A Tensor is one of an adapter's, with the layer that it updates.
type Tensor struct {
	tensor.Named
	Key
	Target string
}

// Modules puts the tensors of each layer together, in the order of the layers.
// It also names the tensors that claim a place which another has.
func (d *Dialect) Modules(tensors []Tensor) (modules []*Module, duplicates []string) {
	byName := map[[2]string]*Module{}
	for _, t := range tensors {
		name := [2]string{t.Target, t.Adapter}
		m := byName[name]
		if m == nil {
			m = &Module{Target: t.Target, Owner: t.Owner, Adapter: t.Adapter, Component: t.Component, Parts: map[Part]*tensor.Tensor{}}
			byName[name], modules = m, append(modules, m)
		}
		if m.Parts[t.Part] != nil {
			duplicates = append(duplicates, t.Named.Name)
		}
		m.Parts[t.Part] = t.Tensor
	}
	places, order := map[*Module]tensor.Place{}, map[*Module]string{}
	for _, m := range modules {
		m.findFactors(d)
		if d.Pipeline {
			order[m] = blockOrder(m.Target)
		} else {
			places[m], order[m] = tensor.PlaceOf(m.Target), m.Target
		}
	}
	slices.SortStableFunc(modules, func(x, y *Module) int {
		return cmp.Or(cmp.Compare(x.Adapter, y.Adapter), places[x].Compare(places[y]), cmp.Compare(order[x], order[y]))
	})
	return modules, duplicates
}

func (m *Module) findFactors(d *Dialect) {
	m.A, m.B, m.Kind = m.Parts[A], m.Parts[B], Linear
	if m.Parts[EmbeddingA] != nil || m.Parts[EmbeddingB] != nil {
		m.A, m.B, m.Kind = m.Parts[EmbeddingA], m.Parts[EmbeddingB], Embedding
	}
	if m.A == nil || len(m.A.Shape()) < 2 || m.A.Elements() == 0 {
		return
	}
	m.Rank, m.Stacked = m.A.Shape()[0], 1
	if d.Stacks && m.B != nil && len(m.B.Shape()) == 2 {
		if rank := m.B.Shape()[1]; m.Rank == 2*rank || m.Rank == 3*rank {
			m.Rank, m.Stacked = rank, m.Rank/rank
		}
	}
	if len(m.A.Shape()) > 2 {
		m.Kind = Conv
	}
}
