package lora

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"regexp"
	"slices"
	"strconv"
	"sync"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// An entry is a tensor of a state, with its name taken apart.
type entry struct {
	tensor.Named
	Key adapter.Key
}

// The kinds of layer.
const (
	kindLinear    = "linear"
	kindEmbedding = "embedding"
	kindConv      = "conv"
	kindExperts   = "experts" // a parameter that stacks a matrix for each expert
)

// A module is the update of one layer, Scale·B·A, with what the report says of it.
type module struct {
	Module
	owner  string // its name for the config
	config adapter.Config
	parts  map[adapter.Part]*tensor.Tensor
	// A and B are nil if they are missing, and Rank is 0 unless A is a matrix.
	A, B *tensor.Tensor
	// stacked counts the factors that lie in A one below the other: of experts, or of a fused layer's projections.
	stacked int64
	bare    bool // it updates, and is named after, a parameter of target_parameters
	unnamed bool // it wraps a bare parameter, and the config does not tell which

	fault       fault // in its shapes
	faultDetail string

	rsLoRA         bool
	alphaAssumed   bool // no file has alpha, and it is the rank, as the dialect's loaders take it
	alphaUncertain bool // keys of alpha_pattern with different values match
}

func (m *module) isSound() bool { return m.fault == nil }
func (m *module) hasBias() bool { return m.parts[adapter.BiasB] != nil }

// update returns the module's update, unscaled when the scale is unknown.
func (m *module) update() adapter.Update {
	return adapter.Update{
		A: m.A, B: m.B, Scale: *cmp.Or(m.Scale, new(1.0)), Magnitude: m.parts[adapter.Magnitude], Transposed: m.Kind == kindEmbedding,
	}
}

// weightShape returns the shape of the weight that the factors fit, a linear one as nn.Linear has it.
func (m *module) weightShape() tensor.Shape {
	switch m.Kind {
	case kindEmbedding:
		return tensor.Shape{m.A.Shape()[1], m.B.Shape()[0]}
	case kindExperts:
		return tensor.Shape{m.stacked, m.B.Shape()[0], m.A.Shape()[1]}
	}
	return slices.Concat(m.B.Shape()[:1], m.A.Shape()[1:])
}

// gatherModules puts the LoRA tensors of each layer together, and names those that claim a place which another has.
func (a *selection) gatherModules() (duplicates nameList) {
	known := lists.Where(a.lora, func(e entry) bool { return e.Key.Part != adapter.Foreign && e.Key.Part != adapter.Training })
	for _, layer := range lists.GroupBy(known, func(e entry) [2]string { return [2]string{e.Key.Name, cmp.Or(e.Key.Adapter, a.name)} }) {
		wrappers := lists.GroupBy(layer, func(e entry) int { return e.Key.Depth() })
		for _, tensors := range wrappers {
			key := tensors[0].Key
			m := &module{
				Module: Module{Name: key.Name, Adapter: cmp.Or(key.Adapter, a.name), Component: key.Component},
				owner:  key.Owner, config: a.configs[key.Component], parts: map[adapter.Part]*tensor.Tensor{},
			}
			for _, e := range tensors {
				if m.parts[e.Key.Part] != nil {
					duplicates = append(duplicates, e.Name)
				}
				m.parts[e.Key.Part] = e.Tensor
			}
			m.findParameter(key.Depth(), len(wrappers))
			m.findFactors(a.dialect)
			m.fault, m.faultDetail = m.shapeFault()
			a.modules = append(a.modules, m)
		}
	}
	return duplicates
}

var digits = regexp.MustCompile(`\d+`)

// sortModules puts them in the order of the layers. An image model's blocks nest, so all numbers in its paths count.
func (a *selection) sortModules() {
	places, order := map[*module]tensor.Place{}, map[*module]string{}
	for _, m := range a.modules {
		if a.dialect.Pipeline {
			order[m] = digits.ReplaceAllStringFunc(m.Name, func(number string) string { return strconv.Itoa(min(len(number), 9)) + number })
		} else {
			places[m], order[m] = tensor.PlaceOf(m.Name), m.Name
		}
	}
	slices.SortStableFunc(a.modules, func(x, y *module) int {
		return cmp.Or(cmp.Compare(x.Adapter, y.Adapter), places[x].Compare(places[y]), cmp.Compare(order[x], order[y]))
	})
}

// findParameter names the bare parameter that the module updates, if it lies at some depth among PEFT's wrappers around a layer.
func (m *module) findParameter(depth, wrappers int) {
	switch parameters := m.config.Parameters(m.owner); {
	case len(parameters) == wrappers && depth < wrappers:
		m.Name, m.owner, m.bare = m.Name+"."+parameters[depth], m.owner+"."+parameters[depth], true
	case len(parameters) > 0 || wrappers > 1:
		m.unnamed = true
	}
}

