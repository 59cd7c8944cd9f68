// Package compare tells how two checkpoints differ: in their weights, in their
// training state, and in their settings and counters.
package compare

import (
	"depickle/core/internal/tensor"
	"depickle/internal/diag"
)

// Options adjust a comparison. The zero value compares all that both sides hold.
type Options struct {
	// SelectA and SelectB give the tree path of each side's weights, such as
	// "ema". Empty means the weights that a conversion would take.
	SelectA string `json:"select_a,omitempty"`
	SelectB string `json:"select_b,omitempty"`
	// WeightsOnly leaves the training state unread.
	WeightsOnly bool `json:"weights_only,omitempty"`

	Pool *tensor.Pool `json:"-"`
}

// A Verdict sums up a comparison.
type Verdict string

// The verdicts.
const (
	// Identical: both hold the same tensors and settings under the same names.
	Identical Verdict = "identical"
	// SameModel: nothing differs, apart from what SeenThrough and NotCompared list.
	SameModel Verdict = "same-model"
	// StateDiffers: the model is the same, but training state or settings differ.
	StateDiffers Verdict = "state-differs"
	// Different: a weight differs, or a setting that changes what the model computes.
	Different Verdict = "different"
	// Incomplete: no difference was found in the model, but some weights, such as sparse ones, were not compared.
	Incomplete Verdict = "incomplete"
)

// Same reports whether the comparison found no difference.
func (v Verdict) Same() bool { return v == Identical || v == SameModel }

// A Report is the answer to "how does B differ from A?". Its strings may quote
// the files, so they are text and never markup.
type Report struct {
	Verdict Verdict `json:"verdict"`
	Summary string  `json:"summary"` // the verdict and its reason, in a sentence or two
	A       string  `json:"a"`       // the name of the first file or folder
	B       string  `json:"b"`

	// Groups starts with the weights. Each kind of optimizer state follows, then other tensors.
	Groups []Group `json:"groups"`
	// Settings lists the values that differ, first those that change the model, then the learning rate, what a run keeps fixed, and counters.
	Settings []Setting `json:"settings"`
	// SameSettings counts the values that were compared and are equal.
	SameSettings int `json:"same_settings"`

	SeenThrough []string `json:"seen_through"` // sentences: differences of form that leave the model as it is
	NotCompared []string `json:"not_compared"` // sentences: what the verdict does not cover
}

// A Group holds the tensors of one kind.
type Group struct {
	Kind    string `json:"kind"`    // "weights", "other", or the optimizer's own key, such as "exp_avg"
	Title   string `json:"title"`   // "Weights", "Optimizer exp_avg"
	Summary string `json:"summary"` // "2 changed, 1 only in B, 145 equal."
	Differ  int    `json:"differ"`  // how many of Tensors are neither Equal nor Unread
	// Relative is ‖B−A‖ / ‖A‖ over all tensors whose values were compared.
	Relative diag.Number `json:"relative"`
	// Tensors has every tensor: those without a counterpart or of another shape
	// first, then the changed ones from most to least changed, then the unread and the equal ones.
	Tensors []Tensor `json:"tensors"`
	// Layers has one bar of the chart for each numbered layer, in order, and a last
	// one for the tensors outside them. It is empty when no name holds a layer number.
	Layers []Layer `json:"layers"`
}

// A Status says how one tensor differs.
type Status string

// The statuses.
const (
	Equal    Status = "equal"        // bit for bit
	Changed  Status = "changed"      // same dtype and shape, other values
	Retyped  Status = "retyped"      // another dtype; the values are compared as numbers
	Reshaped Status = "reshaped"     // another shape; the values are not compared
	OnlyInA  Status = "only-in-a"    // B has no tensor of this name
	OnlyInB  Status = "only-in-b"    // A has no tensor of this name
	Unread   Status = "not-compared" // of a kind whose values depickle does not read, such as sparse
)

// A Tensor is the comparison of the tensors that go by one name.
type Tensor struct {
	Name   string `json:"name"`
	Status Status `json:"status"`
	A      *Form  `json:"a"` // nil when A lacks the tensor
	B      *Form  `json:"b"`
	// Note is what the figures do not show: "B is A transposed", "3 NaN or Inf in B, 0 in A".
	Note string `json:"note,omitempty"`

	// Differing of Elements values are unequal. Both are 0 when values were not compared.
	Differing int64 `json:"differing"`
	Elements  int64 `json:"elements"`
	// Largest is max |b−a| and Relative is ‖B−A‖ / ‖A‖, over the values that are finite
	// on both sides. They are null when unknown, as Relative is when only A is all zero.
	Largest  diag.Number `json:"largest"`
	Relative diag.Number `json:"relative"`
}

// A Form is a tensor's dtype, as safetensors spells it, and its shape.
type Form struct {
	DType string  `json:"dtype"`
	Shape []int64 `json:"shape"`
}

// A Layer sums up the tensors of one layer.
type Layer struct {
	Label    string      `json:"label"` // "0", "1", ... or "other"
	Tensors  int         `json:"tensors"`
	Differ   int         `json:"differ"`
	Largest  diag.Number `json:"largest"`
	Relative diag.Number `json:"relative"` // the height of the bar; null when unknown
}

// A Setting is a value outside the weights that differs: a hyperparameter, a
// counter, a key of a JSON file, or the content of another side file.
type Setting struct {
	Path string  `json:"path"` // "trainer_state.json: global_step"
	A    *string `json:"a"`    // spelled for reading and clipped; nil when absent
	B    *string `json:"b"`
	// Count is above 1 when a "*" in Path stands for that many values that changed alike.
	Count int `json:"count"`
	// Model marks a setting that changes what the model computes.
	Model bool `json:"model"`
}
