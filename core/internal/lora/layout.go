package lora

import (
	"slices"

	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// The ways in which a layer stores its weight, as option.Layout spells them.
const (
	layoutLinear = "linear" // out × in, as torch.nn.Linear
	layoutConv1D = "conv1d" // in × out, as GPT-2's Conv1D: PEFT's fan_in_fan_out
)

func namesConv1D(s *slot) bool {
	module, _ := splitLeaf(s.Name)
	return hf.NamesConv1D(module)
}

func (am *adaptedModel) biasOf(s *slot) *slot {
	module, _ := splitLeaf(s.Name)
	return am.byName[join(module, "bias")]
}

// mayBeConv1D relies on every Conv1D having a bias.
func (am *adaptedModel) mayBeConv1D(s *slot) bool { return namesConv1D(s) || am.biasOf(s) != nil }

// evident returns the layout of a matrix that is not square, if the factors, a
// bias or the name show which side is the output.
func (am *adaptedModel) evident(s *slot) string {
	module, leaf := splitLeaf(s.Name)
	shape := s.start().Shape()
	if len(shape) != 2 || shape[0] == shape[1] || leaf != "weight" || s.module != nil && s.module.Kind != adapter.Linear {
		return ""
	}
	var outputs int64
	switch {
	case s.module != nil:
		outputs = s.module.B.Shape()[0]
	case am.biasOf(s) != nil:
		outputs = am.biasOf(s).start().Elements()
	case hf.NamesFusedAttention(module):
		outputs = slices.Max(shape)
	}
	return map[int64]string{shape[0]: layoutLinear, shape[1]: layoutConv1D}[outputs]
}

// layouts is the evidence that a model's other matrices give.
type layouts struct {
	*adaptedModel
	named, others map[string]bool // with and without the name of a Conv1D
}

func (am *adaptedModel) surveyLayouts() layouts {
	l := layouts{adaptedModel: am, named: map[string]bool{}, others: map[string]bool{}}
	for _, s := range am.slots {
		if layout := am.evident(s); layout != "" && namesConv1D(s) {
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
func (l layouts) of(s *slot, fanInFanOut bool) string {
	builtIn := l.Config.ModelType() != "" && !l.Config.HasOwnCode()
	switch {
	case l.evident(s) != "":
		return l.evident(s)
	case namesConv1D(s) && len(l.named) == 1 && l.named[layoutConv1D]:
		return layoutConv1D
	case namesConv1D(s) && len(l.named) == 1:
		return layoutLinear
	case namesConv1D(s) && len(l.named) == 2:
		return ""
	case l.biasOf(s) == nil:
		return layoutLinear
	case !l.others[layoutConv1D] && (!fanInFanOut || l.named[layoutConv1D] || builtIn && !namesConv1D(s)):
		return layoutLinear
	case !l.others[layoutLinear] && fanInFanOut:
		return layoutConv1D
	}
	return ""
}

// transposed finds the slots whose weight is stored in × out.
func (j *job) transposed(am *adaptedModel, fanInFanOut bool) (map[*slot]bool, error) {
	layouts, found := am.surveyLayouts(), map[*slot]bool{}
	for _, s := range am.slots {
		if s.module == nil || s.isBias || s.module.Kind == adapter.Conv || s.experts != nil {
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
				"%s is square, and the files do not show whether it is an nn.Linear or a Conv1D, which stores its weight transposed", human.Clip(s.Name, 200))
			return nil, diag.Asking(err, diag.Ask(option.Layout, layoutLinear, layoutConv1D))
		}
		found[s] = layout == layoutConv1D
	}
	return found, nil
}