func (m *module) findFactors(d *adapter.Dialect) {
	m.A, m.B, m.Kind, m.DoRA = m.parts[adapter.A], m.parts[adapter.B], kindLinear, m.parts[adapter.Magnitude] != nil
	if a, b := m.parts[adapter.EmbeddingA], m.parts[adapter.EmbeddingB]; a != nil || b != nil {
		m.A, m.B, m.Kind = a, b, kindEmbedding
	}
	if m.A == nil || len(m.A.Shape()) < 2 || m.A.Elements() == 0 {
		return
	}
	rows := m.A.Shape()[0]
	m.Rank = rows
	switch ranks := m.config.Ranks(m.owner); {
	case len(m.A.Shape()) > 2:
		m.Kind = kindConv
	case m.bare && len(ranks) > 0 && ranks[0] >= 1 && ranks[0] < float64(rows) && rows%int64(ranks[0]) == 0:
		m.Kind, m.Rank = kindExperts, int64(ranks[0])
	case d.Stacks && m.B != nil && len(m.B.Shape()) == 2 && (rows == 2*m.B.Shape()[1] || rows == 3*m.B.Shape()[1]):
		m.Rank = m.B.Shape()[1]
	}
	m.stacked = rows / m.Rank
}

// scale finds the scale of each module. The user's alpha takes the place of lora_alpha or of a tensor.
func (j *job) scale(ctx context.Context, a *selection) error {
	var overridden *float64
	for _, modules := range lists.GroupBy(a.modules, func(m *module) string { return m.Component }) {
		// Where the ranks differ, diffusers takes the first module's as every module's alpha, and other loaders each one's own.
		mixed := slices.ContainsFunc(modules, func(m *module) bool { return m.Rank != modules[0].Rank })
		loadersAgree := a.dialect == adapter.Kohya || a.dialect == adapter.Diffusers && !mixed
		for _, m := range lists.Where(modules, func(m *module) bool { return m.Rank > 0 }) {
			own, err := m.ownAlpha(ctx, a.dialect)
			if err != nil {
				return fmt.Errorf("the alpha of %w", about(m.Name, err))
			}
			if own != nil && j.Alpha != nil && *own != *j.Alpha {
				overridden = cmp.Or(overridden, own)
			}
			alphas := m.config.WithAlpha(cmp.Or(j.Alpha, own)).Alphas(m.owner)
			if m.alphaAssumed = len(alphas) == 0 && loadersAgree && !m.config.Exists() && m.parts[adapter.Alpha] == nil; m.alphaAssumed {
				alphas = []float64{float64(m.Rank)}
			}
			if len(alphas) > 0 {
				m.Alpha, m.alphaUncertain = &alphas[0], slices.Min(alphas) != slices.Max(alphas)
			}
			m.rsLoRA = j.RSLoRA || m.config.On("use_rslora")
			m.deriveScale(j.strength())
		}
	}
	if overridden != nil {
		j.note(diag.Warnf("lora-alpha-overridden", "Leave it out to get the model as it was trained.",
			"Alpha %s is used in place of the adapter's own, %s.", number(*j.Alpha), number(*overridden)))
	}
	return nil
}

// ownAlpha returns that of the module's tensor, or else lora_alpha. It leaves a tensor that is not one finite number to the checks for faults.
func (m *module) ownAlpha(ctx context.Context, d *adapter.Dialect) (*float64, error) {
	t := m.parts[adapter.Alpha]
	if t == nil || t.Elements() != 1 {
		return m.config.DefaultAlpha(), nil
	}
	alpha, err := t.Item(ctx)
	if alpha == 0 && d == adapter.Kohya { // sd-scripts reads 0 as "no scaling".
		alpha = float64(m.Rank)
	}
	return cmp.Or(finite(alpha), m.config.DefaultAlpha()), err
}

// deriveScale sets the scale at the user's strength, and its formula, as far as they are known.
func (m *module) deriveScale(strength float64) {
	times, root, divisor := "", "", float64(m.Rank)
	if strength != 1 {
		times = number(strength) + " × "
	}
	if m.rsLoRA {
		root, divisor = "√", math.Sqrt(divisor)
	}
	if m.Alpha != nil {
		m.Scale = finite(strength * (*m.Alpha / divisor))
	}
	rule := times + "alpha / " + root + "r"
	if m.Scale == nil {
		m.Formula = fmt.Sprintf("%s = %s? / %s%d", rule, times, root, m.Rank)
	} else {
		m.Formula = fmt.Sprintf("%s = %s%s / %s%d = %s", rule, times, number(*m.Alpha), root, m.Rank, number(*m.Scale))
	}
}

func number(value float64) string { return strconv.FormatFloat(value, 'g', 6, 64) }

// finite returns nil for a value that JSON cannot hold.
func finite(value float64) *float64 {
	if !diag.Number(value).Finite() {
		return nil
	}
	return &value
}

// unscaledNorm returns the norm of B·A. For a fused layer's factors it is 0 if one of them is, and otherwise NaN, for unknown.
func (m *module) unscaledNorm(ctx context.Context) (norm float64, err error) {
	switch {
	case m.Kind == kindExperts:
		var cache factorCache
		for expert := range m.stacked {
			own, err := m.ofExpert(&cache, expert, false, 0, m.B.Shape()[0]).Norm(ctx)
			if err != nil {
				return 0, err
			}
			norm = math.Hypot(norm, own)
		}
		return norm, nil
	case m.stacked > 1:
		for _, factor := range []*tensor.Tensor{m.A, m.B} {
			if _, squares, err := factor.Sums(tensor.WithoutProgress(ctx)); err != nil || squares == 0 {
				return 0, err
			}
		}
		return math.NaN(), nil
	}
	return m.update().Norm(ctx)
}

