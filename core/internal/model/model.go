// Package model gives the one answer to "what is this model?". [Resolve] makes a [Model] of a checkpoint,
// merging and averaging make one of others, and writing, running and comparing work on that.
package model

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/tokenizer"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

// A Model is named tensors with all that is known of them. It need not be of an architecture that anything here knows.
// A function that changes one works on a [Model.Clone].
type Model struct {
	// Title says what it has become: "A Hugging Face GPT-2 model". It is empty for weights as they were stored.
	Title string
	// Result says what faithful values are, where that is neither a copy nor a merge: "A correct average".
	Result string
	Config hf.Config
	// Params are in the order in which they are best read.
	Params []Param
	// Tie is nil unless the head is the embedding.
	Tie      *Tie
	Metadata map[string]string // for the header of a safetensors file

	// Sources hold the tokenizer and the other files. An earlier one wins, and the last is the base.
	Sources     []*checkpoint.Checkpoint
	SourceBytes int64
	// Weights are where in the base the parameters were found.
	Weights *checkpoint.Weights

	// Converted says that Config was made here, for names that are a trainer's.
	Converted bool
	// Unresolved says why weights that resemble a known model are left as they were stored.
	Unresolved error

	// Changes say how it differs from its sources.
	Changes []Change
	// Findings of the severity Error are faults, for which a strict job writes nothing.
	Findings []diag.Diagnostic
	// Checks prove what the headers cannot. They run once the parameters have been verified.
	Checks []func(context.Context) (Check, error)
	// Figures point to what verifying a parameter measures for a check, so that another worker can pass it on.
	// Each is of a fixed size, and zero until then.
	Figures []any

	derived bool          // nothing but the tensors counted its layers
	misfit  *hf.FitResult // known from other evidence than Config
	lost    []string      // weights that a salvage goes without
}

// MergedKey lists, in the metadata of a merged model, the fingerprint of each adapter that went into it.
const MergedKey = "merged_adapters"

// Clone returns a copy whose lists can be changed.
func (m *Model) Clone() *Model {
	clone := *m
	clone.Params, clone.Sources = slices.Clone(m.Params), slices.Clone(m.Sources)
	clone.Changes, clone.Findings, clone.Checks = slices.Clone(m.Changes), slices.Clone(m.Findings), slices.Clone(m.Checks)
	clone.Figures = slices.Clone(m.Figures)
	return &clone
}

// Base returns the checkpoint that holds the model itself, without any adapter.
func (m *Model) Base() *checkpoint.Checkpoint { return m.Sources[len(m.Sources)-1] }

// Param returns the parameter of that name.
func (m *Model) Param(name string) (Param, bool) {
	if i := slices.IndexFunc(m.Params, func(p Param) bool { return p.Name == name }); i >= 0 {
		return m.Params[i], true
	}
	return Param{}, false
}

// Tensors returns the values of the parameters. It reads nothing.
func (m *Model) Tensors() []tensor.Named {
	tensors := make([]tensor.Named, len(m.Params))
	for i, p := range m.Params {
		tensors[i] = p.Named()
	}
	return tensors
}

// IsQuantized reports whether its floats are scales or packed bits, which may be neither cast nor added to.
func (m *Model) IsQuantized() bool { return hf.IsQuantized(m.Config.Node, m.Tensors()) }

// Fit says whether the model is whole.
func (m *Model) Fit() *hf.FitResult { return m.FitOf(m.Config, m.Tensors()) }

// FitOf judges what was made of the model, by its names and shapes and by what the sources have shown.
func (m *Model) FitOf(config hf.Config, tensors []tensor.Named) *hf.FitResult {
	if m.misfit != nil {
		return m.misfit
	}
	fit := hf.CheckFit(config.Node, tensors)
	switch {
	case len(m.lost) > 0 && !fit.IsWhole(): // A tied head can be lost without harm.
		return hf.CutShort(config.Node, m.lost)
	case m.derived && fit.IsWhole():
		fit.Derived = true
		fit.Summary = "It loads as " + fit.Class + ". Its config was derived from the tensors, so nothing shows whether a last layer is missing."
	}
	return fit
}

// TokenizerHints are what the model says about its tokenizer. The choice is the user's.
func (m *Model) TokenizerHints(choice string) tokenizer.Hints {
	return tokenizer.Hints{
		Rows: m.Config.VocabSize(), GPT2: m.Config.ModelType() == gpt2Type, Choice: choice, Config: m.Config.Node, Converted: m.Converted,
	}
}

// Change adds a line to the plan, if it concerns any tensor.
func (m *Model) Change(kind ChangeKind, subject, text string, tensors []tensor.Named) {
	if len(tensors) > 0 {
		m.Changes = append(m.Changes, NewChange(kind, subject, text, tensors))
	}
}

// Describe adds a line to the plan that is about no tensor.
func (m *Model) Describe(kind ChangeKind, subject, text string) {
	m.Changes = append(m.Changes, Change{Kind: kind, Subject: subject, Text: text})
}

// LeaveOut removes the parameters of these names, and says so in the plan.
func (m *Model) LeaveOut(names []string, subject, text string) {
	isLeftOut := map[string]bool{}
	for _, name := range names {
		isLeftOut[name] = true
	}
	m.Change(LeftOut, subject, text, lists.Where(m.Tensors(), func(t tensor.Named) bool { return isLeftOut[t.Name] }))
	m.Params = slices.DeleteFunc(m.Params, func(p Param) bool { return isLeftOut[p.Name] })
}

