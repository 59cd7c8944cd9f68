// Package ghost judges a training run by its weights and its optimizer state. Beside its own
// verdict it gives that of dlm-sway's gradient_ghost rule unchanged. docs/training-health.md has the rules.
package ghost

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
	"depickle/internal/option"
)

// Thresholds are the three of sway's rule.
type Thresholds struct {
	MinSteps      int64   `json:"min_steps"`      // fewer steps fail
	LayerRatio    float64 `json:"layer_ratio"`    // a layer above this multiple of the lowest is flagged
	LayerFraction float64 `json:"layer_fraction"` // a larger share of flagged layers fails
}

// ThresholdsOf returns those that the user has set, and otherwise sway's own.
func ThresholdsOf(o option.Options) Thresholds {
	return Thresholds{*cmp.Or(o.MinSteps, new(int64(50))), *cmp.Or(o.LayerRatio, new(2.0)), *cmp.Or(o.LayerFraction, new(0.3))}
}

func (o Thresholds) check() error {
	refuse := func(name, fix, format string, value any) error {
		return diag.Asking(diag.Errorf("bad-threshold", fix, format, value), diag.Ask(name))
	}
	switch {
	case o.MinSteps < 0:
		return refuse(option.MinSteps, "Give 0 or more; the default is 50.", "the minimum number of steps is %d", o.MinSteps)
	case !(o.LayerRatio >= 1) || math.IsInf(o.LayerRatio, 0):
		return refuse(option.LayerRatio, "Give a number of at least 1; the default is 2.", "the layer ratio is %g", o.LayerRatio)
	case !(o.LayerFraction >= 0 && o.LayerFraction <= 1):
		return refuse(option.LayerFraction, "Give a number from 0 to 1; the default is 0.3.", "the layer fraction is %g", o.LayerFraction)
	}
	return nil
}

// A Verdict sums up a run's health.
type Verdict string

// The verdicts. Skip means that there is nothing to judge, Error that the state is malformed.
const (
	Pass  Verdict = "PASS"
	Warn  Verdict = "WARN"
	Fail  Verdict = "FAIL"
	Skip  Verdict = "SKIP"
	Error Verdict = "ERROR"
)

// A Report says how healthy a run is.
type Report struct {
	Summary   string `json:"summary"`             // our own conclusion, in a sentence or two
	Source    string `json:"source,omitempty"`    // the file that holds the state
	Layout    string `json:"layout,omitempty"`    // who wrote it: "dlm", "Hugging Face Trainer", ...
	Optimizer string `json:"optimizer,omitempty"` // "Adam", "SGD", "8-bit", ...

	Judgement
	// Fault is what proves that the run went wrong, such as "NaN or Inf in the weights". It is empty if nothing does.
	Fault string `json:"fault,omitempty"`

	Sway          Judgement  `json:"sway"` // by sway's rule alone, which the next three belong to
	Thresholds    Thresholds `json:"thresholds"`
	FlaggedLayers []int      `json:"flagged_layers"`
	Evidence      Evidence   `json:"evidence"`

	Snapshot
	Best     *Best   `json:"best,omitempty"` // nil when the run recorded no evaluation
	Naming   Naming  `json:"naming,omitempty"`
	PerParam []Param `json:"per_param"`

	// Each of these is nil when the files do not allow it.
	Bars    *Bars    `json:"bars,omitempty"`
	HeatMap *HeatMap `json:"heat_map,omitempty"`
	History *History `json:"history,omitempty"`
}

// A Judgement is a verdict with its grounds.
type Judgement struct {
	Verdict Verdict  `json:"verdict"`
	Score   *float64 `json:"score"` // nil for Skip and Error
	Reason  string   `json:"reason"`
}

func judgement(verdict Verdict, score float64, format string, args ...any) Judgement {
	return Judgement{verdict, &score, fmt.Sprintf(format, args...)}
}

// A Snapshot holds what the trainer recorded. As in sway, a number that it left
// out is 0; Absent lists the keys of those, so that they can be shown as unknown.
type Snapshot struct {
	GlobalStep        int64              `json:"global_step"`
	Epoch             diag.Number        `json:"epoch"`
	BestValLoss       diag.Number        `json:"best_val_loss"`
	Absent            []string           `json:"absent,omitempty"`
	PinnedVersions    map[string]*string `json:"pinned_versions"`
	BaseModelRevision *string            `json:"base_model_revision"`
	DLMManifestHash   *string            `json:"dlm_manifest_hash"`
	UseQLoRA          bool               `json:"use_qlora"`
}

// Best is the best result of an evaluation so far, under whatever key the trainer keeps it.
type Best struct {
	Metric string      `json:"metric"` // "validation loss", the trainer's name for another, or "metric"
	Value  diag.Number `json:"value"`
}

