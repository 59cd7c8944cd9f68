package lora

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"depickle/core/internal/adapter"
	"depickle/core/internal/export"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

var otherComponents = diag.Template{
	Code: "lora-other-components", Severity: diag.Warning,
	Message: "The base takes the adapter's part for %s. The rest of it is for other models of the pipeline: %s.",
	Fix:     "For the whole effect, merge the same file into each of those too.",
}

// A component is the modules of a pipeline's adapter that are for one of its models, placed in a base.
type component struct {
	name           string
	modules        []*module
	named, fitting int // how many of the file's modules have a place, and how many of those its shape
}

// bind gives the modules of the component that the base is the base's own names, and returns
// that part of the adapter. Any other adapter, and one that has no place here, is returned whole.
func (j *job) bind(ctx context.Context, a *selection, base *state) (*selection, error) {
	if !a.dialect.Pipeline || base == a.state {
		return a, nil
	}
	m, err := newModel(base)
	if err != nil {
		return nil, err
	}
	lacks := func(module *module) bool { return m.byName[join(j.Rename.apply(module.Name), "weight")] == nil }
	if !slices.ContainsFunc(a.modules, lacks) {
		return a, nil
	}
	var components []*component
	places := m.places()
	for _, modules := range lists.GroupBy(a.modules, func(m *module) string { return m.Component }) {
		if j.Adapter == "" || j.Adapter == modules[0].Component {
			c, err := m.place(ctx, places, modules)
			if err != nil {
				return nil, err
			}
			components = append(components, c)
		}
	}
	chosen, err := chooseComponent(components, base.Name)
	if chosen == nil {
		return a, err
	}
	bound := *a
	bound.bound, bound.component = true, chosen.name
	bound.modules, bound.config = chosen.modules, a.configs[chosen.name]
	bound.lora = lists.Where(a.lora, func(e entry) bool { return bound.covers(e.key) })
	a.modules = slices.Concat(chosen.modules, lists.Where(a.modules, func(m *module) bool { return m.Component != chosen.name }))
	return &bound, nil
}

func (m *merged) places() *adapter.Places {
	var modules []string
	for _, s := range m.slots {
		if module, leaf := splitLeaf(s.name); leaf == "weight" && len(s.base.Shape()) >= 2 {
			modules = append(modules, module)
		}
	}
	layersPerBlock, given := m.config.Get("layers_per_block").Int()
	if !given || layersPerBlock < 1 || layersPerBlock > 100 {
		layersPerBlock = 2 // as in every Stable Diffusion
	}
	return adapter.NewPlaces(modules, int(layersPerBlock))
}

// chooseComponent goes by shapes, since text encoders share their names, and then by the base's folder.
func chooseComponent(components []*component, baseName string) (*component, error) {
	compare := func(x, y *component) int {
		return cmp.Or(cmp.Compare(x.fitting, y.fitting), cmp.Compare(x.named, y.named))
	}
	components = lists.Where(components, func(c *component) bool { return c.named > 0 })
	if len(components) == 0 {
		return nil, nil
	}
	best := slices.MaxFunc(components, compare)
	var tied []string
	for _, c := range components {
		if c.fitting > 0 && c.name == path.Base(baseName) {
			return c, nil
		}
		if best.fitting > 0 && c.fitting > 0 {
			tied = append(tied, c.name)
		}
	}
	if len(tied) < 2 {
		return best, nil
	}
	err := diag.Errorf("lora-adapter", "Say which of them the base is (--adapter).",
		"the adapter's parts for %s would each fit %s", human.List(tied, 4), baseName)
	return nil, diag.Asking(err, diag.Ask(option.Adapter, tied...))
}

// place looks for one component's modules in the model, and works on copies of them.
func (m *merged) place(ctx context.Context, places *adapter.Places, modules []*module) (*component, error) {
	c := &component{name: modules[0].Component}
	for _, original := range modules {
		placed := *original
		placed.Name = original.owner
		targets := places.Find(placed.owner)
		if len(targets) > 0 {
			c.named++
		}
		pieces, err := m.cut(ctx, placed, targets)
		if err != nil {
			return nil, about(original.Name, err)
		}
		if len(pieces) == 0 {
			c.modules = append(c.modules, &placed)
			continue
		}
		if weight := m.weightOf(pieces[0].Name); pieces[0].isPaired() && slices.Equal(pieces[0].weightShape(), weight) {
			c.fitting++
		}
		c.modules = append(c.modules, pieces...)
	}
	return c, nil
}

