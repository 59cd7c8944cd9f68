package lora

import (
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

func namesConv1D(s *slot) bool {
	module, _ := splitLeaf(s.name)
	return hf.NamesConv1D(module)
}

func (m *merged) biasOf(s *slot) *slot {
	module, _ := splitLeaf(s.name)
	return m.byName[join(module, "bias")]
}

// mayBeConv1D relies on every Conv1D having a bias.
func (m *merged) mayBeConv1D(s *slot) bool { return namesConv1D(s) || m.biasOf(s) != nil }

// evident returns the layout of a matrix that is not square, if the factors, a
// bias or the name show which side is the output.
func (m *merged) evident(s *slot) Layout {
	module, leaf := splitLeaf(s.name)
	shape := s.start().Shape()
	if len(shape) != 2 || shape[0] == shape[1] || leaf != "weight" || s.module != nil && s.module.Kind != adapter.Linear {
		return ""
	}
	var outputs int64
	switch {
	case s.module != nil:
		outputs = s.module.b.Shape()[0]
	case m.biasOf(s) != nil:
		outputs = m.biasOf(s).start().Elements()
	case hf.NamesFusedAttention(module):
		outputs = slices.Max(shape)
	}
	return map[int64]Layout{shape[0]: LayoutLinear, shape[1]: LayoutConv1D}[outputs]
}

// layouts is the evidence that a model's other matrices give.
type layouts struct {
	*merged
	named, others map[Layout]bool // with and without the name of a Conv1D
}

func (m *merged) surveyLayouts() layouts {
	l := layouts{merged: m, named: map[Layout]bool{}, others: map[Layout]bool{}}
	for _, s := range m.slots {
		if layout := m.evident(s); layout != "" && namesConv1D(s) {
			l.named[layout] = true
		} else if layout != "" {
			l.others[layout] = true
		}
	}
	return l
}

// of returns the layout of a linear layer's weight, or "" if that is in doubt.
//
// PEFT goes by the layer's class and overrides fan_in_fan_out. The class is in no
// file, so for a square weight it is inferred, and the option is only a last witness.
func (l layouts) of(s *slot, fanInFanOut bool) Layout {
	builtIn := l.config.Get("model_type").IsSet() && !l.config.Get("auto_map").IsSet()
	switch {
	case l.evident(s) != "":
		return l.evident(s)
	case namesConv1D(s) && len(l.named) == 1 && l.named[LayoutConv1D]:
		return LayoutConv1D
	case namesConv1D(s) && len(l.named) == 1:
		return LayoutLinear
	case namesConv1D(s) && len(l.named) == 2:
		return ""
	case l.biasOf(s) == nil:
		return LayoutLinear
	case !l.others[LayoutConv1D] && (!fanInFanOut || l.named[LayoutConv1D] || builtIn && !namesConv1D(s)):
		return LayoutLinear
	case !l.others[LayoutLinear] && fanInFanOut:
		return LayoutConv1D
	}
	return ""
}

// transposed finds the slots whose weight is stored in × out.
func (j *job) transposed(m *merged, fanInFanOut bool) (map[*slot]bool, error) {
	layouts, found := m.surveyLayouts(), map[*slot]bool{}
	for _, s := range m.slots {
		if s.module == nil || s.isBias || s.module.Kind == adapter.Conv {
			continue
		}
		if s.module.Kind == adapter.Embedding {
			found[s] = true
			continue
		}
		layout := layouts.of(s, fanInFanOut)
		if shape := s.start().Shape(); j.Layout != "" && shape[0] == shape[1] {
			layout = j.Layout
		}
		if layout == "" {
			j.Report.NeedsLayout = true
			err := diag.Errorf("lora-layout", "Say which the square layers are (--layout linear or --layout conv1d).",
				"%s is square, and the files do not show whether it is an nn.Linear or a Conv1D, which stores its weight transposed", human.Clip(s.name, 200))
			return nil, diag.Asking(err, diag.Ask(option.Layout, string(LayoutLinear), string(LayoutConv1D)))
		}
		found[s] = layout == LayoutConv1D
	}
	return found, nil
}
