package adapter

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"

	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// The kinds of layer.
const (
	Linear    = "linear"
	Embedding = "embedding"
	Conv      = "conv"
	Experts   = "experts" // a parameter that stacks a matrix for each expert
)

// A Module is the update of one layer: Scale·B·A.
type Module struct {
	Name               string // the layer's path in the plain model, or if Bare the parameter's
	Owner              string // its name for the config
	Adapter, Component string
	Kind               string
	Bare               bool // it updates a parameter of target_parameters, and no layer's weight
	// Unnamed says that it wraps a bare parameter, and the config does not tell which.
	Unnamed bool
	Config  Config
	Parts   map[Part]*tensor.Tensor
	// A and B are nil if they are missing, and Rank is 0 unless A is a matrix.
	A, B *tensor.Tensor
	Rank int64
	// Stacked counts the factors that lie in A one below the other: of experts, or of a fused layer's projections.
	Stacked int64

	// Alpha and Scale are nil when alpha is unknown.
	Alpha, Scale *float64
	RSLoRA       bool
	// StoredAlpha is the one in the module's own tensor, if it has one.
	StoredAlpha *float64
	// AlphaAssumed says that no file has alpha, and that it is the rank, as the dialect's loaders take it.
	AlphaAssumed bool
	// AlphaUncertain says that keys of alpha_pattern with different values match.
	AlphaUncertain bool

	depth int // how many of PEFT's wrappers lie around its own
}

// IsDoRA reports whether the module also has a trained length for each output feature.
func (m *Module) IsDoRA() bool { return m.Parts[Magnitude] != nil }

// A Tensor is one of an adapter's, with its name taken apart.
type Tensor struct {
	tensor.Named
	Key Key
}

// Modules puts the LoRA tensors of each layer together, in the order of the layers. The configs are by component,
// or under "". It also names the tensors that claim a place which another has.
func (d *Dialect) Modules(tensors []Tensor, configs map[string]Config) (modules []*Module, duplicates []string) {
	type layer struct{ name, adapter string }
	wrappers := map[layer][]*Module{}
	for _, t := range tensors {
		key := t.Key
		at, depth := layer{key.Name, key.Adapter}, key.Depth()
		i := slices.IndexFunc(wrappers[at], func(m *Module) bool { return m.depth == depth })
		if i < 0 {
			i = len(wrappers[at])
			modules = append(modules, &Module{
				Name: key.Name, Owner: key.Owner, Adapter: key.Adapter, Component: key.Component,
				Config: configs[key.Component], Parts: map[Part]*tensor.Tensor{}, depth: depth,
			})
			wrappers[at] = append(wrappers[at], modules[len(modules)-1])
		}
		m := wrappers[at][i]
		if m.Parts[key.Part] != nil {
			duplicates = append(duplicates, t.Name)
		}
		m.Parts[key.Part] = t.Tensor
	}
	places, order := map[*Module]tensor.Place{}, map[*Module]string{}
	for _, m := range modules {
		m.findParameter(len(wrappers[layer{m.Name, m.Adapter}]))
		m.findFactors(d)
		if d.Pipeline {
			order[m] = blockOrder(m.Name)
		} else {
			places[m], order[m] = tensor.PlaceOf(m.Name), m.Name
		}
	}
	slices.SortStableFunc(modules, func(x, y *Module) int {
		return cmp.Or(cmp.Compare(x.Adapter, y.Adapter), places[x].Compare(places[y]), cmp.Compare(order[x], order[y]))
	})
	return modules, duplicates
}

// findParameter names the bare parameter that the module updates, if it is one of so many wrappers around a layer.
func (m *Module) findParameter(wrappers int) {
	switch parameters := m.Config.Parameters(m.Owner); {
	case len(parameters) == wrappers && m.depth < wrappers:
		m.Name, m.Owner, m.Bare = m.Name+"."+parameters[m.depth], m.Owner+"."+parameters[m.depth], true
	case len(parameters) > 0 || wrappers > 1:
		m.Unnamed = true
	}
}

func (m *Module) findFactors(d *Dialect) {
	m.A, m.B, m.Kind = m.Parts[A], m.Parts[B], Linear
	if m.Parts[EmbeddingA] != nil || m.Parts[EmbeddingB] != nil {
		m.A, m.B, m.Kind = m.Parts[EmbeddingA], m.Parts[EmbeddingB], Embedding
	}
	if m.A == nil || len(m.A.Shape()) < 2 || m.A.Elements() == 0 {
		return
	}
	rows := m.A.Shape()[0]
	m.Rank = rows
	switch ranks := m.Config.Ranks(m.Owner); {
	case len(m.A.Shape()) > 2:
		m.Kind = Conv
	case m.Bare && len(ranks) > 0 && ranks[0] >= 1 && ranks[0] < float64(rows) && rows%int64(ranks[0]) == 0:
		m.Kind, m.Rank = Experts, int64(ranks[0])
	case d.Stacks && m.B != nil && len(m.B.Shape()) == 2 && (rows == 2*m.B.Shape()[1] || rows == 3*m.B.Shape()[1]):
		m.Rank = m.B.Shape()[1]
	}
	m.Stacked = rows / m.Rank
}

// Scale finds the scale of each module. Alpha, unless it is nil, is the user's in place of lora_alpha or of a tensor,
// and rsLoRA the user's word that the scale is alpha/√r.
func (d *Dialect) Scale(ctx context.Context, modules []*Module, alpha *float64, rsLoRA bool) error {
	ranks, mixed := map[string]int64{}, map[string]bool{}
	for _, m := range modules {
		if rank, seen := ranks[m.Component]; seen && rank != m.Rank {
			mixed[m.Component] = true
		}
		ranks[m.Component] = m.Rank
	}
	for _, m := range modules {
		config := m.Config
		if m.RSLoRA = rsLoRA || config.On("use_rslora"); m.Rank == 0 {
			continue
		}
		if err := m.readAlpha(ctx, d); err != nil {
			return err
		}
		if given := cmp.Or(alpha, m.StoredAlpha); given != nil {
			config = config.WithAlpha(*given)
		}
		alphas := config.Alphas(m.Owner)
		// Where the ranks differ, diffusers takes the first module's as every module's alpha, and other loaders each one's own.
		agreed := d == Kohya || d == Diffusers && !mixed[m.Component]
		if len(alphas) == 0 && agreed && !config.Exists() && m.Parts[Alpha] == nil {
			alphas, m.AlphaAssumed = []float64{float64(m.Rank)}, true
		}
		if len(alphas) == 0 {
			continue
		}
		divisor := float64(m.Rank)
		if m.RSLoRA {
			divisor = math.Sqrt(divisor)
		}
		m.Alpha, m.Scale, m.AlphaUncertain = &alphas[0], new(alphas[0]/divisor), slices.Min(alphas) != slices.Max(alphas)
	}
	return nil
}

// readAlpha leaves a tensor that is not one finite number to the checks for faults.
func (m *Module) readAlpha(ctx context.Context, d *Dialect) error {
	t := m.Parts[Alpha]
	if t == nil || t.Elements() != 1 {
		return nil
	}
	alpha, err := t.Item(ctx)
	if err != nil {
		return fmt.Errorf("the alpha of %s: %w", human.Clip(m.Name, 200), err)
	}
	if alpha == 0 && d == Kohya { // sd-scripts reads 0 as "no scaling".
		alpha = float64(m.Rank)
	}
	if diag.Number(alpha).Finite() {
		m.StoredAlpha = &alpha
	}
	return nil
}