func (m *merged) weightOf(module string) tensor.Shape {
	return m.byName[join(module, "weight")].base.Shape()
}

func (m *module) isPaired() bool {
	kind, _ := m.shapeFault()
	return kind == sound
}

// cut returns a module for each target, with that target's rows of B. It returns none if they do not add up.
func (m *merged) cut(ctx context.Context, whole module, targets []string) (pieces []*module, err error) {
	if len(targets) == 1 {
		whole.Name = targets[0]
		whole.matchKernel(m.weightOf(whole.Name))
		return []*module{&whole}, nil
	}
	if !whole.isPaired() || whole.DoRA || whole.parts[adapter.BiasB] != nil {
		return nil, nil
	}
	var rows tensor.Rows
	for _, target := range targets {
		rows = tensor.Rows{From: rows.To, To: rows.To + m.weightOf(target)[0]}
		if rows.From == rows.To || rows.To > whole.b.Shape()[0] {
			return nil, nil
		}
		piece := whole
		piece.Name, piece.b = target, rows.Apply(whole.b)
		// The merge and its audit both read this piece, so neither would see a wrong cut.
		right, err := rows.Check(tensor.WithoutProgress(ctx), piece.b, whole.b)
		if err != nil || !right {
			return nil, cmp.Or(err, export.Failure("the rows of B for %s were cut wrongly", target))
		}
		pieces = append(pieces, &piece)
	}
	if rows.To != whole.b.Shape()[0] {
		return nil, nil
	}
	return pieces, nil
}

// matchKernel lets a linear layer and a 1×1 convolution stand for each other, as they do between a UNet's versions.
func (m *module) matchKernel(weight tensor.Shape) {
	isPointwise := func(shape tensor.Shape) bool { return shape.Elements() == shape[0]*shape[1] }
	if !m.isPaired() || len(weight) == len(m.a.Shape()) || !isPointwise(weight) || !isPointwise(m.a.Shape()) {
		return
	}
	m.a = m.a.Reinterpret(m.a.DType(), slices.Concat(m.a.Shape()[:2], weight[2:]))
	m.b = m.b.Reinterpret(m.b.DType(), slices.Concat(m.b.Shape()[:2], weight[2:]))
	m.Kind = adapter.Linear
	if len(weight) > 2 {
		m.Kind = adapter.Conv
	}
}

// covers reports whether a tensor is for the component that the selection is bound to, if it is bound.
func (a *selection) covers(key adapter.Key) bool {
	return !a.bound || key.Component == a.component
}

// plainName leaves out the component that the selection is bound to.
func (a *selection) plainName(key adapter.Key) string {
	return strings.TrimPrefix(a.state.plainName(key), a.component+".")
}

// outside returns the tensors that are for other components.
func (a *selection) outside() []entry {
	return lists.Where(a.entries, func(e entry) bool { return !a.covers(e.key) })
}

func (j *job) noteOutside(a *selection, severity diag.Severity) {
	counts := map[string]int{}
	for _, e := range a.outside() {
		counts[cmp.Or(e.key.Component, "an unknown one")]++
	}
	var others []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		others = append(others, fmt.Sprintf("%s (%s)", name, human.Count(counts[name], "tensor")))
	}
	if len(others) > 0 {
		t := otherComponents
		t.Severity = severity
		j.note(t, cmp.Or(a.component, "it"), human.List(others, 6))
	}
}

// components lists the models of a pipeline that the state has tensors for.
func (s *state) components() (names []string) {
	for _, e := range s.entries {
		if e.key.Part.IsLoRA() && e.key.Component != "" && !slices.Contains(names, e.key.Component) {
			names = append(names, e.key.Component)
		}
	}
	return names
}
