// Package model reads a state dict as a model of a known family: its config, and its
// tensors as transformers names and lays them out. Convert writes that description,
// compare sees through it, and inference runs it.
package model

import (
	"context"

	"depickle/core/checkpoint"
	"depickle/core/internal/export"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/core/internal/tree"
	"depickle/internal/diag"
)

const configName = "config.json"

// Answers are what the user says of a model whose files leave it open.
type Answers struct {
	NHead int64
	// Activation is a GPT-2's, as transformers calls it.
	Activation string
	// RopeTheta, RopeFactor and NormEps are a Llama's. A factor of 1 is no scaling.
	RopeTheta, RopeFactor, NormEps float64
}

// A Model is a whole causal language model.
type Model struct {
	Family  *hf.Family
	Trainer *train.Trainer // whose layout it is in; nil if nothing says
	// Config is as config.json would hold it. It has tie_word_embeddings as Tied predicts it.
	Config tree.Node
	// Unanswered refuses a model whose Config lacks what only the user can say. It holds the questions.
	Unanswered error

	// Tensors are all but the head, in the order in which they are best read.
	Tensors []Tensor
	Prefix  string // of their names: the family's, or none
	// Head is the one that the source stores, if it does.
	Head tensor.Named
	// Tied says that the head is the embedding. Of a stored head that is a prediction, which only its bytes can confirm.
	Tied bool

	// Changes say how the tensors differ from the source's, and ConfigChanges how the settings do.
	Changes, ConfigChanges []export.Change
	// Checks read the source to prove what the headers cannot.
	Checks []func(context.Context) (export.Check, error)
}

// A Tensor is one of a model's, under the name that transformers has for it.
type Tensor struct {
	Name      string
	Source    *tensor.Tensor
	Transform tensor.Transform // nil if the source is laid out as transformers wants it
}

// Value returns the tensor in the layout of transformers.
func (t Tensor) Value() *tensor.Tensor {
	if t.Transform == nil {
		return t.Source
	}
	return t.Transform.Apply(t.Source)
}

// EmbeddingName returns the name of the tensor that a tied head repeats.
func (m *Model) EmbeddingName() string { return m.Prefix + m.Family.Embedding }

func (m *Model) change(kind export.ChangeKind, subject, text string, tensors []tensor.Named) {
	if len(tensors) > 0 {
		m.Changes = append(m.Changes, export.NewChange(kind, subject, text, tensors))
	}
}

// A Layout is a state dict whose names are those that some trainer gives a known family.
type Layout interface {
	// Kind names the family and the trainer: "GPT-2 (nanoGPT)".
	Kind() string
	// Parameters counts tied tensors once.
	Parameters() int64
	// Optional reports whether a conversion keeps the layout unless a transformers folder is asked for.
	Optional() bool
	// Model refuses what is incomplete or contradicts itself. The findings hold beside an error too.
	Model(ctx context.Context, answers Answers) (*Model, []diag.Diagnostic, error)
}

// A source is what a layout is recognised in.
type source struct {
	checkpoint *checkpoint.Checkpoint
	weights    *checkpoint.Weights
	given      tree.Node // config.json, if there is one
}

// A recogniser returns the layout that a source is in. If the source only resembles one, the finding says so.
type recogniser func(source) (Layout, *diag.Diagnostic)

var recognisers = []recogniser{recogniseGPT2, recogniseLlama}

// Recognise returns the layout of the weights, from the headers alone. If they have none
// but resemble one, doubt says what stands in the way.
func Recognise(c *checkpoint.Checkpoint, weights *checkpoint.Weights) (layout Layout, doubt *diag.Diagnostic) {
	given, _ := c.JSON(configName)
	return source{c, weights, given}.recognise()
}

func (s source) recognise() (layout Layout, doubt *diag.Diagnostic) {
	for _, recognise := range recognisers {
		if layout, doubt = recognise(s); layout != nil || doubt != nil {
			break
		}
	}
	return layout, doubt
}
