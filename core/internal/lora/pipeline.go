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
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// A component is the modules of a pipeline's adapter that are for one of its models, placed in a base.
type component struct {
	name           string
	modules        []*module
	named, fitting int // how many of the file's modules have a place, and how many of those its shape
}

// bind gives the modules of the component that the base is the base's own names, and returns
// that part of the adapter. Any other adapter, and one that has no place here, is returned whole.
func (j *job) bind(ctx context.Context, a *selection, base *model.Model) (*selection, error) {
	if !a.dialect.Pipeline || a.Checkpoint == base.Base() {
		return a, nil
	}
	am := newAdaptedModel(base, j.Rename)
	lacks := func(module *module) bool { return am.byName[join(j.Rename.Apply(module.Name), "weight")] == nil }
	if !slices.ContainsFunc(a.modules, lacks) {
		return a, nil
	}
	var components []*component
	places := am.places()
	for _, modules := range lists.GroupBy(a.modules, func(m *module) string { return m.Component }) {
		if j.Adapter == "" || j.Adapter == modules[0].Component {
			c, err := am.place(ctx, places, modules)
			if err != nil {
				return nil, err
			}
			components = append(components, c)
		}
	}
	chosen, err := chooseComponent(components, base.Base().Name)
	if err != nil || chosen.named == 0 {
		return a, err
	}
	bound := *a
	bound.bound, bound.component = true, chosen.name
	bound.modules, bound.config = chosen.modules, a.configs[chosen.name]
	bound.lora = lists.Where(a.lora, func(e entry) bool { return bound.covers(e.Key) })
	a.modules = slices.Concat(chosen.modules, lists.Where(a.modules, func(m *module) bool { return m.Component != chosen.name }))
	return &bound, nil
}

func (am *adaptedModel) places() *adapter.Places {
	var modules []string
	for _, s := range am.slots {
		if module, leaf := splitLeaf(s.Name); leaf == "weight" && len(s.base.Shape()) >= 2 {
			modules = append(modules, module)
		}
	}
	layersPerBlock, given := am.Config.Node.Get("layers_per_block").Int()
	if !given || layersPerBlock < 1 || layersPerBlock > 100 {
		layersPerBlock = 2 // as in every Stable Diffusion
	}
	return adapter.NewPlaces(modules, int(layersPerBlock))
}

// chooseComponent goes by shapes, since text encoders share their names, and then by the base's folder.
func chooseComponent(components []*component, baseName string) (*component, error) {
	best := new(component)
	var fitting []string
	for _, c := range components {
		if c.fitting > 0 && c.name == path.Base(baseName) {
			return c, nil
		}
		if c.fitting > 0 {
			fitting = append(fitting, c.name)
		}
		if cmp.Or(c.fitting-best.fitting, c.named-best.named) > 0 {
			best = c
		}
	}
	if len(fitting) < 2 {
		return best, nil
	}
	err := diag.Errorf("lora-adapter", "Say which of them the base is (--adapter).",
		"the adapter's parts for %s would each fit %s", human.List(fitting, 4), baseName)
	return nil, diag.Asking(err, diag.Ask(option.Adapter, fitting...))
}

// place looks for one component's modules in the model, and works on copies of them.
func (am *adaptedModel) place(ctx context.Context, places *adapter.Places, modules []*module) (*component, error) {
	c := &component{name: modules[0].Component}
	for _, original := range modules {
		placed := *original
		placed.Name = original.owner
		targets := places.Find(placed.owner)
		if len(targets) > 0 {
			c.named++
		}
		pieces, err := am.cut(ctx, placed, targets)
		if err != nil {
			return nil, about(original.Name, err)
		}
		if len(pieces) == 0 {
			pieces = []*module{&placed}
		} else if pieces[0].isSound() && slices.Equal(pieces[0].weightShape(), am.shapeOf(pieces[0].Name)) {
			c.fitting++
		}
		c.modules = append(c.modules, pieces...)
	}
	return c, nil
}

func (am *adaptedModel) shapeOf(module string) tensor.Shape {
	return am.byName[join(module, "weight")].base.Shape()
}

// cut returns a module for each target, with that target's rows of B. It returns none if they do not add up.
func (am *adaptedModel) cut(ctx context.Context, whole module, targets []string) (pieces []*module, err error) {
	if len(targets) == 1 {
		whole.Name = targets[0]
		whole.matchKernel(am.shapeOf(whole.Name))
		return []*module{&whole}, nil
	}
	if !whole.isSound() || whole.DoRA || whole.hasBias() {
		return nil, nil
	}
	var rows tensor.Rows
	for _, target := range targets {
		rows = tensor.Rows{From: rows.To, To: rows.To + am.shapeOf(target)[0]}
		if rows.From == rows.To || rows.To > whole.B.Shape()[0] {
			return nil, nil
		}
		piece := whole
		piece.Name, piece.B = target, rows.Apply(whole.B)
		// The merge and its audit both read this piece, so neither would see a wrong cut.
		right, err := rows.Check(tensor.WithoutProgress(ctx), piece.B, whole.B)
		if err != nil || !right {
			return nil, cmp.Or(err, export.Failure("the rows of B for %s were cut wrongly", target))
		}
		pieces = append(pieces, &piece)
	}
	if rows.To != whole.B.Shape()[0] {
		return nil, nil
	}
	return pieces, nil
}

// matchKernel lets a linear layer and a 1×1 convolution stand for each other, as they do between a UNet's versions.
func (m *module) matchKernel(weight tensor.Shape) {
	isPointwise := func(shape tensor.Shape) bool { return shape.Elements() == shape[0]*shape[1] }
	if !m.isSound() || len(weight) == len(m.A.Shape()) || !isPointwise(weight) || !isPointwise(m.A.Shape()) {
		return
	}
	m.A = m.A.Reinterpret(m.A.DType(), slices.Concat(m.A.Shape()[:2], weight[2:]))
	m.B = m.B.Reinterpret(m.B.DType(), slices.Concat(m.B.Shape()[:2], weight[2:]))
	m.Kind = kindLinear
	if len(weight) > 2 {
		m.Kind = kindConv
	}
}

// covers reports whether a tensor is for the component that the selection is bound to, if it is bound.
func (a *selection) covers(key adapter.Key) bool {
	return !a.bound || key.Component == a.component
}

// plainName leaves out the component that the selection is bound to.
func (a *selection) plainName(key adapter.Key) string {
	return strings.TrimPrefix(key.Name, a.component+".")
}

// outside returns the tensors that are for other components.
func (a *selection) outside() []entry {
	return lists.Where(a.entries, func(e entry) bool { return !a.covers(e.Key) })
}

func (j *job) noteOutside(a *selection, severity diag.Severity) {
	counts := map[string]int{}
	for _, e := range a.outside() {
		counts[cmp.Or(e.Key.Component, "an unknown one")]++
	}
	var others []string
	for _, name := range slices.Sorted(maps.Keys(counts)) {
		others = append(others, fmt.Sprintf("%s (%s)", name, human.Count(counts[name], "tensor")))
	}
	outside := diag.Warnf("lora-other-components", "For the whole effect, merge the same file into each of those too.",
		"The base takes the adapter's part for %s. The rest of it is for other models of the pipeline: %s.", cmp.Or(a.component, "it"), human.List(others, 6))
	outside.Severity = severity
	j.noteIfAny(others, outside)
}
