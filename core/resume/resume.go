package resume

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"depickle/core/checkpoint"
	"depickle/core/finding"
	"depickle/core/internal/training"
	"depickle/core/tensor"
	"depickle/internal/human"
)

// Applies reports whether a checkpoint has more to resume from than weights. It reads nothing.
func Applies(c *checkpoint.Checkpoint) bool {
	_, hasProgress := c.File(training.StateFile)
	return hasProgress || training.HasOptimizer(c)
}

// Plan opens each part of a checkpoint and says what each way of resuming would do.
// A part that is missing or damaged is reported; it is an error only if nothing can be read.
func Plan(ctx context.Context, c *checkpoint.Checkpoint, options Options) (*Report, []finding.Finding, error) {
	if options.DatasetSize < 0 {
		return nil, nil, finding.Problemf("bad-dataset-size", "Give the number of samples in one epoch.", "the dataset size is %d", options.DatasetSize)
	}
	run, err := training.Open(ctx, c)
	if err != nil {
		return nil, nil, err
	}
	_, wasAdapter := c.File("adapter_config.json") // Then it is a checkpoint, even if nothing else is left of it.
	if err := c.Err(); err != nil && !run.Progress.Usable() && len(c.Parts) <= 1 && !wasAdapter {
		return nil, nil, err
	}
	p := &planner{checkpoint: c, run: run, size: options.DatasetSize, steps: training.Steps{}, report: &Report{Layout: string(run.Layout)}}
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
	run        *training.Run
	size       int64 // of the dataset; 0 when unknown

	weights               []tensor.Named
	params                []training.Param
	steps                 training.Steps
	samples, accumulation *int64

	report   *Report
	findings []finding.Finding
}

func (p *planner) add(severity finding.Severity, code, path, fix, format string, args ...any) {
	p.findings = append(p.findings, finding.Finding{Severity: severity, Code: code, Path: path, Message: fmt.Sprintf(format, args...), Fix: fix})
}

var allParts = []PartName{Weights, Progress, Optimizer, Scheduler, Scaler, RNG}

func (p *planner) part(name PartName) Part { return p.report.Parts[slices.Index(allParts, name)] }

func (p *planner) lacks(name PartName) bool { return p.part(name).Status != Present }

func (p *planner) addModes() {
	r, step := p.report, p.run.Progress.Step
	position := "at an unknown step"
	if step != nil {
		position = "at step " + human.Int(*step)
	}
	skipping := "the number of samples to skip is unknown"
	if p.samples != nil {
		skipping = "it skips " + human.Count(*p.samples, "sample")
	}
	r.Full = p.mode(3, Mode{
		Title: "Full", Flags: []string{"resume_only_model=False"},
		Effect:   fmt.Sprintf("Weights, optimizer and progress return. Training goes on %s, and %s. ignore_data_skip has no effect.", position, skipping),
		Restores: slices.DeleteFunc(slices.Clone(allParts), p.lacks), Step: step, SkipSamples: p.samples, Accumulation: p.accumulation,
	})
	r.WeightsSkipData = p.mode(2, Mode{
		Title: "Weights, skipping data", Flags: []string{"resume_only_model=True", "ignore_data_skip=False"},
		Effect:   fmt.Sprintf("Weights, step and accumulation return, with a fresh optimizer and schedule. Training goes on %s, and %s.", position, skipping),
		Restores: []PartName{Weights, Progress}, Step: step, SkipSamples: p.samples, Accumulation: p.accumulation,
	})
	r.WeightsRestart = p.mode(1, Mode{
		Title: "Weights, restarting", Flags: []string{"resume_only_model=True", "ignore_data_skip=True"},
		Effect:   "Only the weights return. Training starts at step 0 and skips nothing.",
		Restores: []PartName{Weights}, Step: new(int64(0)), SkipSamples: new(int64(0)),
	})
	r.Summary = p.summary(position)
}

// mode returns m if the first few parts are present, and otherwise says which are not.
func (p *planner) mode(needs int, m Mode) Mode {
	if p.report.Adapter != "" {
		m.Flags = append(m.Flags, "adapter_name="+strconv.Quote(p.report.Adapter))
	}
	missing := slices.DeleteFunc(slices.Clone(allParts[:needs]), func(name PartName) bool { return !p.lacks(name) })
	if m.OK = len(missing) == 0; m.OK {
		return m
	}
	return Mode{Title: m.Title, Flags: m.Flags, Missing: missing, Effect: "Not possible: " + p.spell(missing) + "."}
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
	r := p.report
	if r.Full.OK {
		summary := "A full resume is possible, " + position + "."
		if r.Agree != nil && !*r.Agree {
			return summary + " But the step counters disagree."
		}
		if slices.ContainsFunc(p.findings, func(f finding.Finding) bool { return f.Severity != finding.Info }) {
			return summary + " Read the findings first."
		}
		return summary
	}
	switch why := "No full resume: " + p.spell(r.Full.Missing) + ". "; {
	case r.WeightsSkipData.OK:
		return why + "The weights can go on " + position + " with a fresh optimizer."
	case r.WeightsRestart.OK:
		return why + "The weights can start a new run."
	default:
		return why + "Without weights no mode works."
	}
}