// Evidence is what sway's rule saw. Layers is 0 when it could not map them.
type Evidence struct {
	Layers          int     `json:"num_layers"`
	ParamsPerLayer  int     `json:"params_per_layer"`
	FlaggedFraction float64 `json:"flagged_fraction"`
	WorstLayers     []Layer `json:"worst_layers"`  // at most three, highest first
	NonFinite       int     `json:"num_nonfinite"` // parameters whose exp_avg_sq mean is NaN or Inf
}

// A Layer is the mean of the finite exp_avg_sq means of one layer's parameters.
type Layer struct {
	Layer   int         `json:"layer"`
	Mean    diag.Number `json:"mean"`  // NaN when none is finite
	Ratio   diag.Number `json:"ratio"` // to the lowest layer; NaN when that is not above 0
	Flagged bool        `json:"flagged"`
}

// Naming says where the names of the parameters come from.
type Naming string

// The sources of names.
const (
	Recorded Naming = "recorded" // param_names, or state keyed by name
	Inferred Naming = "inferred" // matched to the weights by order and shape
	Unnamed  Naming = "none"
)

// A Param is the state of one parameter. As in sway, a statistic is 0 when what it is
// taken from is absent; Absent lists those of "step", "exp_avg" and "exp_avg_sq".
type Param struct {
	ID           int64       `json:"param_id"`
	Name         string      `json:"name,omitempty"`
	Step         int64       `json:"step"`
	ExpAvgNorm   diag.Number `json:"exp_avg_norm"`
	ExpAvgSqMean diag.Number `json:"exp_avg_sq_mean"`
	Numel        int64       `json:"numel"`
	Fault        string      `json:"fault,omitempty"` // "nan", "inf" or "zero"
	Absent       []string    `json:"absent,omitempty"`
}

// Bars is the picture of each layer's second moment. It follows the parameters'
// names where they are known, so it may flag other layers than sway's rule does.
type Bars struct {
	Caption   string      `json:"caption"`
	Layers    []Layer     `json:"layers"`    // in order
	Threshold diag.Number `json:"threshold"` // in the unit of Layer.Mean; NaN when there is none
}

// A HeatMap holds the mean exp_avg_sq of each module in each layer. The values
// span orders of magnitude, so they want a logarithmic scale.
type HeatMap struct {
	Caption string   `json:"caption"`
	Layers  []int    `json:"layers"`
	Modules []string `json:"modules"`
	Cells   []Cell   `json:"cells"` // a layer that lacks a module has no cell for it
}

// A Cell is one module of one layer.
type Cell struct {
	Row    int         `json:"row"`    // an index into Layers
	Column int         `json:"column"` // an index into Modules
	Value  diag.Number `json:"value"`
	Fault  string      `json:"fault,omitempty"` // as in Param
}

// History holds the curves of trainer_state.json. Any of them may be empty.
type History struct {
	Loss         []Point `json:"loss"`
	EvalLoss     []Point `json:"eval_loss"`
	LearningRate []Point `json:"learning_rate"`
	// EvalSets are the losses of evaluation sets that have names, such as eval_wiki_loss.
	EvalSets []EvalSet `json:"eval_sets,omitempty"`
}

// An EvalSet is the curve of one named evaluation set.
type EvalSet struct {
	Name string  `json:"name"`
	Loss []Point `json:"loss"`
}

// A Point is one logged value. It is NaN where the run logged NaN or Inf. In a curve of
// over 1,000 values, each point but the first and the last is the mean of several.
type Point struct {
	Step  int64       `json:"step"`
	Value diag.Number `json:"value"`
	Range *Range      `json:"range,omitempty"` // of those several
}

// A Range spans the finite ones among some logged values.
type Range struct {
	Count int         `json:"count"`
	Low   diag.Number `json:"low"`
	High  diag.Number `json:"high"`
}

// Judge reads the optimizer state and the weights once and reports on it. When the state is
// unreadable or malformed, it returns a report with the verdict [Error] as well as the error.
func Judge(ctx context.Context, c *checkpoint.Checkpoint, thresholds Thresholds) (*Report, []diag.Diagnostic, error) {
	if err := thresholds.check(); err != nil {
		return nil, nil, err
	}
	j := &judge{
		checkpoint: c,
		report:     &Report{Thresholds: thresholds, FlaggedLayers: []int{}, PerParam: []Param{}, Evidence: Evidence{WorstLayers: []Layer{}}},
	}
	err := j.read(ctx)
	switch r := j.report; {
	case ctx.Err() != nil:
		return nil, nil, ctx.Err()
	case err != nil:
		r.Sway = Judgement{Verdict: Error, Reason: err.Error()}
		r.Judgement, r.Summary = r.Sway, "The training state cannot be read, so nothing was judged."
		return r, nil, err
	case j.run.Optimizer.Usable():
		j.assess()
	default:
		j.skip()
	}
	j.drawHistory(ctx)
	j.checkWeights(ctx)
	j.conclude()
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	return j.report, j.findings, nil
}

