// Package export writes a model as files, reads them back and verifies them.
//
// A [Format] makes every refusal that the headers allow, and returns a [Plan] that the
// user can read. [Plan.Write] publishes the files only once they are verified.
package export

import (
	"context"
	"regexp"
	"slices"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

// A Format plans a model's files in two steps. The call itself gives the plan its tensors, and addFiles gives
// those their places and adds all else. Both add their findings and changes to the model, which is their own copy.
type Format func(p *Plan, m *model.Model, o option.Options) (addFiles func() error, err error)

// formats is keyed by the value of option.To.
var formats = map[string]Format{
	"":                    planFolder,
	option.ToTransformers: planTransformers,
	option.ToGGUF:         planGGUF,
}

// For plans to write a model as the options say. The findings, the model's among them, hold beside an error too.
func For(_ context.Context, m *model.Model, o option.Options) (*Plan, []diag.Diagnostic, error) {
	if err := validate(m, o); err != nil {
		return nil, m.Findings, err
	}
	planned, p := m.Clone(), &Plan{SourceBytes: m.SourceBytes, proves: m.Result, figures: m.Figures, lenient: !o.IsStrict()}
	for _, check := range m.Checks {
		p.checks = append(p.checks, func(ctx context.Context, _ *Written) (model.Check, error) { return check(ctx) })
	}
	noteLostPrecision(planned, tensor.DType(o.DType))
	addFiles, err := formats[o.To](p, planned, o)
	if err == nil && !o.ForHelper { // A helper learns the places from its leader.
		err = addFiles()
		p.listAlternatives(m, o)
	}
	if err != nil {
		return nil, planned.Findings, err
	}
	// Without weights that it computed with it is another model. Only the default output, which keeps them, is of some use then.
	dropped := slices.IndexFunc(planned.Findings, func(f diag.Diagnostic) bool { return f.Code == hf.DropsWeights })
	if p.dropsWeights = dropped >= 0; p.dropsWeights && o.To != "" {
		planned.Findings[dropped].Severity = diag.Error
	}
	p.listChanges(planned.Changes)
	p.faulty = slices.ContainsFunc(planned.Findings, isFault)
	if m.HasSeparateHead() {
		head, _ := m.Param(m.Tie.Head)
		p.tie = &predictedTie{head: head.Value(), holds: m.TieHolds, untied: func(ctx context.Context) (*Plan, error) {
			untied, _, err := For(ctx, m.Untied(), o)
			if err == nil {
				untied.Headline, untied.Unusable = p.Headline, p.Unusable
			}
			return untied, err
		}}
	}
	return p, planned.Findings, nil
}

func isFault(f diag.Diagnostic) bool { return f.Severity == diag.Error }

func validate(m *model.Model, o option.Options) error {
	switch {
	case formats[o.To] == nil:
		err := diag.Errorf("bad-option", "Choose transformers or gguf, or leave the option out.", "%q is nothing to convert to", o.To)
		return diag.Asking(err, diag.Ask(option.To, option.ToTransformers, option.ToGGUF))
	case o.To != "" && o.Plain:
		err := diag.Errorf("bad-option", "Choose one of the two.", "an output for %s cannot also keep the names and layout", o.To)
		return diag.Asking(err, diag.Ask(option.To, o.To), diag.Ask(option.Plain))
	case o.Quantize != "" && o.To != option.ToGGUF:
		err := diag.Errorf("bad-option", "Ask for one (--to gguf).", "only a GGUF file is quantized")
		return diag.Asking(err, diag.Ask(option.To, option.ToGGUF))
	case o.DType != "" && m.IsQuantized(): // Its floats are scales, or packed bits that only pose as floats.
		return diag.Errorf("quantized-cast", "Keep the dtypes as they are, or cast the unquantized model.",
			"this model is quantized, and a cast would change its scales without dequantizing it")
	}
	return nil
}

// keptWide and keptOutOfF16 are tensors that transformers loads as float32 when the rest of the model is narrower.
var (
	keptWide     = regexp.MustCompile(`\.(e_score_correction_bias|moe_statics)$`)
	keptOutOfF16 = regexp.MustCompile(`\.DenseReluDense\.wo\.weight$`)
)

// noteLostPrecision warns when a cast rounds what the model keeps in float32 on purpose.
func noteLostPrecision(m *model.Model, dtype tensor.DType) {
	if dtype.Bits() != 16 {
		return
	}
	var copied []tensor.Named
	elements := map[tensor.DType]int64{}
	for _, p := range m.Params {
		if p.Compute == nil {
			copied = append(copied, tensor.Named{Name: p.Name, Tensor: p.Source})
			elements[p.Source.DType()] += p.Source.Elements()
		}
	}
	mostlyNarrow := elements[tensor.F16]+elements[tensor.BF16] > elements[tensor.F32]
	var names []string
	for _, t := range copied {
		if t.DType() == tensor.F32 && (mostlyNarrow || keptWide.MatchString(t.Name) || dtype == tensor.F16 && keptOutOfF16.MatchString(t.Name)) {
			names = append(names, t.Name)
		}
	}
	if len(names) > 0 {
		m.Note(diag.Warnf("lost-precision", "To keep them exact, convert without a cast and choose the dtype when loading.",
			"The model seems to keep these in float32 on purpose, and the cast rounds them too: %s.", human.List(names, 3)).By(diag.Heuristic))
	}
}
