// Package export writes a model as files, reads them back and verifies them.
//
// A [Format] makes every refusal that the headers allow, and fills in a [Plan] that the
// user can read. [Plan.Write] publishes the files only once they are verified.
package export

import (
	"context"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/hf"
	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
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
func For(m *model.Model, o option.Options) (*Plan, []diag.Diagnostic, error) {
	if err := validate(m, o); err != nil {
		return nil, m.Findings, err
	}
	planned, p := m.Clone(), &Plan{SourceBytes: m.SourceBytes, proves: m.Result, figures: m.Figures, lenient: !o.IsStrict()}
	for _, check := range m.Checks {
		p.checks = append(p.checks, func(ctx context.Context, _ *Written) (model.Check, error) { return check(ctx) })
	}
	noteLostPrecision(planned, tensor.DType(o.DType))
	addFiles, err := formats[o.To](p, planned, o)
	if err == nil && !o.ForHelper { // A helper in a pool learns the places from its leader.
		if err = addFiles(); err == nil {
			p.listAlternatives(m, o)
		}
	}
	if err != nil {
		return nil, planned.Findings, err
	}
	p.dropsWeights = slices.ContainsFunc(planned.Findings, func(f diag.Diagnostic) bool { return f.Code == hf.DropsWeights })
	p.listChanges(planned.Changes)
	p.faulty = slices.ContainsFunc(planned.Findings, isFault)
	if m.HasSeparateHead() {
		head, _ := m.Param(m.Tie.Head)
		p.tie = &predictedTie{head: head.Value(), holds: m.TieHolds, untied: func() (*Plan, error) {
			untied, _, err := For(m.Untied(), o)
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
	copied, elements := lists.Where(m.Params, func(p model.Param) bool { return p.Compute == nil }), map[tensor.DType]int64{}
	for _, p := range copied {
		elements[p.Source.DType()] += p.Source.Elements()
	}
	mostlyNarrow := elements[tensor.F16]+elements[tensor.BF16] > elements[tensor.F32]
	var names []string
	for _, p := range copied {
		if p.Source.DType() == tensor.F32 && (mostlyNarrow || keptWide.MatchString(p.Name) || dtype == tensor.F16 && keptOutOfF16.MatchString(p.Name)) {
			names = append(names, p.Name)
		}
	}
	if len(names) > 0 {
		m.Note(diag.Warnf("lost-precision", "To keep them exact, convert without a cast and choose the dtype when loading.",
			"The model seems to keep these in float32 on purpose, and the cast rounds them too: %s.", human.List(names, 3)).By(diag.Heuristic))
	}
}

// A File is one file of the output.
type File struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
}

// A Plan is an output that is ready to be written. A format fills in what it has.
type Plan struct {
	Title       string         `json:"title"`
	Changes     []model.Change `json:"changes"`
	Tensors     int            `json:"tensors"`
	Files       []File         `json:"files"`
	Config      string         `json:"config,omitempty"` // the text of config.json
	SourceBytes int64          `json:"source_bytes"`
	OutputBytes int64          `json:"output_bytes"`
	// Snippet loads the result from the folder "OUTPUT". It holds no text from a file.
	Snippet string `json:"snippet"`
	// Format is "safetensors" or "GGUF".
	Format string `json:"format"`
	// Alternatives are what else the model could be written as. There are none unless GGUF is among them.
	Alternatives []Alternative `json:"alternatives,omitempty"`
	// Fit is nil if the output is no model. A report has it at its top.
	Fit *diag.Fit `json:"-"`
	// Headline, if set, says what a sound output is in place of "Verified". Unusable adds that it is of no use as it is.
	Headline string `json:"-"`
	Unusable bool   `json:"-"`
	// MayMisfit says that the user has asked for this output in a way that accepts one which does not fit.
	MayMisfit bool `json:"-"`

	items []item
	// read parses a stored file of tensors as it would any input.
	read   func(stored source.File) ([]tensor.Named, error)
	places places
	starts []source.File // of each of Files: the header before its tensors, or all of a small file
	checks []WrittenCheck

	mix          string        // the name of the quantization, if there is one
	proves       string        // in place of "An exact copy", for values that are made in another way
	faulty       bool          // a finding of the plan is an error
	dropsWeights bool          // its class has no place for some that the model computed with
	lenient      bool          // no fault stops it
	tie          *predictedTie // nil if the headers leave no doubt
	figures      []any         // as in model.Model
}

// places say where the items go. In a pool, those of the leader hold for all.
type places struct {
	Files   []File // that hold tensors
	File    []int  // of each item
	Offsets []int64
}

// An item is a parameter on its way into a container.
type item struct {
	param   model.Param
	output  *tensor.Tensor
	verify  model.Verify
	padding int64 // zeros that follow it

	quantized *quantized // nil unless its output is blocks
}

func newItem(p model.Param, dtype tensor.DType) item {
	output, verify := p.As(dtype)
	return item{param: p, output: output, verify: verify}
}

func (it item) named() tensor.Named { return tensor.Named{Name: it.param.Name, Tensor: it.output} }

func (it item) isComputed() bool { return it.param.Compute != nil || it.quantized != nil }

// isCast reports whether a copied tensor is written in another dtype than it has.
func (it item) isCast() bool { return !it.isComputed() && it.output.DType() != it.param.Source.DType() }

// Written is the output as it was read back.
type Written struct {
	Tensors map[string]*tensor.Tensor
	Files   map[string]source.File
}

// A WrittenCheck runs after the tensors have been verified.
type WrittenCheck func(context.Context, *Written) (model.Check, error)

// alreadyProved is the check of what verifying the tensors has shown.
func alreadyProved(check model.Check) WrittenCheck {
	return func(context.Context, *Written) (model.Check, error) { return check, nil }
}

// setItems refuses tensors that no file can hold.
func (p *Plan) setItems(items []item) error {
	named := make(map[string]bool, len(items))
	for _, it := range items {
		if named[it.param.Name] {
			err := diag.Errorf("duplicate-name", "Select a part of the file that holds only one of them.",
				"two tensors would both be named %s", human.Clip(it.param.Name, 200))
			return diag.Asking(err, diag.Ask(option.Select))
		}
		named[it.param.Name] = true
	}
	if len(items) == 0 {
		return diag.Errorf("no-tensors", "Check that this is the file you meant.", "there are no tensors to write")
	}
	if bad := lists.Where(items, func(it item) bool { return it.output.Err() != nil }); len(bad) > 0 {
		name := human.Clip(bad[0].param.Name, 200)
		if len(bad) > 1 {
			name += " (and " + human.Count(len(bad)-1, "other tensor") + ")"
		}
		return fmt.Errorf("%s cannot be written: %w", name, bad[0].output.Err())
	}
	p.items, p.Tensors = items, len(items)
	return nil
}

// addTensorFile adds a file that holds the next items, at these offsets.
func (p *Plan) addTensorFile(name string, size int64, header []byte, offsets []int64) {
	p.places.File = append(p.places.File, slices.Repeat([]int{len(p.places.Files)}, len(offsets))...)
	p.places.Files, p.places.Offsets = append(p.places.Files, File{name, size}), append(p.places.Offsets, offsets...)
	p.addFile(source.Bytes(name, header), size)
}

// addFile adds a file of a size that starts as the given one does. Those with tensors come first.
func (p *Plan) addFile(start source.File, size int64) {
	p.Files, p.starts, p.OutputBytes = append(p.Files, File{start.Name, size}), append(p.starts, start), p.OutputBytes+size
}

// listChanges puts earlier changes before the plan's own, and what is left out last.
func (p *Plan) listChanges(earlier []model.Change) {
	all := slices.Concat(earlier, p.Changes)
	isLeftOut := func(c model.Change) bool { return c.Kind == model.LeftOut }
	leftOut := lists.Where(all, isLeftOut)
	p.Changes = slices.Concat(slices.DeleteFunc(all, isLeftOut), leftOut)
}

// IsRefused reports whether the answer to a strict job is no: the model does not fit, or has another fault.
func (p *Plan) IsRefused() bool {
	return !p.lenient && (p.faulty || !p.MayMisfit && p.Fit != nil && p.Fit.Verdict == diag.DoesNotFit)
}

// Outputs returns the tensors as they will be written.
func (p *Plan) Outputs() []tensor.Named {
	tensors := make([]tensor.Named, len(p.items))
	for i, it := range p.items {
		tensors[i] = it.named()
	}
	return tensors
}

// outputFolder is how a snippet spells the folder that holds the output.
const outputFolder = `"OUTPUT`

// SnippetFor returns the lines that load the output from a folder.
func (p *Plan) SnippetFor(folder string) string {
	quoted := strings.TrimSuffix(strconv.Quote(folder), `"`)
	if p.IsGGUF() { // Its lines are for a shell.
		quoted = strings.NewReplacer("$", `\$`, "`", "\\`").Replace(quoted)
	}
	return strings.ReplaceAll(p.Snippet, outputFolder, quoted)
}