// A judge carries one checkpoint through the steps of Judge.
type judge struct {
	checkpoint *checkpoint.Checkpoint
	run        *train.State
	params     []*param // all that the optimizer lists, with or without state
	rows       []*param // those whose state is a dict, as in Report.PerParam
	report     *Report
	findings   []diag.Diagnostic

	faults      []string // what proves that the run went wrong
	doubts      []string // sentences about what keeps it from passing
	weightsRead bool
}

func (j *judge) note(f diag.Diagnostic) {
	j.findings = append(j.findings, f.At(cmp.Or(f.Path, j.report.Source)))
}

func (j *judge) skip() {
	r := j.report
	r.Sway = Judgement{Verdict: Skip, Reason: "There is no training state."}
	r.Summary = "There is no optimizer state here, so the run was not judged. Add training_state.pt or optimizer.pt, or give the checkpoint that holds it."
	if j.run.Optimizer.NotRead != "" {
		r.Sway.Reason, r.Summary = "The training state was not read.", "The optimizer state is in a form that was not read, so the run was not judged."
	}
	r.Judgement = r.Sway
}

func (j *judge) assess() {
	owners, whyNot := swayLayers(j.checkpoint, len(j.rows))
	j.applyRule(owners)
	j.checkMoments()
	j.checkCoverage()
	j.checkSteps()
	j.checkLayers(owners, whyNot)
	j.drawBars(owners)
	j.drawHeatMap()
	for _, p := range j.rows {
		j.report.PerParam = append(j.report.PerParam, p.row())
	}
}

// applyRule starts our verdict from sway's. That rule was made for dlm's files, so of others it may not fail
// a step that is not recorded, an optimizer that keeps no state, or uneven layers.
func (j *judge) applyRule(owners []int) {
	r := j.report
	r.Sway = r.applySway(j.rows, owners, r.Thresholds.MinSteps)
	r.Judgement = r.Sway
	if j.run.Trainer == train.DLM {
		return
	}
	hasStep := !slices.Contains(r.Absent, "global_step")
	if !hasStep {
		r.Judgement = new(*r).applySway(j.rows, owners, 0) // The evidence stays that of sway's verdict.
	}
	switch {
	case hasStep && r.GlobalStep < r.Thresholds.MinSteps:
	case len(j.rows) == 0 && r.Optimizer == "SGD":
		r.Judgement = judgement(Pass, 0.9, "SGD without momentum keeps no state.")
	case r.Verdict == Fail && *r.Score > 0:
		r.Judgement = judgement(Warn, 0.7, "%s", r.Reason)
	}
}

// conclude lets what was proved overrule the rule of thumb.
func (j *judge) conclude() {
	switch r := j.report; {
	case len(j.faults) > 0:
		r.Fault = strings.Join(j.faults, "; ")
		r.Judgement = judgement(Fail, 0, "The checkpoint has %s.", r.Fault)
		r.Summary = "This run went wrong: it has " + r.Fault + ". Go back to an earlier checkpoint."
	case r.Verdict == Skip:
	case r.Verdict == Fail && *r.Score == 0:
		r.Summary = r.Reason + " " + j.sound()
	case len(j.doubts) > 0:
		r.Summary = j.sound()
		r.MarkWarned(strings.Join(j.doubts, " "))
	case r.Verdict == Pass:
		r.Summary = "Nothing went wrong in this run, as far as its files show. " + j.sound()
	default:
		r.Summary = j.sound() + " Some layers get far larger gradients than others, as they do in most runs."
	}
}

// MarkWarned makes the verdict WARN at best, for a reason that then starts the summary.
func (r *Report) MarkWarned(reason string) {
	if r.Verdict == Pass {
		r.Judgement = judgement(Warn, 0.7, "%s", reason)
	}
	r.Summary = strings.TrimSpace(reason + " " + r.Summary)
}

// MarkFailed makes the verdict FAIL, for a reason that is then the summary.
func (r *Report) MarkFailed(reason string) {
	r.Judgement, r.Summary = judgement(Fail, 0, "%s", reason), reason
}

// sound says what was read and found to be finite.
func (j *judge) sound() string {
	var read []string
	if j.weightsRead {
		read = append(read, "the weights")
	}
	if scanned := lists.Where(j.rows, func(p *param) bool { return p.scanned }); len(scanned) > 0 {
		read = append(read, "the optimizer's state for "+human.Count(len(scanned), "parameter"))
	}
	if len(read) == 0 {
		return "There are no weights or moments that can be checked."
	}
	text := "There is no NaN or Inf in " + strings.Join(read, ", or in ") + "."
	if j.run.Optimizer.NotRead != "" {
		text += " Some of that state was not read."
	}
	if len(j.withSecondMoment()) == 0 {
		text += " This optimizer keeps no plain second moment, so little can be judged beyond that."
	}
	return text
}
