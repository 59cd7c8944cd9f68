// Package resume works out what would happen if training went on from a
// checkpoint: which parts return in each mode, where the data picks up, and
// whether the counters agree. docs/training-health.md has the rules.
package resume

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/internal/adapter"
	"depickle/core/internal/tensor"
	"depickle/core/internal/train"
	"depickle/internal/diag"
	"depickle/internal/human"
	"depickle/internal/lists"
)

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
// The dataset size is the samples in one epoch, or 0 if that is unknown.
func Plan(ctx context.Context, c *checkpoint.Checkpoint, datasetSize int64) (*Report, []diag.Diagnostic, error) {
	if datasetSize < 0 {
		return nil, nil, diag.Errorf("bad-dataset-size", "Give the number of samples in one epoch.", "the dataset size is %d", datasetSize)
	}
	run, err := train.Open(ctx, c)
	if err != nil {
		return nil, nil, err
	}
	_, wasAdapter := c.File(adapter.ConfigName) // Then it is a checkpoint, even if nothing else is left of it.
	if err := c.Err(); err != nil && !run.Progress.Usable() && len(c.Parts) <= 1 && !wasAdapter {
		return nil, nil, err
	}
	p := &planner{checkpoint: c, run: run, size: datasetSize, steps: train.Steps{}, report: &Report{Layout: run.Trainer.Name}}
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

func (p *planner) addModes() {
	r, step := p.report, p.run.Progress.Step
	position := "at an unknown step"
	if step != nil {
		position = "at step " + human.Int(*step)
	}
	skipping := "the number of samples to skip is unknown"
	if p.samples != nil {
		skipping = "it skips " + about(p.estimated) + human.Count(*p.samples, "sample")
	}
	goesOn := Mode{Flags: []string{}, Step: step, SkipSamples: p.samples, Estimated: p.estimated, Accumulation: p.accumulation}
	r.Full, r.WeightsSkipData = goesOn, goesOn
	r.Full.Title, r.Full.Restores = "Full", slices.DeleteFunc(slices.Clone(allParts), p.lacks)
	r.Full.Effect = fmt.Sprintf("Weights, optimizer and progress return. Training goes on %s, and %s.", position, skipping)
	r.WeightsSkipData.Title, r.WeightsSkipData.Restores = "Weights, skipping data", []PartName{Weights, Progress}
	r.WeightsSkipData.Effect = fmt.Sprintf("Weights, step and accumulation return, with a fresh optimizer and schedule. Training goes on %s, and %s.", position, skipping)
	r.WeightsRestart = Mode{
		Title: "Weights, restarting", Effect: "Only the weights return. Training starts at step 0 and skips nothing.",
		Flags: []string{}, Restores: []PartName{Weights}, Step: new(int64(0)), SkipSamples: new(int64(0)),
	}
	p.instruct()

	// Trainer loads the optimizer only with the scheduler, and the scaler and the RNG state whenever their files are there.
	isTrainer := p.run.Trainer == train.HuggingFace
	p.decide(&r.Full, func(name PartName) bool {
		return slices.Contains(allParts[:3], name) || p.broken(name) || isTrainer && name == Scheduler
	})
	p.decide(&r.WeightsSkipData, func(name PartName) bool {
		return name == Weights || name == Progress || isTrainer && (name == Scaler || name == RNG) && p.broken(name)
	})
	p.decide(&r.WeightsRestart, func(name PartName) bool { return name == Weights })
	r.Summary = p.summary(position)
}

// instruct says how to choose each mode in the trainer that wrote the files.
func (p *planner) instruct() {
	r := p.report
	r.Full.How = p.run.Trainer.Resumes
	switch p.run.Trainer {
	case train.Twinkle:
		var name []string
		if r.Adapter != "" {
			name = []string{"adapter_name=" + strconv.Quote(r.Adapter)}
		}
		r.Full.Flags = append([]string{"resume_only_model=False", "ignore_data_skip=False"}, name...)
		r.WeightsSkipData.Flags = append([]string{"resume_only_model=True", "ignore_data_skip=False"}, name...)
		r.WeightsRestart.Flags = append([]string{"resume_only_model=True", "ignore_data_skip=True"}, name...)
	case train.HuggingFace:
		r.WeightsSkipData.How = "Give the folder to train(resume_from_checkpoint=...) without its optimizer.pt. The schedule starts again, warm-up included."
		r.WeightsRestart.How = "Load the folder with from_pretrained, and call train() without resume_from_checkpoint."
	default:
	}
}

// decide marks a mode as possible, or else says which of the parts that it depends on stand in its way.
func (p *planner) decide(m *Mode, dependsOn func(PartName) bool) {
	missing := lists.Where(allParts, func(name PartName) bool { return p.lacks(name) && dependsOn(name) })
	if m.OK = len(missing) == 0; m.OK {
		return
	}
	*m = Mode{Title: m.Title, Flags: m.Flags, Missing: missing, Effect: "Not possible: " + p.spell(missing) + "."}
	if !slices.ContainsFunc(missing, func(name PartName) bool { return p.part(name).Status != NotRead }) {
		m.Undecided, m.Effect = true, "Not known: "+p.spell(missing)+"."
	}
}

// spell gives "progress missing, optimizer unreadable".
func (p *planner) spell(names []PartName) string {
	words := make([]string, len(names))
	for i, name := range names {
		words[i] = fmt.Sprintf("%s %s", name, p.part(name).Status)
	}
	return strings.Join(words, ", ")
}

func (p *planner) summary(position string) string {
	r, possible := p.report, "A full resume is possible, "+position+"."
	why := "No full resume: " + p.spell(r.Full.Missing) + "."
	if r.Full.Undecided {
		why = "Whether a full resume is possible is not known: " + p.spell(r.Full.Missing) + "."
	}
	switch {
	case r.Full.OK && p.run.Optimizer.NotRead != "":
		return "What was read allows a full resume " + position + ", but some of the optimizer's state was not read."
	case r.Full.OK && r.Agree != nil && !*r.Agree:
		return possible + " But the step counters disagree."
	case r.Full.OK && slices.ContainsFunc(p.findings, func(f diag.Diagnostic) bool { return f.Severity != diag.Info }):
		return possible + " Read the findings first."
	case r.Full.OK:
		return possible
	case p.part(Weights).Status == Diverged:
		return "No resume is possible: the run has diverged, and its weights hold NaN or Inf. Go back to an earlier checkpoint."
	case r.WeightsSkipData.OK:
		return why + " The weights can go on " + position + " with a fresh optimizer."
	case r.WeightsRestart.OK:
		return why + " The weights can start a new run."
	case r.WeightsRestart.Undecided:
		return why
	}
	return why + " Without weights no mode works."
}

func (p *planner) note(format string, args ...any) {
	p.report.Notes = append(p.report.Notes, fmt.Sprintf(format, args...))
}

const twinkleToday = "In twinkle 0.3 and 0.4, resume_only_model=True only returns the step and the accumulation, for your script to set. " +
	"Every mode reads trainer_state.json, and ignore_data_skip=True restarts the data in a full resume too."

func (p *planner) addNotes() {
	p.report.Notes = []string{}
	switch {
	case p.isAdapter():
		p.nameAdapter()
	case !p.lacks(Weights) && p.run.Trainer == train.Twinkle:
		p.note("These are full weights. twinkle loads only an adapter when it resumes, so build the model from the checkpoint folder first.")
	}
	_, hasLatest := p.checkpoint.File("latest")
	if (hasLatest || p.run.Trainer == train.DeepSpeed) && p.part(Optimizer).Status == Missing {
		p.add(diag.Warnf("deepspeed", "Give the whole folder, with the subfolder that the file latest names.",
			"DeepSpeed keeps its optimizer in files that end in optim_states.pt, and none of them is here.").By(diag.NotChecked))
	}
	if ranks, files := p.recordedProcesses(), len(p.run.RNG.Nodes); ranks != nil && !p.lacks(RNG) && int64(files) < *ranks {
		p.add(diag.Warnf("rng-incomplete", "Gather the rng_state files of all nodes.",
			"The run had %s, but there is RNG state for only %d.", processes(*ranks), files).At(p.run.RNG.Source))
	}
	at := p.run.Progress
	switch p.run.Trainer {
	case train.Twinkle:
		p.note("%s", twinkleToday)
		if each := at.Accumulation(); each != nil && at.Step != nil && *at.Step%*each > 1 {
			p.note("The checkpoint was saved between two updates. The gradients gathered since the last one are not in it, and their samples are skipped all the same.")
		}
	case train.HuggingFace:
		p.noteTrainer()
	case train.PorterNanoGPT:
		if at.Step != nil {
			p.note("nano-gpt resumes with train_config.step set to the checkpoint's step, %s. Its trainer does not skip the samples that it has seen.", human.Int(*at.Step))
		}
	default:
	}
}

func (p *planner) noteTrainer() {
	at := p.run.Progress
	if !p.lacks(Optimizer) && p.part(Scheduler).Status == Missing {
		p.add(diag.Warnf("optimizer-not-loaded", "Put scheduler.pt back, or load the optimizer yourself.",
			"Trainer loads the optimizer only if scheduler.pt is there too. Without it, it starts with a fresh optimizer and does not say so.",
		).At(p.run.Optimizer.Source))
	}
	if end := train.Positive(at.Node().Get("max_steps")); end != nil && at.Step != nil && *at.Step >= *end {
		p.note("The run has reached its max_steps of %s. Raise max_steps or num_train_epochs to go on.", human.Int(*end))
	}
}

func (p *planner) isAdapter() bool {
	return len(p.weights) > 0 && (strings.HasPrefix(p.checkpoint.Main.Name, adapter.WeightsStem) ||
		!slices.ContainsFunc(p.weights, func(t tensor.Named) bool { return !adapter.MayBeLoRA(t.Name) }))
}

// nameAdapter looks where the name may survive: PEFT strips it from the adapter's own keys.
func (p *planner) nameAdapter() {
	var names []string
	for _, t := range p.weights {
		names = append(names, t.Name)
	}
	for _, param := range p.params {
		names = append(names, param.Name)
	}
	for _, name := range names {
		if key := adapter.Parse(name); key.Part.IsLoRA() && key.Adapter != "" {
			p.report.Adapter = human.Clip(key.Adapter, 200)
			return
		}
	}
	// PEFT saves any adapter but the default one in a folder of its name.
	folder := path.Dir(p.checkpoint.Main.Files[0].Name)
	for _, part := range p.run.Optimizer.Parts {
		if above := path.Dir(part.Files[0].Name); above != "." && above == path.Dir(folder) {
			p.report.Adapter = path.Base(folder)
			return
		}
	}
	p.report.Adapter = "default"
	if p.run.Trainer == train.Twinkle {
		p.note(`The files do not record the adapter's name. "default" is PEFT's usual one; give the name under which your script adds the adapter.`)
	}
}