// attachExperts gives a stacked parameter's update to the tensors that the base stores it in:
// one for all experts, or one for each expert and projection.
func (am *adaptedModel) attachExperts(m *module) {
	pieces := am.pieces[am.loadedName(am.rename.Apply(m.Name))]
	if s := am.find(m.Name); s != nil {
		pieces = []hf.Piece{{Named: s.asStored(), Expert: -1, Parts: 1}}
	}
	if len(pieces) == 0 {
		am.match.Unexpected = append(am.match.Unexpected, m.Name)
		return
	}
	if !m.isSound() { // Check goes on past that fault.
		return
	}
	out, in, first := m.B.Shape()[0], m.A.Shape()[1], pieces[0]
	parts, shape := int64(first.Parts), first.Shape()
	if first.Expert >= 0 && len(shape) == 2 && int64(len(pieces))%parts == 0 {
		shape = tensor.Shape{int64(len(pieces)) / parts, parts * shape[0], shape[1]}
	}
	direct, transposed := slices.Equal(shape, tensor.Shape{m.stacked, out, in}), slices.Equal(shape, tensor.Shape{m.stacked, in, out})
	isOdd := func(p hf.Piece) bool { return !slices.Equal(p.Shape(), first.Shape()) || int64(p.Expert) >= m.stacked }
	if !direct && !transposed || slices.ContainsFunc(pieces, isOdd) {
		am.misfit(m.Name, tensor.Shape{m.stacked, out, in}, shape)
		return
	}
	if direct && transposed {
		transposed = m.config.ExpertsTransposed(am.Config.ModelType())
	}
	rows := shape[1] / parts
	for _, piece := range pieces {
		s, from := am.byName[piece.Name], int64(piece.Part)*rows
		s.module = m
		for expert := range m.stacked {
			if piece.Expert < 0 || int64(piece.Expert) == expert {
				s.experts = append(s.experts, m.ofExpert(am.factors, expert, transposed, from, rows))
			}
		}
	}
}

// ofExpert returns the update of some rows of one expert's matrix, which is B·A or its transpose.
// PEFT keeps the experts' A one below the other, and interleaves the columns of their B.
func (m *module) ofExpert(cache *factorCache, expert int64, transposed bool, from, rows int64) adapter.Update {
	u := m.update()
	experts, rank, out, in := m.stacked, m.Rank, m.B.Shape()[0], m.A.Shape()[1]
	a, b := strided{m.A, expert * rank * in, in, 1}, strided{m.B, expert, rank * experts, experts}
	if transposed {
		a, b, in = b.transposed(), a.transposed(), out
	}
	b.offset += from * b.rowStride
	u.A, u.B = cache.gather(a, rank, in), cache.gather(b, rows, rank)
	return u
}

// A strided matrix lies among the elements of a factor.
type strided struct {
	factor                          *tensor.Tensor
	offset, rowStride, columnStride int64
}

func (s strided) transposed() strided {
	return strided{s.factor, s.offset, s.columnStride, s.rowStride}
}

// A factorCache holds the factors that were read last, since each of hundreds of experts needs a little of the same ones.
type factorCache struct {
	sync.Mutex
	recent map[*tensor.Tensor][]byte
}

func (c *factorCache) read(ctx context.Context, factor *tensor.Tensor) ([]byte, error) {
	const kept = 8 // the two factors of both parameters, in two layers
	c.Lock()
	defer c.Unlock()
	if data := c.recent[factor]; data != nil {
		return data, nil
	}
	if c.recent == nil || len(c.recent) == kept {
		c.recent = map[*tensor.Tensor][]byte{}
	}
	data, err := readWhole(ctx, factor)
	if err == nil {
		c.recent[factor] = data
	}
	return data, err
}

// readWhole reads a tensor into memory, unless it is too large for a factor.
func readWhole(ctx context.Context, t *tensor.Tensor) ([]byte, error) {
	if err := adapter.CheckFactorSize(t); err != nil {
		return nil, err
	}
	return t.Head(ctx, t.Size())
}

func (c *factorCache) gather(s strided, rows, columns int64) *tensor.Tensor {
	width := s.factor.DType().Bytes(1)
	return tensor.New(s.factor.DType(), tensor.Shape{rows, columns}, func(ctx context.Context) (io.ReadCloser, error) {
		data, err := c.read(ctx, s.factor)
		if err != nil {
			return nil, err
		}
		gathered := make([]byte, 0, rows*columns*width)
		for row := range rows {
			for column := range columns {
				gathered = append(gathered, data[(s.offset+row*s.rowStride+column*s.columnStride)*width:][:width]...)
			}
		}
		return io.NopCloser(bytes.NewReader(gathered)), nil
	})
}
