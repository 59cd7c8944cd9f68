package export

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/internal/model"
	"depickle/core/internal/tensor"
	"depickle/core/source"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A File is one file of the output.
type File struct {
	Name string `json:"name"`
	Size int64  `json:"size"`
}

// A Plan is an output that is ready to be written. A format fills in what it has, and calls [Plan.finish].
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

	containers []*container
	items      []item
	extras     []source.File // small files, which are copied
	checks     []WrittenCheck

	mix     string        // the name of the quantization, if there is one
	proves  string        // in place of "An exact copy", for values that are made in another way
	faulty  bool          // a finding of the plan is an error
	lenient bool          // no fault stops it
	partial bool          // it is a helper's, and has only the tensors
	tie     *predictedTie // nil if the headers leave no doubt
	figures []any         // as in model.Model
}

// A container is a file of tensors: a header, and each tensor at its offset.
type container struct {
	File
	format string // its name in a report
	header []byte
	// parse reads the stored file as it would any input.
	parse func(stored source.File) ([]tensor.Named, error)
}

// An item is a parameter on its way into a container.
type item struct {
	param   model.Param
	output  *tensor.Tensor
	verify  model.Verify
	file    *container
	offset  int64
	padding int64 // zeros that follow it

	quantized *quantized // nil unless its output is blocks
}

func newItem(p model.Param, dtype tensor.DType) item {
	output, verify := p.As(dtype)
	return item{param: p, output: output, verify: verify}
}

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

// finish lists the files, and refuses tensors that cannot be read.
func (p *Plan) finish() error {
	if bad := lists.Where(p.items, func(it item) bool { return it.output.Err() != nil }); len(bad) > 0 {
		name := human.Clip(bad[0].param.Name, 200)
		if len(bad) > 1 {
			name += " (and " + human.Count(len(bad)-1, "other tensor") + ")"
		}
		return fmt.Errorf("%s cannot be written: %w", name, bad[0].output.Err())
	}
	for _, c := range p.containers {
		p.Files, p.Format = append(p.Files, c.File), c.format
	}
	for _, extra := range p.extras {
		p.Files = append(p.Files, File{Name: extra.Name, Size: extra.Size})
	}
	for _, file := range p.Files {
		p.OutputBytes += file.Size
	}
	p.Tensors = len(p.items)
	isLeftOut := func(c model.Change) bool { return c.Kind == model.LeftOut }
	p.Changes = slices.Concat(slices.DeleteFunc(slices.Clone(p.Changes), isLeftOut), lists.Where(p.Changes, isLeftOut))
	return nil
}

// IsRefused reports whether the answer to a strict job is no: the model does not fit, or has another fault.
func (p *Plan) IsRefused() bool {
	return !p.lenient && (p.faulty || !p.MayMisfit && p.Fit != nil && p.Fit.Verdict == diag.DoesNotFit)
}

// checksOf returns a model's own checks, which need nothing of the output.
func checksOf(m *model.Model) (checks []WrittenCheck) {
	for _, check := range m.Checks {
		checks = append(checks, func(ctx context.Context, _ *Written) (model.Check, error) { return check(ctx) })
	}
	return checks
}

// Outputs returns the tensors as they will be written.
func (p *Plan) Outputs() []tensor.Named {
	tensors := make([]tensor.Named, len(p.items))
	for i, it := range p.items {
		tensors[i] = tensor.Named{Name: it.param.Name, Tensor: it.output}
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
