// Package resume works out what would happen if training went on from a
// checkpoint: which parts return in each mode, where the data picks up, and
// whether the counters agree. docs/training-health.md has the rules.
package resume

import (
	"context"
	"slices"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/lists"
)

// Options hold what the files cannot tell.
type Options struct {
	DatasetSize int64 `json:"dataset_size"` // samples in one epoch; 0 when unknown
}

// A Report is the plan for resuming from one checkpoint.
type Report struct {
	Summary string `json:"summary"`           // the conclusion, in a sentence or two
	Layout  string `json:"layout"`            // who wrote it: "twinkle", "Hugging Face Trainer", ...
	Adapter string `json:"adapter,omitempty"` // the adapter's name; empty for full weights

	Full            Mode `json:"full"`
	WeightsSkipData Mode `json:"weights_skip_data"`
	WeightsRestart  Mode `json:"weights_restart"`

	Parts    []Part   `json:"parts"`    // always all six, in the order of the PartName constants
	Counters []Figure `json:"counters"` // the trainer's, optimizer's and scheduler's step counts
	Agree    *bool    `json:"agree"`    // whether they fit together; nil when fewer than two are known
	Figures  []Figure `json:"figures"`  // samples, next learning rate, epoch, offset, ...
	Notes    []string `json:"notes"`    // what else to know of the trainer that wrote the files
}

// Modes returns the three modes in the order in which they are shown.
func (r *Report) Modes() []Mode { return []Mode{r.Full, r.WeightsSkipData, r.WeightsRestart} }

// NeededParts returns the parts but for those that the run never had.
func (r *Report) NeededParts() []Part {
	return lists.Where(r.Parts, func(p Part) bool { return !p.Unneeded })
}

// Best returns the mode that restores the most, which is the full one if none is possible.
func (r *Report) Best() Mode {
	modes := r.Modes()
	return modes[max(slices.IndexFunc(modes, func(m Mode) bool { return m.OK }), 0)]
}

// A Mode is one way to resume. When it is OK, a nil number is unknown.
type Mode struct {
	Title  string   `json:"title"`
	Flags  []string `json:"flags"`         // for twinkle's files, its keyword arguments
	How    string   `json:"how,omitempty"` // what to do in another trainer, where that is known
	Effect string   `json:"effect"`        // what happens, or why it cannot be done

	OK           bool       `json:"ok"`
	Undecided    bool       `json:"undecided,omitempty"` // not OK, but only because a part was not read
	Missing      []PartName `json:"missing,omitempty"`   // what stands in the way, being absent or of no use
	Restores     []PartName `json:"restores,omitempty"`
	Step         *int64     `json:"step"`
	SkipSamples  *int64     `json:"skip_samples"`
	Estimated    bool       `json:"skip_samples_estimated,omitempty"`
	Accumulation *int64     `json:"gradient_accumulation_steps,omitempty"` // a restart has none
}

// A PartName names one of the things that a trainer saves.
type PartName string

// The parts. A restart needs the first, skipping data the first two, a full resume the first three.
const (
	Weights   PartName = "weights"
	Progress  PartName = "progress"
	Optimizer PartName = "optimizer"
	Scheduler PartName = "scheduler"
	Scaler    PartName = "scaler"
	RNG       PartName = "rng"
)

// A Status says what opening a part showed.
type Status string

// The states of a part.
const (
	Present    Status = "present"
	Missing    Status = "missing"
	Unreadable Status = "unreadable"
	Diverged   Status = "diverged" // it holds NaN or Inf, or a loss scale of 0
	NotRead    Status = "not read" // something is there, in a form that depickle does not know
)

// A Part is one saved thing, as found by opening it.
type Part struct {
	Name        PartName `json:"name"`
	Status      Status   `json:"status"`
	Source      string   `json:"source,omitempty"`      // the file, and the key within it
	Detail      string   `json:"detail,omitempty"`      // what it holds, or why it is unreadable
	Consequence string   `json:"consequence,omitempty"` // of doing without it; empty when present
	Unneeded    bool     `json:"unneeded,omitempty"`    // it is missing, and as far as the files tell the run had none
}

// A Figure is a number that was read or derived.
type Figure struct {
	Key     string      `json:"key"` // stable, for programs
	Label   string      `json:"label"`
	Value   diag.Number `json:"value"`             // NaN, and so null, when unknown
	Text    string      `json:"text"`              // the value for people, or "unknown"
	Basis   string      `json:"basis"`             // where it was read, how it was derived, or why it is unknown
	Assumes []string    `json:"assumes,omitempty"` // what a derived figure takes for granted
	// Estimated marks a figure that may well be off, because the files lack something that it depends on.
	Estimated bool `json:"estimated,omitempty"`
}

// Applies reports whether a checkpoint has more to resume from than weights. It reads nothing.
func Applies(c *checkpoint.Checkpoint) bool {
	_, hasProgress := c.File(train.StateFile)
	return hasProgress || train.HasOptimizer(c) || slices.Contains(c.Roles(), checkpoint.RoleOptimizer)
}

// Plan opens each part of a checkpoint and says what each way of resuming would do.
// A part that is missing or damaged is reported; it is an error only if nothing can be read.
func Plan(ctx context.Context, c *checkpoint.Checkpoint, options Options) (*Report, []diag.Diagnostic, error) {
	if options.DatasetSize < 0 {
		return nil, nil, diag.Errorf("bad-dataset-size", "Give the number of samples in one epoch.", "the dataset size is %d", options.DatasetSize)
	}
	run, err := train.Open(ctx, c)
	if err != nil {
		return nil, nil, err
	}
	_, wasAdapter := c.File(adapter.ConfigName) // Then it is a checkpoint, even if nothing else is left of it.
	if err := c.Err(); err != nil && !run.Progress.Usable() && len(c.Parts) <= 1 && !wasAdapter {
		return nil, nil, err
	}
	p := &planner{checkpoint: c, run: run, size: options.DatasetSize, steps: train.Steps{}, report: &Report{Layout: run.Trainer.Name}}
	p.openParts(ctx)
	p.reconcile()
	p.locate()
	p.addLearningRate(ctx)
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	p.addNotes()
	p.addModes()
	return p.report, p.findings, nil
}

// A planner carries one checkpoint through the steps of Plan.
type planner struct {
	checkpoint *checkpoint.Checkpoint
	run        *train.State
	size       int64 // of the dataset; 0 when unknown

	weights               []tensor.Named
	params                []train.Param
	steps                 train.Steps
	samples, accumulation *int64
	estimated             bool // the samples are

	report   *Report
	findings []diag.Diagnostic
}

var allParts = []PartName{Weights, Progress, Optimizer, Scheduler, Scaler, RNG}

func (p *planner) part(name PartName) Part { return p.report.Parts[slices.Index(allParts, name)] }

func (p *planner) lacks(name PartName) bool { return p.part(name).Status != Present }

// broken reports whether a part is there, and a trainer that loads it stops or trains on nonsense.
func (p *planner) broken(name PartName) bool {
	return p.part(name).Status == Unreadable || p.part(name).Status == Diverged
}

func (p *planner) add(f diag.Diagnostic) { p.findings = append(p.findings, f) }