// Note adds the findings that the model does not have yet. Resolving and writing both judge its fit.
func (m *Model) Note(findings ...diag.Diagnostic) {
	for _, f := range findings {
		if !slices.Contains(m.Findings, f) {
			m.Findings = append(m.Findings, f)
		}
	}
}

// A Param is one lazy tensor of a model.
type Param struct {
	Name   string
	Source *tensor.Tensor
	// Compute, if set, takes the place of Source. It rounds its result once, to the dtype or with "" to its own, and reads nothing.
	Compute func(tensor.DType) (*tensor.Tensor, Verify)
	// Transform, if set, rearranges the values.
	Transform tensor.Transform
	// Update is what Compute adds, kept apart so that running shares the base and rounds nothing.
	Update *adapter.Update
}

// Verify holds a tensor that was read back against what it was made from, by other code than made it.
type Verify func(ctx context.Context, stored *tensor.Tensor) error

// ErrDiffers is how a [Verify] fails.
var ErrDiffers = errors.New("what was written differs from the source")

// Params returns tensors as parameters that are copied.
func Params(tensors []tensor.Named) []Param {
	params := make([]Param, len(tensors))
	for i, t := range tensors {
		params[i] = Param{Name: t.Name, Source: t.Tensor}
	}
	return params
}

// IsCopy reports whether the parameter is its source as it is.
func (p Param) IsCopy() bool { return p.Compute == nil && p.Transform == nil }

// Value returns the parameter in its own dtype.
func (p Param) Value() *tensor.Tensor {
	if p.IsCopy() {
		return p.Source
	}
	values, _ := p.As("")
	return values
}

// Named returns the value under its name.
func (p Param) Named() tensor.Named { return tensor.Named{Name: p.Name, Tensor: p.Value()} }

// As returns the parameter with its floats rounded to a dtype, or with "" as it is, and the check of a copy of that.
func (p Param) As(dtype tensor.DType) (*tensor.Tensor, Verify) {
	values, verify := p.untransformed(dtype)
	if p.Transform == nil {
		return values, verify
	}
	// A transform only moves elements, so it may come after the rounding.
	return p.Transform.Apply(values), func(ctx context.Context, stored *tensor.Tensor) error {
		if p.Compute != nil {
			if err := verify(tensor.WithoutProgress(ctx), values); err != nil {
				return err
			}
		}
		return differsUnless(p.Transform.Check(ctx, stored, values))
	}
}

func (p Param) untransformed(dtype tensor.DType) (*tensor.Tensor, Verify) {
	if p.Compute != nil {
		return p.Compute(dtype)
	}
	values := p.Source
	if dtype != "" && values.DType().IsFloat() {
		values = values.Cast(dtype)
	}
	return values, func(ctx context.Context, stored *tensor.Tensor) error {
		return differsUnless(stored.Equal(ctx, values))
	}
}

// Proofs lists the independent checks that a verified copy in this dtype has passed.
func (p Param) Proofs(dtype tensor.DType) tensor.Proofs {
	values, _ := p.untransformed(dtype)
	return values.Proofs() | tensor.ProofsOf(p.Transform)
}

func differsUnless(equal bool, err error) error {
	if !equal {
		return cmp.Or(err, ErrDiffers)
	}
	return err
}

// Then returns the parameter with one more transform, if that is not nil.
func (p Param) Then(next tensor.Transform) Param {
	if p.Transform != nil && next != nil {
		next = tensor.Chain{p.Transform, next}
	}
	if next != nil {
		p.Transform = next
	}
	return p
}

// A Check is one thing that verification proved, and is not listed without a title. One that fails is an error.
type Check struct {
	Title    string            `json:"title"`
	Detail   string            `json:"detail"`
	Findings []diag.Diagnostic `json:"-"` // what it noticed on the way
}

// A ChangeKind sorts the differences between source and output.
type ChangeKind string

// The kinds of change.
const (
	Kept       ChangeKind = "kept"
	Renamed    ChangeKind = "renamed"
	Transposed ChangeKind = "transposed"
	Changed    ChangeKind = "changed"
	Added      ChangeKind = "added"
	LeftOut    ChangeKind = "left-out"
)

// A Change is one line of a plan.
type Change struct {
	Kind    ChangeKind `json:"kind"`
	Subject string     `json:"subject"` // a few words: "optimizer state"
	Text    string     `json:"text"`    // a sentence
	Count   int        `json:"count"`
	Bytes   int64      `json:"bytes"`           // of the tensors concerned
	Names   []string   `json:"names,omitempty"` // the first few
}

// NewChange returns a change that concerns the given tensors.
func NewChange(kind ChangeKind, subject, text string, tensors []tensor.Named) Change {
	const shown = 50
	change := Change{Kind: kind, Subject: subject, Text: text, Count: len(tensors)}
	for _, t := range tensors {
		if change.Bytes += t.Size(); len(change.Names) < shown {
			change.Names = append(change.Names, human.Clip(t.Name, 300))
		}
	}
	return change
}
