package lora

import (
	"context"
	"fmt"
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
)

// fit finds the place of everything in the adapter. What does not match is
// recorded, and only what cannot be merged at all is an error.
func fit(ctx context.Context, base *state, a *selection, rename *Rename) (*merged, error) {
	m, err := newModel(base)
	if err != nil {
		return nil, err
	}
	if err := m.becomeClassifier(a, base == a.state); err != nil {
		return nil, err
	}
	replaced := map[string]bool{}
	for _, e := range a.companions() {
		name := a.plainName(e.key)
		if !replaced[name] {
			m.match.Total++
		}
		if s := m.find(rename, name); s != nil {
			m.replace(s, e, a)
		} else if !replaced[name] {
			m.match.Unexpected = append(m.match.Unexpected, name)
		}
		replaced[name] = true
	}
	for _, module := range a.modules {
		m.match.Total++
		m.attach(module, rename)
	}
	if len(m.match.Unexpected) == 0 {
		if err := m.followTies(ctx, a.config); err != nil {
			return nil, err
		}
	}
	for _, s := range m.slots {
		m.checkShapes(s, !a.dialect.Pipeline && (a.config.On("fan_in_fan_out") || m.mayBeConv1D(s)))
	}
	slices.Sort(m.match.Unexpected)
	slices.Sort(m.match.Mismatched)
	m.match.Mismatched = slices.Compact(m.match.Mismatched)
	m.match.Matched = max(m.match.Total-m.match.misses(), 0)
	return m, nil
}

// find looks up a name of the adapter's. A head keeps its name when the rename
// only moves the body of the model.
func (m *merged) find(rename *Rename, name string) *slot {
	renamed := rename.apply(name)
	if s := m.byName[renamed]; s != nil {
		return s
	}
	if module, _ := splitLeaf(name); hf.NamesHead(module) {
		for _, s := range []*slot{m.byName[name], m.unstoredHead(name), m.unstoredHead(renamed), m.unstoredBias(name)} {
			if s != nil {
				return s
			}
		}
	}
	if s := m.byName[hf.StoredName(m.modelType(), renamed)]; s != nil {
		return s
	}
	if name == "lm_head.weight" && m.head != nil && hf.LoadsAsLMHead(m.head.name) {
		return m.head
	}
	if m.orphaned == "" {
		m.orphaned = name
	}
	return nil
}

func (m *merged) replace(s *slot, e entry, a *selection) {
	// PEFT's files give a saved copy the plain name.
	maySave := a.role != RoleFull && (!a.config.Exists() || a.config.Saves(e.key.Name))
	private := e.key.Part == adapter.Saved || e.key.Part == adapter.Plain && maySave
	if !private || a.config.TiesSaved() && e.key.Part != adapter.Frozen {
		s.shared = e.Tensor
	}
	if private || !s.private {
		s.replacement, s.private = e.Tensor, private
	}
}

// weightName returns the tensor that a module updates, which nn.MultiheadAttention names differently.
func (m *merged) weightName(module *module, rename *Rename) string {
	if attention := join(module.Name, "in_proj_weight"); m.byName[rename.apply(attention)] != nil {
		return attention
	}
	return join(module.Name, "weight")
}

func (m *merged) attach(module *module, rename *Rename) {
	s, bias := m.find(rename, m.weightName(module, rename)), join(module.Name, "bias")
	if s == nil || s.module != nil {
		m.match.Unexpected = append(m.match.Unexpected, module.Name)
		return
	}
	s.module = module
	if module.parts[adapter.BiasB] == nil {
		return
	}
	if s = m.find(rename, bias); s == nil {
		m.match.Unexpected = append(m.match.Unexpected, bias)
		return
	}
	s.module, s.isBias = module, true
}

func (m *merged) checkShapes(s *slot, mayBeConv1D bool) {
	misfit := func(name string, want tensor.Shape, have *tensor.Tensor) {
		m.match.Mismatched = append(m.match.Mismatched, name)
		m.misfits = append(m.misfits, fmt.Sprintf("%s is %s in the adapter and %s in the base", name, want, have.Shape()))
	}
	if r := s.replacement; r != nil && !slices.Equal(r.Shape(), s.base.Shape()) && !m.mayResize(s) {
		misfit(s.name, r.Shape(), s.base)
	}
	if s.module == nil || !s.module.product {
		return
	}
	want, have := s.module.weightShape(), s.start().Shape()
	if s.isBias {
		want = s.module.b.Shape()[:1]
	}
	asConv1D := s.module.Kind == adapter.Linear && slices.Equal(tensor.Shape{want[len(want)-1], want[0]}, have) && mayBeConv1D
	if !slices.Equal(want, have) && (s.isBias || !asConv1D) {
		misfit(s.module.Name, want, s.start())
	}
}

// weightShape returns the shape of the weight that the factors fit, a linear one as nn.Linear has it.
func (m *module) weightShape() tensor.Shape {
	if m.Kind == adapter.Embedding {
		return tensor.Shape{m.a.Shape()[1], m.b.Shape()[0]}
	}
	return slices.Concat(m.b.Shape()[:1], m.a.Shape()[1:])
}

func (m *Match) misses() int { return len(m.Unexpected) + len(m.Mismatched) }

// fitWhole refuses an adapter unless all of it matches, and then looks for a rename under which it would.
func (j *job) fitWhole(ctx context.Context, base *state, a *selection) (*merged, error) {
	m, err := fit(ctx, base, a, j.Rename)
	if err != nil {
		return nil, err
	}
	j.Report.Match = &m.match
	if m.match.misses() == 0 {
		return m, nil
	}
	names := make([]string, len(m.slots))
	for i, s := range m.slots {
		names[i] = s.name
	}
	m.match.Rename = proposeRename(names, func(rename *Rename) (int, string) {
		other, err := fit(ctx, base, a, rename)
		if err != nil {
			return 0, "" // The names match. What else is wrong shows once the rename is accepted.
		}
		return other.match.misses(), other.orphaned
	})
	return nil, m.mismatch(a)
}

// mismatch explains an incomplete match.
func (m *merged) mismatch(a *selection) error {
	p := &diag.Diagnostic{
		Code: "lora-no-match", Message: fmt.Sprintf("the adapter does not fit the base: matched %d of %d", m.match.Matched, m.match.Total),
		Fix: "Use the base that the adapter was trained on, saved with the same head and vocabulary.",
	}
	if components := a.components(); len(components) > 0 {
		p.Fix = "Give one model of the pipeline that it was trained for, as diffusers saves it: the folder " +
			human.List(components, 4) + "."
	}
	if len(m.match.Unexpected) > 0 {
		p.Message += "; the base has no " + human.List(m.match.Unexpected, 3)
	}
	if len(m.misfits) > 0 {
		p.Message += "; " + human.List(m.misfits, 2)
	}
	if m.match.Rename != nil {
		p.Fix = m.match.Rename.proposal()
		return diag.Asking(p, m.match.Rename.question())
	}
	return p
}
