package adapter

import (
	"cmp"
	"math"
	"slices"

	"depickle/core/internal/model/layer"
	"depickle/core/tensor"
)

// The kinds of layer.
const (
	Linear    = "linear"
	Embedding = "embedding"
	Conv      = "conv"
)

// A Module is the update of one layer: Scale·B·A.
type Module struct {
	Target  string // the layer's path in the plain model
	Owner   string // its name for the config
	Adapter string
	Kind    string
	Parts   map[Part]*tensor.Tensor
	// A and B are nil if they are missing, and Rank is 0 unless A is a matrix.
	A, B *tensor.Tensor
	Rank int64
	// Alpha and Scale are nil when alpha is unknown.
	Alpha, Scale *float64
}

// A Tensor is one of an adapter's, with the layer that it updates.
type Tensor struct {
	tensor.Named
	Key
	Target string
}

// Modules puts the tensors of each layer together, in the order of the layers.
// It also names the tensors that claim a place which another has.
func Modules(tensors []Tensor, config Config, rslora bool) (modules []*Module, duplicates []string) {
	byName := map[[2]string]*Module{}
	for _, t := range tensors {
		name := [2]string{t.Target, t.Adapter}
		m := byName[name]
		if m == nil {
			m = &Module{Target: t.Target, Owner: t.Owner, Adapter: t.Adapter, Parts: map[Part]*tensor.Tensor{}}
			byName[name], modules = m, append(modules, m)
		}
		if m.Parts[t.Part] != nil {
			duplicates = append(duplicates, t.Named.Name)
		}
		m.Parts[t.Part] = t.Tensor
	}
	slices.SortStableFunc(modules, func(x, y *Module) int {
		return cmp.Or(cmp.Compare(x.Adapter, y.Adapter), layer.Of(x.Target).Compare(layer.Of(y.Target)), cmp.Compare(x.Target, y.Target))
	})
	for _, m := range modules {
		m.findFactors()
		m.findScale(config, rslora)
	}
	return modules, duplicates
}

func (m *Module) findFactors() {
	m.A, m.B, m.Kind = m.Parts[A], m.Parts[B], Linear
	if m.Parts[EmbeddingA] != nil || m.Parts[EmbeddingB] != nil {
		m.A, m.B, m.Kind = m.Parts[EmbeddingA], m.Parts[EmbeddingB], Embedding
	}
	if m.A == nil || len(m.A.Shape()) < 2 || m.A.Elements() == 0 {
		return
	}
	m.Rank = m.A.Shape()[0]
	if len(m.A.Shape()) > 2 {
		m.Kind = Conv
	}
}

func (m *Module) findScale(config Config, rslora bool) {
	alpha, known := config.Alpha(m.Owner)
	if !known || m.Rank == 0 || config.TargetsParameters() {
		return
	}
	divisor := float64(m.Rank)
	if rslora {
		divisor = math.Sqrt(divisor)
	}
	m.Alpha, m.Scale = &alpha, new(alpha/divisor)
}
