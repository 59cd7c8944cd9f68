// Package compare tells how two checkpoints differ: in their weights, in their
// training state, and in their settings and counters.
package compare

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/hf"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/option"
)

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

var (
	labels    = [2]string{"A", "B"}
	selectors = [2]string{option.SelectA, option.SelectB}
)

// A side is one of the two checkpoints.
type side struct {
	*checkpoint.Checkpoint
	selected    string // the path of its weights, if the user gave one
	weights     *checkpoint.Weights
	config      hf.Config
	optimizers  []checkpoint.Node
	inOptimizer map[*tensor.Tensor]bool
	hasOwnMask  bool // it is a GPT-2 with another attention mask than the causal one
}

// A comparison is a report in the making.
type comparison struct {
	Report
	sides    [2]*side
	llamas   []*llama // both sides, if they are Llamas in different layouts
	pairs    []*pair
	differ   *differ
	findings []diag.Diagnostic
	scope    string // ends the summary, if a side was narrowed without the user's word
}

// Run compares two checkpoints. It reads every tensor that both hold. The findings
// point at likely causes, such as an optimizer that started afresh.
func Run(ctx context.Context, a, b *checkpoint.Checkpoint, options option.Options, pool *tensor.Pool) (*Report, []diag.Diagnostic, error) {
	c := &comparison{Report: Report{A: a.Name, B: b.Name, SeenThrough: []string{}, NotCompared: []string{}}, differ: newDiffer(ctx)}
	for i, from := range []*checkpoint.Checkpoint{a, b} {
		var err error
		if c.sides[i], err = openSide(ctx, from, []string{options.SelectA, options.SelectB}[i]); err != nil {
			err = fmt.Errorf("in %s, %w", labels[i], err)
			return nil, nil, diag.Asking(err, forSide(i, diag.Of(err).Question))
		}
		for _, f := range c.sides[i].weights.Findings {
			if f.Code == "optimizer-among-weights" { // That is a fault of an export, not of a comparison.
				continue
			}
			f.Message, f.Question = labels[i]+": "+f.Message, forSide(i, f.Question)
			c.findings = append(c.findings, f)
		}
	}
	c.unwrapSides()
	c.findSubtree(tensor.WithoutProgress(ctx))
	if c.findLlamas(ctx); c.llamas == nil && !c.bothGPT2() {
		c.findRenames(ctx)
	}
	c.readMasks(ctx)
	c.matchWeights()
	c.hideTensorsFromSettings()
	c.compareModules()
	if err := c.compareConfigs(ctx); err != nil {
		return nil, nil, err
	}
	if options.WeightsOnly {
		c.notCompared("Training state and side files, as asked.")
	} else if err := c.compareRest(ctx); err != nil {
		return nil, nil, err
	}
	if err := cmp.Or(ctx.Err(), c.differ.err); err != nil {
		return nil, nil, err
	}
	if err := readAll(ctx, pool, c.pairs); err != nil {
		return nil, nil, err
	}
	c.noteUnread()
	c.conclude()
	return &c.Report, c.findings, nil
}

// forSide turns a question about a checkpoint's weights into one about those of A or B.
func forSide(side int, q *diag.Question) *diag.Question {
	if q == nil || q.Option != option.Select {
		return q
	}
	return diag.Ask(selectors[side], q.Choices...)
}

func openSide(ctx context.Context, c *checkpoint.Checkpoint, selected string) (*side, error) {
	run, err := train.Open(ctx, c)
	if err != nil {
		return nil, err
	}
	s := &side{Checkpoint: c, selected: selected, optimizers: run.Optimizer.Nodes, inOptimizer: optimizerTensors(c, run.Optimizer.Nodes)}
	s.weights, err = c.Weights(selected)
	if code := diag.CodeOf(err); selected == "" && (code == "no-weights" || code == "no-tensors") {
		s.weights, err = &checkpoint.Weights{Other: c.Tensors()}, nil
	}
	if err == nil {
		s.config, err = c.Config()
	}
	return s, err
}

func (c *comparison) seeThrough(format string, args ...any) {
	c.SeenThrough = append(c.SeenThrough, fmt.Sprintf(format, args...))
}

func (c *comparison) notCompared(format string, args ...any) {
	c.NotCompared = append(c.NotCompared, fmt.Sprintf(format, args...))
}

// noteUnread lists what was given but cannot be reached, so that it never passes for identical.
func (c *comparison) noteUnread() {
	for i, s := range c.sides {
		for _, f := range s.Findings() {
			switch f.Code {
			case "several-checkpoints":
				c.notCompared("The other checkpoints in the folder of %s. Give their paths to compare them.", labels[i])
			case "unused-folders":
				c.notCompared("The subfolders of %s that hold no checkpoint.", labels[i])
			}
		}
	}
	if c.sides[0].isScript() || c.sides[1].isScript() {
		c.notCompared("TorchScript's code.")
	}
	var unread []string
	for _, p := range c.pairs {
		if p.status == Unread {
			unread = append(unread, fmt.Sprintf("%s (%s)", human.Clip(p.name, 150), strings.Join(p.notes, ", ")))
		}
	}
	if len(unread) > 0 {
		c.notCompared("Tensors whose values depickle does not read: %s.", human.List(unread, 8))
	}
	if len(c.differ.unread) > 0 {
		c.notCompared("The bytes of storages that belong to no tensor: %s.", human.List(c.differ.unread, 4))
	}
}

func (s *side) isScript() bool { return s.Main != nil && s.Main.Format == "TorchScript" }

// fileNames lists what the checkpoint consists of, which may be less than the folder that was given.
func (s *side) fileNames() (names []string) {
	for _, p := range s.Parts {
		names = append(names, p.Name)
	}
	for _, file := range s.Files {
		names = append(names, path.Base(file.Name))
	}
	return names
}
