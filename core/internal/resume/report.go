// Package resume works out what would happen if training went on from a
// checkpoint: which parts return in each mode, where the data picks up, and
// whether the counters agree. docs/training-health.md has the rules.
package resume

import "depickle/internal/diag"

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
	Notes    []string `json:"notes"`    // how to resume with the trainer that wrote the files
}

// Modes returns the three modes in the order in which they are shown.
func (r *Report) Modes() []Mode { return []Mode{r.Full, r.WeightsSkipData, r.WeightsRestart} }

// A Mode is one way to resume. When it is OK, a nil number is unknown.
type Mode struct {
	Title  string   `json:"title"`
	Flags  []string `json:"flags"`  // twinkle's, one Python keyword argument each
	Effect string   `json:"effect"` // what happens, or why it cannot be done

	OK           bool       `json:"ok"`
	Undecided    bool       `json:"undecided,omitempty"` // not OK, but only because a part was not read
	Missing      []PartName `json:"missing,omitempty"`   // needed, and not present
	Restores     []PartName `json:"restores,omitempty"`
	Step         *int64     `json:"step"`
	SkipSamples  *int64     `json:"skip_samples"`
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
	NotRead    Status = "not read" // something is there, in a form that depickle does not know
)

// A Part is one saved thing, as found by opening it.
type Part struct {
	Name        PartName `json:"name"`
	Status      Status   `json:"status"`
	Source      string   `json:"source,omitempty"`      // the file, and the key within it
	Detail      string   `json:"detail,omitempty"`      // what it holds, or why it is unreadable
	Consequence string   `json:"consequence,omitempty"` // of doing without it; empty when present
}

// A Figure is a number that was read or derived.
type Figure struct {
	Key     string      `json:"key"` // stable, for programs
	Label   string      `json:"label"`
	Value   diag.Number `json:"value"`             // NaN, and so null, when unknown
	Text    string      `json:"text"`              // the value for people, or "unknown"
	Basis   string      `json:"basis"`             // where it was read, how it was derived, or why it is unknown
	Assumes []string    `json:"assumes,omitempty"` // what a derived figure takes for granted
}
